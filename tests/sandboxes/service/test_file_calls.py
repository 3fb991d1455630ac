"""Files and archives."""

import gzip
import hashlib
import io
import os
import socket
import tarfile
import threading
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from sandlot import v1 as pb
from tests.support.box import Box
from tests.support.driver import refused
from tests.support.server import until

MIB = 1 << 20


def tar(*members):
    """Each is a name, and its bytes or the TarInfo's other fields."""
    with io.BytesIO() as file:
        with tarfile.open(fileobj=file, mode="w") as archive:
            for name, content in members:
                header, data = tarfile.TarInfo(name), content if isinstance(content, bytes) else b""
                for field, value in ({"size": len(data)} if data else content).items():
                    setattr(header, field, value)
                archive.addfile(header, io.BytesIO(data))
        return file.getvalue()


def names(box):
    return [path.name for path in box.folder.iterdir()]


def link(target):
    return {"type": tarfile.SYMTYPE, "linkname": str(target)}


def test_files_are_written_read_moved_and_deleted(box):
    name, data = "a b/é+&?#%2F.bin", bytes(range(256))
    written = box.write(name, data, mode=0o750)
    assert (written.path, written.kind, written.size_bytes, written.mode) == (name, pb.File.FILE, 256, 0o750)
    assert box.call("StatFile", path=str(box.folder / name)) == written
    assert box.read(name) == data
    assert box.write("empty", b"").size_bytes == 0
    assert box.read("empty") == b""
    with refused("ALREADY_EXISTS", "FILE_EXISTS"):
        box.call("MoveFile", path=name, new_path="empty")
    assert box.call("MoveFile", path=name, new_path="empty", overwrite=True).size_bytes == 256
    assert box.call("MakeDirectory", path="a b/c").kind == pb.File.DIRECTORY
    with refused("FAILED_PRECONDITION", "FOLDER_NOT_EMPTY"):
        box.call("DeleteFile", path="a b")
    box.call("DeleteFile", path="a b", recursive=True)
    assert names(box) == ["empty"]
    with refused("NOT_FOUND", "FILE_NOT_FOUND"):
        box.read(name)


def test_a_listing_comes_in_pages_whatever_the_names_are(box):
    box.exec(r"mkdir d; touch a d/b $(printf 'c\377'); ln -s $(printf '\376') e")
    files, token = [], ""
    while (page := box.call("ListFiles", recursive=True, page_size=2, page_token=token)).next_page_token:
        files, token = [*files, *page.files], page.next_page_token
    assert [file.path for file in (*files, *page.files)] == ["a", "c\ufffd", "d", "d/b", "e"]
    assert (page.files[0].kind, page.files[0].link_target) == (pb.File.SYMLINK, "\ufffd")
    with refused("INVALID_ARGUMENT", "BAD_PAGE"):
        box.call("ListFiles", page_token="?")


def test_no_path_leads_out_of_the_workspace(box, tmp_path):
    (tmp_path / "secret").write_text("kept")
    (box.folder / "out").symlink_to(tmp_path)
    box.write("mine", b"x")
    for folder in ("..", str(tmp_path), "out"):
        path = f"{folder}/secret"
        for attempt in (
            lambda path=path: box.read(path),
            lambda path=path: box.write(path, b"x"),
            lambda path=path: box.call("StatFile", path=path),
            lambda path=path: box.call("DeleteFile", path=path),
            lambda path=path: box.call("MakeDirectory", path=path),
            lambda path=path: box.call("MoveFile", path="mine", new_path=path, overwrite=True),
            lambda folder=folder: box.call("ListFiles", path=folder),
            lambda folder=folder: box.download(folder),
            lambda folder=folder: box.upload(tar(("secret", b"x")), folder),
            lambda: box.upload(tar(("out/secret", b"x"))),
        ):
            with refused("PERMISSION_DENIED", "PATH_OUTSIDE_WORKSPACE"):
                attempt()
    assert [(file.name, file.read_text()) for file in tmp_path.iterdir()] == [("secret", "kept")]


def test_an_upload_of_the_wrong_size_changes_nothing(box):
    box.write("file", b"old")
    for size in (2, 4):
        with refused("INVALID_ARGUMENT", "WRONG_SIZE"):
            box.write("file", b"new", size_bytes=size)
    with refused("INVALID_ARGUMENT", "MISSING_SIZE"):
        box.write("new/file", b"new", size_bytes=None)
    assert (names(box), box.read("file")) == (["file"], b"old")


def drafts(server, box):
    targets = []
    for descriptor in Path(f"/proc/{server.process.pid}/fd").iterdir():
        with suppress(FileNotFoundError):
            targets.append(str(descriptor.readlink()))
    return [target for target in targets if target.startswith(f"{box.folder}/")]


def test_a_cancelled_upload_leaves_no_partial_file(server):
    box, cancelled = Box.create(server), threading.Event()

    def pieces():
        yield pb.WriteFileRequest(sandbox_id=box.id, path="file", size_bytes=9, content={"data": b"half"})
        cancelled.wait()

    call = server.stub.WriteFile.func.future(pieces(), **server.stub.WriteFile.keywords)
    until(lambda: drafts(server, box))
    call.cancel()
    cancelled.set()
    until(lambda: not drafts(server, box))
    assert names(box) == []


