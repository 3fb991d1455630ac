"""An archive carries a workspace that the server made."""

from pathlib import Path

from sandlot import v1 as pb
from tests.support.archives import download, unpack, upload
from tests.support.driver import refused

SECRET = "postgres"


def test_files_outlive_an_export_and_a_delete_and_secrets_return_only_if_they_are_given(server, tmp_path):
    session = server.session("keeper", secrets={"PASSWORD": SECRET})
    session.ask(
        "RUN mkdir empty; echo url=$PASSWORD > .env; chmod 600 .env; ln -s .env link; echo hi > a.txt"
    )
    archive = download(session)
    session.call("DeleteSession")
    assert SECRET.encode() not in unpack(archive)["workspace.tar"]

    whole = upload(server, archive, id="whole", secrets={"PASSWORD": SECRET}).get()
    folder = Path(whole.cwd)
    assert (sorted(each.name for each in folder.iterdir()), whole.left_out) == (
        [".env", "a.txt", "empty", "link"],
        [],
    )
    assert ((folder / "link").read_text(), (folder / ".env").stat().st_mode & 0o777) == (
        "url=postgres\n",
        0o600,
    )

    bare = upload(server, archive, id="bare").get()
    assert Path(bare.cwd, ".env").read_text() == "url=********\n"
    assert bare.left_out == ["a secret in workspace/.env"]

    assert upload(server, archive, id="placed", cwd=str(tmp_path)).get().left_out == ["workspace"]
    assert list(tmp_path.iterdir()) == []


def test_a_folder_that_outlives_the_session_is_not_carried(server, tmp_path):
    shared = server.stub.CreateSandbox(pb.CreateSandboxRequest())
    for place in ({"cwd": tmp_path}, {"sandbox_id": shared.id}):
        assert "workspace.tar" not in unpack(download(server.session("keeper", **place)))


def test_a_workspace_past_the_limit_is_never_dropped_unasked(server):
    session = server.session("keeper")
    session.ask("RUN head -c 2000001 /dev/zero > large")
    with refused("RESOURCE_EXHAUSTED", "ARCHIVE_TOO_LARGE", saying="without_workspace"):
        download(session)
    assert upload(server, download(session, without_workspace=True), id="light").ask("RECALL")
