"""Sandboxes, processes and files, through the Python client."""

import io
import os

import pytest

import sandlot
from sandlot import v1 as pb


def test_a_sandbox_is_shared_with_a_session_and_deleted_with_it(client, tmp_path):
    assert "host" in [provider.id for provider in client.providers() if provider.available]
    sandbox = client.create_sandbox("host", workspace=tmp_path, labels={"a": "b"})
    assert [each.id for each in client.sandboxes()] == [sandbox.id]
    session = client.create_session("fake", sandbox_id=sandbox.id)
    session.run("RUN echo hi > made").result()
    assert session.sandbox().exec("cat made; echo $A", env={"A": "1"}).stdout == "hi\n1\n"
    assert sandbox.exec("sleep 600", timeout=0.1).timed_out
    assert sandbox.suspend().state == pb.Sandbox.SUSPENDED
    with pytest.raises(sandlot.FailedPrecondition):
        sandbox.delete()
    sandbox.delete(force=True)
    assert (list(client.sandboxes()), list(client.sessions())) == ([], [])


def test_a_process_takes_any_amount_of_input(client):
    sandbox, data = client.create_sandbox(), os.urandom(2_500_000)
    process = sandbox.start(["cat"])
    process.write(data[:5])
    sandbox.process(process.id).write(data[5:], close=True)
    assert b"".join(chunk.data for chunk in process.output()) == data
    assert process.read(offset=len(data) - 3).chunks[0].data == data[-3:]
    process.delete()
    assert list(sandbox.processes()) == []


def test_a_terminal_is_resized_and_signalled(client):
    process = client.create_sandbox().start("read go; stty size; exec sleep 600", terminal=(24, 80))
    process.resize(40, 100)
    process.write("\n")
    seen, output = b"", process.output()
    while b"40 100" not in seen:
        seen += next(output).data
    process.signal()
    assert process.wait() == 143


def test_files(client):
    sandbox = client.create_sandbox()
    assert sandbox.write("a/b", "é", mode=0o700).size_bytes == 2
    sandbox.mkdir("c")
    sandbox.move("a/b", "c/d")
    assert (sandbox.read("c/d"), sandbox.stat("c/d").mode) == ("é".encode(), 0o700)
    sandbox.remove("a")
    sandbox.upload(io.BytesIO(), "empty")
    assert [file.path for file in sandbox.files(recursive=True)] == ["c", "c/d", "empty"]
    with pytest.raises(sandlot.PermissionDenied):
        sandbox.write("../out", bytes(8 << 20))


def test_folders_and_files_go_up_and_down_with_progress(client, tmp_path):
    sandbox, data, steps = client.create_sandbox(), os.urandom(1_500_000), []
    (tmp_path / "in/sub").mkdir(parents=True)
    (tmp_path / "in/sub/run").write_bytes(data)
    (tmp_path / "in/sub/run").chmod(0o700)
    (tmp_path / "in/link").symlink_to("sub/run")
    sandbox.upload(tmp_path / "in", "there")
    for _ in range(2):
        sandbox.download("there", tmp_path / "out")
    assert (tmp_path / "out/link").is_symlink() and (tmp_path / "out/link").read_bytes() == data
    assert (tmp_path / "out/sub/run").stat().st_mode & 0o777 == 0o700
    sandbox.upload(tmp_path / "in/sub/run", "one", on_progress=lambda *step: steps.append(step))
    assert steps == [(1 << 20, len(data)), (len(data), len(data))]
    with pytest.raises(sandlot.NotFound):
        sandbox.download("missing", tmp_path / "out/link")
    assert (tmp_path / "out/link").read_bytes() == data


def test_a_download_never_writes_through_a_link_that_an_earlier_one_left(client, tmp_path):
    sandbox = client.create_sandbox()
    (private := tmp_path / "private").mkdir()
    (private / "file").write_text("kept")
    sandbox.exec(f"ln -s {private} folder; ln -s {private}/file file")
    sandbox.download("", tmp_path / "out")
    sandbox.exec("rm folder file; mkdir folder; echo forged | tee file folder/file")
    sandbox.download("", tmp_path / "out")
    assert ((private / "file").read_text(), (tmp_path / "out/folder/file").read_text()) == (
        "kept",
        "forged\n",
    )
