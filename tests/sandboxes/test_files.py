import asyncio
import contextlib
import os
import threading
import tracemalloc

import anyio
import psutil
import pytest

from sandlot_server import errors
from sandlot_server.sandboxes.local.files import LocalFiles
from sandlot_server.sandboxes.local.paths import open_folder
from tests.support.sandboxes import drain, until

pytestmark = pytest.mark.anyio


@pytest.fixture
def root(tmp_path):
    (tmp_path / "root").mkdir()
    (tmp_path / "outside").mkdir()
    (tmp_path / "outside/secret").write_text("secret")
    return tmp_path / "root"


@pytest.fixture
async def files(root):
    before = psutil.Process().num_fds()
    yield LocalFiles(root)
    assert psutil.Process().num_fds() <= before


async def test_write_read_stat_list_move_and_delete(files, root):
    await files.write("a/b/é\n.bin", b"\xff\0", mode=0o750)
    await files.mkdir("a/empty/inner")
    await files.mkdir("a/empty")
    assert await drain(files.read(f"{root}/a/./empty/../b/é\n.bin")) == b"\xff\0"
    info = await files.stat("a/b/é\n.bin")
    assert (info.path, info.kind, info.size, info.mode) == ("a/b/é\n.bin", "file", 2, 0o750)
    assert [info.path for info in await files.list("a")] == ["a/b", "a/empty"]
    await files.move("a/b", "c/d")
    await files.delete("a", recursive=True)
    assert [info.path for info in await files.list("", recursive=True)] == ["c", "c/d", "c/d/é\n.bin"]


async def test_replacing_keeps_the_mode_and_follows_a_link_that_stays_inside(files, root):
    await files.write("real/script", b"old", mode=0o755)
    (root / "relative").symlink_to("real/script")
    (root / "absolute").symlink_to(root / "real")
    await files.write("relative", b"new")
    assert await drain(files.read("absolute/script")) == b"new"
    assert (await files.stat("real/script")).mode == 0o755
    assert (await files.stat("relative")).kind == "symlink"


@pytest.mark.parametrize(
    "path",
    ["../outside/secret", "a/../../outside/secret", "{outside}/secret", "up/secret", "absolute/secret"],
)
async def test_no_path_leads_out(files, root, path):
    outside = root.parent / "outside"
    (root / "up").symlink_to("../outside")
    (root / "absolute").symlink_to(outside)
    (root / "mine").touch()
    path = path.format(outside=outside)
    for attempt in (
        lambda: files.stat(path),
        lambda: files.list(path),
        lambda: drain(files.read(path)),
        lambda: files.write(path, b"x"),
        lambda: files.mkdir(path),
        lambda: files.delete(path, recursive=True),
        lambda: files.move(path, "taken"),
        lambda: files.move("mine", path, overwrite=True),
    ):
        with pytest.raises(errors.PermissionDenied, match="leads out"):
            await attempt()
    assert [file.read_text() for file in outside.iterdir()] == ["secret"]


async def test_a_page_of_a_listing_enters_only_the_folders_that_it_needs(files, root, monkeypatch):
    for path in ("a/b/c", "a/d", "a.txt", "a-z/e", "a0", "z/y/x"):
        await files.write(path, b"")
    paths = sorted(str(path.relative_to(root)) for path in root.rglob("*"))
    for after in ("", *paths, "a/", "a/deleted"):
        page = await files.list("", recursive=True, after=after, limit=3)
        assert [info.path for info in page] == [path for path in paths if path > after][:3]
    entered = []
    monkeypatch.setattr(
        "sandlot_server.sandboxes.local.files.open_folder",
        lambda name, parent: entered.append(name) or open_folder(name, parent),
    )
    await files.list("", recursive=True, after="a/d", limit=2)
    assert entered == [".", "a"]


async def test_listing_and_deleting_follow_no_link(files, root):
    (root / "a").mkdir()
    (root / "a/out").symlink_to("../../outside")
    assert [info.path for info in await files.list("", recursive=True)] == ["a", "a/out"]
    await files.delete("a", recursive=True)
    assert (root.parent / "outside/secret").exists()


async def test_swapping_a_folder_for_a_link_never_leads_out(files, root):
    (root / "folder").mkdir()
    (root / "folder/secret").write_text("harmless")
    (root / "link").symlink_to("../outside")
    done = threading.Event()

    def swap():
        while not done.is_set():
            for name in ("folder", "link"):
                (root / name).rename(root / "x")
                (root / "x").rename(root / name)

    swapper = threading.Thread(target=swap)
    swapper.start()
    seen = set()
    try:
        for _ in range(300):
            with contextlib.suppress(errors.SandlotError):
                seen.add(await drain(files.read("x/secret")))
    finally:
        done.set()
        swapper.join()
    assert seen <= {b"harmless"}


