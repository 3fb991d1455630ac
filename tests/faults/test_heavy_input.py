"""Each heavy input is dealt with, or refused by name. The benchmark has what each costs."""

import pytest

from sandlot_server.settings import structured_output
from tests.support import heavy

SLOW = ("many_changed_files", "large_attachment", "repeated_attachment")


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.slow] * (name in SLOW)) for name in heavy.CASES]
)
def test_the_outcome(server, tmp_path, name):
    prepare, expected = heavy.CASES[name]
    assert heavy.outcome_of(prepare(server, tmp_path, 1)[1]) == expected


@pytest.mark.anyio
async def test_a_schema_that_would_take_for_ever_is_stopped(monkeypatch):
    monkeypatch.setattr(structured_output, "MAX_SECONDS", 0.5)
    assert "too much time" in await structured_output.mistake_in("{}", heavy.doubling(60))
