"""A folder of the caller's is never made anew by the server."""


def test_turns_fail_until_the_folder_is_back(server, tmp_path):
    (folder := tmp_path / "project").mkdir()
    session = server.session(cwd=folder)
    session.ask("SAY walnut")
    folder.rmdir()
    for allowed in (False, True):
        result = session.run("SAY no", allow_empty_workspace=allowed)
        assert result.outcome == "FAILED START_FAILED"
        assert f"{folder} is gone" in result.turn.error.message and not folder.exists()
    folder.mkdir()
    assert "SAY walnut" in session.ask("RECALL")
