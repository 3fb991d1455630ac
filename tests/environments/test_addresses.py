import pytest

from sandlot_server.environments.addresses import check_ref, of_submodule, parse
from sandlot_server.errors import InvalidArgument


@pytest.mark.parametrize(
    ("prefix", "url", "covered"),
    [
        ("https://host/team", "https://HOST:443/team/app.git", True),
        ("https://host/team/", "https://host/team/group/app", True),
        ("https://host", "https://host/team/app", True),
        ("https://host/team/app", "https://host/team/app.git", True),
        ("git@host:team", "ssh://git@host/team/app.git", True),
        ("git@host:", "git@host:team/app.git", True),
        ("file:///srv/git", "file:///srv/git/app.git", True),
        ("https://host/team", "https://host/team-evil/app", False),
        ("https://host/team/app", "https://host/team/app2.git", False),
        ("https://host", "https://host.example/team/app", False),
        ("https://host/team", "http://host/team/app", False),
        ("https://host/team", "https://host:8443/team/app", False),
        ("git@host:team", "root@host:team/app", False),
        ("file:///srv/git", "file:///srv/git2/app", False),
    ],
)
def test_a_prefix_ends_at_a_boundary(prefix, url, covered):
    assert parse(prefix).covers(parse(url)) == covered


def test_a_link_does_not_lead_out_of_a_prefix(tmp_path):
    (tmp_path / "link").symlink_to("/srv")
    assert not parse(tmp_path.as_uri()).covers(parse((tmp_path / "link/app").as_uri()))


@pytest.mark.parametrize(
    "url",
    [
        *(f"https://host/team/{way}/app" for way in ("..", "%2e%2E", "..%2fother", "..;", "%252e%252e")),
        *("https://host/team?/../app", "https://host\\@evil/team", "https://host/team\n/app", "https://"),
        *(
            "ext::sh -c id",
            "-oProxyCommand=id:x",
            "ssh://-oProxyCommand=id/x",
            "host:-x",
            "/srv/app",
            "",
            "ftp://h/a",
        ),
    ],
)
def test_an_address_that_could_mean_something_else_is_refused(url):
    with pytest.raises(InvalidArgument):
        parse(url)


@pytest.mark.parametrize("url", ["https://me:hunter22@host/app", "https://hunter22@host/app"])
def test_a_credential_in_an_address_is_refused_and_not_repeated(url):
    with pytest.raises(InvalidArgument, match="token_env") as caught:
        parse(url)
    assert "hunter22" not in caught.value.message


@pytest.mark.parametrize(
    "name", ["--force", "+main", "a:b", "a..b", "a b", "a/", "a.lock", "a/.b", "a*", "", "a@{1}"]
)
def test_a_ref_is_only_a_name(name):
    with pytest.raises(InvalidArgument):
        check_ref(name, "ref")


def test_a_submodule_starts_at_its_parent():
    assert of_submodule("../lib.git", "https://host/team/app.git") == "https://host/team/lib.git"
    assert of_submodule("../../x/lib", "git@host:team/app.git") == "git@host:x/lib"
    assert of_submodule("./lib", "file:///srv/app") == "file:///srv/app/lib"
