from sandlot_server.gateway import envoy_config
from tests.gateway import upstream


def test_the_inspectors_files_are_served_as_they_are_and_no_others(tmp_path, monkeypatch):
    files = {
        "index.html": ("<p>100%</p>", "text/html; charset=utf-8"),
        "app.js": ("'é %RESPONSE_CODE% %'\n" * 100_000, "text/javascript; charset=utf-8"),
        "app.css": ("p {width: 100%}", "text/css; charset=utf-8"),
    }
    ui = tmp_path / "ui"
    ui.mkdir()
    (tmp_path / "private.txt").write_text("private")
    for name, (text, _) in files.items():
        (ui / name).write_text(text)
    monkeypatch.setattr(envoy_config, "UI_DIR", ui)

    with upstream.front(serving=False) as front:
        for name, expected in files.items():
            response = front.http.get(f"/ui/{name}?v=1")
            assert (response.text, response.headers["content-type"]) == expected
        for path in ("/", "/ui", "/ui/"):
            page = front.http.get(path, follow_redirects=True)
            assert (page.url.path, page.text) == ("/ui/", "<p>100%</p>")
        [policy] = page.headers.get_list("content-security-policy")
        sources = {source for rule in policy.split(";") for source in rule.split()[1:]}
        assert policy.startswith("default-src 'none';")
        assert sources == {"'none'", "'self'", "data:", "blob:"}
        assert front.http.get("/ui/%2e%2e/private.txt").status_code == 404
        assert front.http.get("/ui/", headers={"host": "other.example"}).status_code == 403


def test_the_openapi_document_is_served(front):
    response = front.http.get("/openapi.json")
    assert response.headers["content-type"] == "application/json"
    assert response.content == (envoy_config.DEPLOY_DIR / "openapi.json").read_bytes()
