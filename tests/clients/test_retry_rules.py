"""The three clients retry the same failures, which the manual names."""

import re

import pytest

from sandlot._retry import _PASSING_REASONS
from tests.support.manual import ROOT


@pytest.mark.parametrize(
    ("path", "listing"),
    [
        ("clients/typescript/src/retry.ts", r"PASSING_REASONS = \[(.*?)\]"),
        ("clients/go/watch.go", r"switch Reason\(err\) {(.*?):"),
        ("docs/errors.md", r"## Retrying(.*?)\n## "),
    ],
)
def test_the_reasons_that_may_pass(path, listing):
    [text] = re.findall(listing, (ROOT / path).read_text(), re.DOTALL)
    # Go has no reason of its own for a lost connection.
    assert {"UNREACHABLE", *re.findall(r"[\"`]([A-Z_]+)[\"`]", text)} == _PASSING_REASONS
