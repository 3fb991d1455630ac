import subprocess

import pytest

from sandlot import v1 as pb
from sandlot_server.agents.mapping import change_from_texts, provider_error, workspace_path


@pytest.mark.parametrize(
    ("path", "cwd", "expected"),
    [
        ("a/../b.txt", "/w", "b.txt"),
        ("/w/a/b.txt", "/w/", "a/b.txt"),
        ("/w", "/w", "."),
        ("/w2/a", "/w", "/w2/a"),
        ("../a", "/w/x", "/w/a"),
        ("/a", "/", "a"),
    ],
)
def test_a_path_is_relative_only_inside_the_workspace(path, cwd, expected):
    assert workspace_path(path, cwd) == expected


@pytest.mark.parametrize(
    ("before", "after", "kind"),
    [
        (None, "new\n", pb.FileChange.ADDED),
        ("old\n", None, pb.FileChange.DELETED),
        ("a\nb", "a\nc", pb.FileChange.MODIFIED),
        ("a\r\n\fb\n", "a\r\n\fc\n", pb.FileChange.MODIFIED),
        ("-- a\n", "++ b\n", pb.FileChange.MODIFIED),
    ],
)
def test_git_can_apply_a_diff(tmp_path, before, after, kind):
    file = tmp_path / "f.txt"
    if before is not None:
        file.write_bytes(before.encode())
    change = change_from_texts(str(file), before, after, str(tmp_path))
    subprocess.run(["git", "apply"], input=change.diff.encode(), cwd=tmp_path, check=True)
    assert (change.path, change.kind) == ("f.txt", kind)
    assert (file.read_bytes().decode() if file.exists() else None) == after


@pytest.mark.parametrize(
    ("status", "message", "kind", "retryable"),
    [
        (401, "no", "AUTH", False),
        (403, "no", "AUTH", False),
        (429, "too many tokens a minute", "RATE_LIMIT", True),
        (413, "no", "CONTEXT_OVERFLOW", False),
        (400, "Prompt is too long", "CONTEXT_OVERFLOW", False),
        (400, "The input token count (9) exceeds the maximum allowed (8).", "CONTEXT_OVERFLOW", False),
        (400, "the request exceeds the available context size", "CONTEXT_OVERFLOW", False),
        (400, "Input is too long for requested model.", "CONTEXT_OVERFLOW", False),
        (400, "API key not valid. Please pass a valid API key.", "AUTH", False),
        (400, "no", "PROVIDER", False),
        (529, "no", "PROVIDER", True),
        (None, "no", "PROVIDER", True),
    ],
)
def test_provider_failures_get_their_kind(status, message, kind, retryable):
    assert provider_error(status, message) == pb.TurnError(kind=kind, message=message, retryable=retryable)
