import subprocess

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sandlot_server.agents import diffs
from sandlot_server.agents.mapping import change_from_texts

TEXTS = st.lists(st.sampled_from(["a\n", "b\n", "c\r\n", "\n", "\f", "d"]), min_size=1, max_size=30).map(
    "".join
)


@pytest.mark.parametrize("line_pairs", [0, 1000])
@settings(derandomize=True, max_examples=60, deadline=None, suppress_health_check=list(HealthCheck))
@given(before=TEXTS, after=TEXTS)
def test_git_applies_it(tmp_path, monkeypatch, line_pairs, before, after):
    monkeypatch.setattr(diffs, "_MAX_LINE_PAIRS", line_pairs)
    (file := tmp_path / "f").write_bytes(before.encode())
    diff = change_from_texts("f", before, after, "/").diff
    if before != after:
        command = ["git", "apply", "--whitespace=nowarn"]
        subprocess.run(command, input=diff.encode(), cwd=tmp_path, check=True, env={})
    assert file.read_bytes() == after.encode()


def test_a_file_past_the_limit_has_no_diff():
    change = change_from_texts("f", "a\n" * 300_000, "b\n", "/")
    assert (change.omission, change.diff) == (change.TOO_LARGE, "")
