import codecs
import json

import pytest

from sandlot import v1 as pb
from sandlot_server.cli.eval.suite import read_suite
from sandlot_server.errors import InvalidArgument

CLEAN = """\
name: Café
repeat: 3
session: {env: {A: 1}, include_raw: yes}
targets:
  one: &one
    agent: codex
    model: 5.10
    budget: {max_tokens: 100}
  two:
    <<: *one
    env: {B: no}
cases:
  - name: 2024-01-02
    prompt: |
      first
      second
    output_schema_json: {const: null, maxLength: 2, enum: [no, true, "1"]}
    expect:
      - contains: x
"""
TARGET = "targets: {a: {agent: x}}\n"


@pytest.mark.parametrize(
    "data",
    [
        CLEAN.encode(),
        codecs.BOM_UTF8 + CLEAN.replace("\n", "\r\n").encode(),
        f"\n# A comment\n---\n{CLEAN}\n\n---\n".encode(),
        CLEAN.replace("repeat", "Repeat")
        .replace("max_tokens", "maxTokens")
        .replace("cases", "CASES")
        .encode(),
        (CLEAN.replace("      - contains", "      contains") + "    files:\nconfig:").encode(),
    ],
)
def test_a_suite_as_people_save_it(tmp_path, data):
    (path := tmp_path / "suite.yaml").write_bytes(data)
    suite = read_suite(path)
    [case] = suite.cases
    assert (suite.name, suite.repeat, case.name, case.turn.prompt) == (
        "Café",
        3,
        "2024-01-02",
        "first\nsecond\n",
    )
    assert suite.targets["two"] == pb.Session(
        agent="codex", model="5.10", budget={"max_tokens": 100}, env={"A": "1", "B": "no"}, include_raw=True
    )
    assert json.loads(case.turn.output_schema_json) == {
        "const": None,
        "maxLength": 2,
        "enum": ["no", True, "1"],
    }
    assert (len(case.expectations), case.turn.budget.max_working_time.seconds) == (1, 600)


def with_case(more):
    return f"{TARGET}cases: [{{name: c, prompt: p, {more}}}]"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("", "the top level: expected one YAML document, and there are 0."),
        ("- a", "the top level: expected a table"),
        ("cases:\n\t- name: x", "line 2: this is not valid YAML: found character '\\t'"),
        ("name: a\nname: b", "line 2: this is not valid YAML: name is given twice"),
        ("name: !!python/name:os.getcwd", "line 1: this is not valid YAML"),
        ("cses: []", "cses: unknown key. Did you mean cases?"),
        (TARGET, "cases: there are none."),
        ("cases: [{name: c, prompt: p}]", "targets: expected names with settings"),
        (
            "targets: {a: {model: m}}\ncases: [{name: c, prompt: p}]",
            "targets.a: it needs an agent or a profile.",
        ),
        (with_case("") + "\nsession: {cwd: /x}", "session.cwd: each trial runs unattended"),
        (with_case("") + "\nrepeat: 0", "repeat: expected a whole number from 1 to 1000, not '0'."),
        (with_case("") + "\nmin_pass_rate: 90", "min_pass_rate: expected a share such as 0.9 or 90%"),
        (with_case("") + "\ntimeout: long", "timeout: 'long' is not a duration."),
        (TARGET + "cases: [{name: c}]", "cases[0].prompt: it needs some text."),
        (TARGET + "cases: [{name: c, prompt: p}, {name: c, prompt: q}]", "cases[1].name: another case has"),
        (with_case("workspace: nowhere"), "cases[0].workspace: "),
        (
            with_case("expect: [{contain: x}]"),
            "cases[0].expect[0].contain: unknown key. Did you mean contains?",
        ),
        (with_case("expect: [{}]"), "cases[0].expect[0]: it is empty."),
        (with_case("expect: [{contains: a, matches: }]"), "cases[0].expect[0].matches: expected text."),
        (
            with_case("expect: [{matches: '('}]"),
            "cases[0].expect[0].matches: this is not a regular expression",
        ),
        (with_case("expect: [{schema: {type: nope}}]"), "cases[0].expect[0].schema: this is not a usable"),
        (with_case("expect: [{python: 'none.py:f'}]"), "cases[0].expect[0].python: none.py cannot be loaded"),
        (with_case("expect: [{python: 'c.py:god'}]"), "cases[0].expect[0].python: c.py has no function god."),
    ],
)
def test_a_mistake_names_its_file_key_and_cause(tmp_path, text, expected):
    (path := tmp_path / "suite.yaml").write_text(text)
    (tmp_path / "c.py").write_text("def good(result): pass")
    with pytest.raises(InvalidArgument) as caught:
        read_suite(path)
    assert caught.value.message.startswith(f"{path}: {expected}")