async def test_a_root_that_became_a_link_is_not_followed(files, root):
    root.rmdir()
    root.symlink_to("outside")
    with pytest.raises(errors.SandlotError):
        await drain(files.read("secret"))


@pytest.mark.parametrize("unnamed_files", [True, False])
@pytest.mark.parametrize("path", ["old", "new/folder/file"])
async def test_a_write_cut_short_leaves_nothing(files, root, path, unnamed_files, monkeypatch):
    if not unnamed_files:
        monkeypatch.setattr(os, "O_TMPFILE", os.O_DIRECTORY, raising=False)  # as a file system without them
    await files.write("old", b"whole")

    async def chunks():
        yield b"half"
        scope.cancel()
        await anyio.sleep_forever()

    with anyio.CancelScope() as scope:
        await files.write(path, chunks())
    assert [(file.name, file.read_bytes()) for file in root.iterdir()] == [("old", b"whole")]


async def test_a_native_cancel_closes_no_descriptor_under_a_write(files, root, monkeypatch):
    entered, go_on, outcomes = threading.Event(), threading.Event(), []

    def slow_append(draft, _):
        entered.set()
        go_on.wait()
        outcomes.append(os.fstat(draft._file))

    async def pieces():
        yield b"data"

    monkeypatch.setattr("sandlot_server.sandboxes.local.files._Draft.append", slow_append)
    writing = asyncio.create_task(files.write("file", pieces()))
    await until(entered.is_set)
    writing.cancel()
    await anyio.wait_all_tasks_blocked()
    go_on.set()
    await asyncio.wait([writing])
    assert (writing.cancelled(), len(outcomes), list(root.iterdir())) == (True, 1, [])


async def test_a_large_file_streams_in_flat_memory(files):
    async def chunks():
        for _ in range(32):
            yield bytes(1 << 20)

    tracemalloc.start()
    try:
        await files.write("large", chunks())
        assert sum([len(chunk) async for chunk in files.read("large")]) == 32 << 20
        assert tracemalloc.get_traced_memory()[1] < 6 << 20
    finally:
        tracemalloc.stop()


async def test_a_tree_deeper_than_any_path_can_be_deleted(files, root):
    for _ in range(3):
        await files.mkdir("new/" + "d/" * 400)
        with contextlib.suppress(errors.NotFound):
            await files.move("deep", "new/" + "d/" * 400 + "deep")
        await files.move("new", "deep")
    await files.delete("deep", recursive=True)
    assert list(root.iterdir()) == []


@pytest.mark.parametrize(
    ("attempt", "reason"),
    [
        (lambda files: files.stat("missing/file"), "FILE_NOT_FOUND"),
        (lambda files: files.delete("missing", recursive=True), "FILE_NOT_FOUND"),
        (lambda files: files.move("missing", "new/x"), "FILE_NOT_FOUND"),
        (lambda files: drain(files.read("folder")), "NOT_A_FILE"),
        (lambda files: drain(files.read("pipe")), "NOT_A_FILE"),
        (lambda files: drain(files.read("loop")), "FILE_ERROR"),
        (lambda files: files.write("folder", b""), "NOT_A_FILE"),
        (lambda files: files.write("folder/file/below", b""), "NOT_A_FOLDER"),
        (lambda files: files.write("x", b"", mode=0o4755), "BAD_MODE"),
        (lambda files: files.list("folder/file"), "NOT_A_FOLDER"),
        (lambda files: files.mkdir("folder/file"), "FILE_EXISTS"),
        (lambda files: files.move("pipe", "folder/file"), "FILE_EXISTS"),
        (lambda files: files.move("folder", "folder/new/x"), "BAD_PATH"),
        (lambda files: files.delete("folder"), "FOLDER_NOT_EMPTY"),
        (lambda files: files.delete("", recursive=True), "BAD_PATH"),
        (lambda files: files.stat("a\0"), "BAD_PATH"),
        (lambda files: files.stat("a" * 300), "BAD_PATH"),
    ],
)
async def test_a_mistake_has_a_reason_and_changes_nothing(files, root, attempt, reason):
    await files.write("folder/file", b"kept")
    os.mkfifo(root / "pipe")
    (root / "loop").symlink_to("loop")
    before = await files.list("", recursive=True)
    with pytest.raises(errors.SandlotError) as raised:
        await attempt(files)
    assert raised.value.reason == reason
    assert await files.list("", recursive=True) == before