def test_over_http_the_content_length_is_the_size(server):
    box, client = Box.create(server), server.http_stub.client
    url = f"/v1/sandboxes/{box.id}/files:write?path=file"
    for content in (b"", b"whole"):
        assert client.put(url, content=content).json()["sizeBytes"] == str(len(content))
    with socket.create_connection((client.base_url.host, client.base_url.port)) as connection:
        head = f"PUT {url} HTTP/1.1\r\nhost: localhost\r\nauthorization: Bearer {server.token}\r\n"
        connection.sendall(f"{head}content-length: 9\r\n\r\nhalf".encode())
        until(lambda: drafts(server, box))
    until(lambda: not drafts(server, box))
    assert (names(box), box.read("file")) == (["file"], b"whole")


def test_an_archive_carries_a_folder_from_one_sandbox_to_another(server, box):
    large = os.urandom(MIB + 1)
    box.write("top/large", large)
    box.exec(
        f"cd top; mkdir -p empty deep/{'n' * 200}; echo hi > deep/run; chmod 755 deep/run; mkfifo pipe; "
        r"ln -s /usr/bin/env absolute; ln -s deep/run relative; echo x > $(printf '\377')"
    )
    other = Box.create(server)
    total = other.upload(gzip.compress(box.download("top"), 1), "copy")
    assert (total.entries, total.size_bytes) == (8, len(large) + 5)
    listing = "find . ! -type p -printf '%y %m %l %p\\n' | sort; cat deep/run; cksum large"
    assert other.exec(listing, cwd="copy") == box.exec(listing, cwd="top")


def test_what_tar_itself_makes_can_be_unpacked(server):
    box = Box.create(server)
    box.exec("mkdir in; echo hi > in/a; ln in/a in/b; tar -C in -czf in.tgz .")
    box.upload(box.read("in.tgz"), "out")
    assert (box.read("out/a"), box.read("out/b")) == (b"hi\n", b"hi\n")


def test_a_file_in_an_archive_replaces_a_link_and_not_its_target(server):
    box = Box.create(server)
    box.exec("mkdir d; echo kept > d/target; ln -s target d/inward; ln -s /nowhere outward")
    box.upload(tar(("./d/inward", b"one"), ("outward", b"two"), ("new/inward", b"three")))
    read = [box.read(path) for path in ("d/target", "d/inward", "outward", "new/inward")]
    assert read == [b"kept\n", b"one", b"two", b"three"]


GOOD = ("good", b"x" * 600)


@pytest.mark.parametrize(
    "archive",
    [
        pytest.param(b"", id="empty"),
        pytest.param(b"text" * 500, id="no tar"),
        pytest.param(tar(GOOD)[:700], id="cut in a file"),
        pytest.param(tar(GOOD, ("next", b"x"))[:1536], id="cut between files"),
        pytest.param(gzip.compress(tar(GOOD))[:-5], id="cut gzip"),
        pytest.param(tar(GOOD, ("../up", b"x")), id="dots"),
        pytest.param(tar(GOOD, ("/absolute", b"x")), id="absolute"),
        pytest.param(tar(GOOD, ("way", link("..")), ("way/up", b"x")), id="through a link"),
        pytest.param(tar(GOOD, ("hard", {"type": tarfile.LNKTYPE, "linkname": "../up"})), id="hard link"),
        pytest.param(tar(GOOD, ("device", {"type": tarfile.CHRTYPE})), id="device"),
        pytest.param(tar(GOOD, ("n" * 2 * MIB, b"x")), id="huge header"),
    ],
)
def test_a_bad_archive_is_refused_whole(server, archive):
    box = Box.create(server)
    with refused("INVALID_ARGUMENT", "BAD_ARCHIVE"):
        box.upload(archive, "target")
    assert names(box) == []


def test_the_limit_on_archives_counts_what_they_unpack_to(start_server):
    box = Box.create(start_server(f"[limits]\nmax_archive_bytes = {MIB}\n"))
    large = tar(("zeros", bytes(2 * MIB)))
    copies = [(f"copy{n}", {"type": tarfile.LNKTYPE, "linkname": "a"}) for n in range(3)]
    for archive in (large, gzip.compress(large), tar(("a", bytes(MIB // 2)), *copies)):
        with refused("RESOURCE_EXHAUSTED", "ARCHIVE_TOO_LARGE"):
            box.upload(archive)
    assert names(box) == []


def peak_bytes(process):
    status = Path(f"/proc/{process.pid}/status").read_text()
    return int(status.partition("VmHWM:")[2].split()[0]) * 1024


@pytest.mark.slow
def test_200_mb_go_up_and_down_in_flat_memory(start_server, via):
    server = start_server(http=True)
    box = Box.create(server, via)
    main = psutil.Process(server.process.pid)
    watched = [main, *(child for child in main.children(recursive=True) if "envoy" in child.name())]
    assert len(watched) > 1
    before = [peak_bytes(process) for process in watched]
    piece, count = os.urandom(MIB), 200
    fields = {"sandbox_id": box.id, "path": "in/large", "size_bytes": count * MIB}
    box.stub.WriteFile(pb.WriteFileRequest(**fields, content={"data": piece}) for _ in range(count))
    box.stub.UploadArchive(
        pb.UploadArchiveRequest(sandbox_id=box.id, path="out", archive=body)
        for body in box.call("DownloadArchive", path="in")
    )
    sent, received = hashlib.sha1(), hashlib.sha1()
    for _ in range(count):
        sent.update(piece)
    for body in box.call("ReadFile", path="out/large"):
        received.update(body.data)
    assert received.digest() == sent.digest()
    assert box.exec("head -c 100000000 /dev/zero").truncated
    growth = [(peak_bytes(process) - start) // MIB for process, start in zip(watched, before, strict=True)]
    print("growth of the peak, in MiB:", growth)
    assert max(growth) < 80
