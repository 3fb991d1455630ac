import json

import pytest

from sandlot_server.settings import schema_worker
from tests.support.driver import refused

SCHEMA = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})


@pytest.mark.parametrize(
    "message",
    [
        ' {"n": 1}\n',
        'Here it is: {"n": 1}. Anything else?',
        'Not {this}, but:\n```json\n{"n": 1}\n```',
        '```\n{"n": 0}\n```\nSorry:\r\n```JSON\r\n{"n": 1}\r\n```',
    ],
)
def test_the_value_is_found_in_prose_and_fences(message):
    assert schema_worker.extract(message, SCHEMA) == ('{"n": 1}', "")


@pytest.mark.parametrize(
    ("message", "mistake"),
    [
        ("", "no JSON"),
        ('{"n": NaN}', "no JSON"),
        ('{"n": "1"}', 'at $.n, "1" is not'),
        ("[" * 9999, "no JSON"),
    ],
    ids=["empty", "NaN", "wrong type", "deep"],
)
def test_a_mismatch_says_what_is_wrong(message, mistake):
    assert mistake in schema_worker.extract(message, SCHEMA)[1]


@pytest.mark.parametrize(
    ("schema", "good", "bad"),
    [
        ({"pattern": r"^\p{L}+(?<y>\d)$"}, "é1", "11"),
        ({"pattern": r"^\d+$"}, "12", "12\n"),
        ({"multipleOf": 0.01}, 19.99, 19.995),
        ({"$defs": {"a": {"$id": "urn:name", "type": "string"}}, "$ref": "urn:name"}, "a", 1),
        ({"$schema": "http://json-schema.org/schema#", "type": "string", "format": "email"}, "a", 1),
    ],
)
def test_a_schema_means_what_its_own_specification_says(schema, good, bad):
    mistakes = [schema_worker.mistake(json.dumps(value), json.dumps(schema)) for value in (good, bad)]
    assert list(map(bool, mistakes)) == [False, True]


def test_the_agent_is_shown_the_schema_for_that_turn_only(server):
    session = server.session()
    result = session.run('SAY Sure: {"n": 1}', output_schema_json=SCHEMA)
    assert (result.outcome, result.turn.output_json) == ("COMPLETED", '{"n": 1}')
    assert [item.user_message.text for item in result.items("user_message")] == [result.turn.prompt]
    assert SCHEMA in session.ask("RECALL")
    assert session.ask("ECHO") == "ECHO"


@pytest.mark.parametrize(("retries", "corrections"), [(None, 2), (0, 0), (3, 3)])
def test_corrections_are_bounded(server, retries, corrections):
    result = server.session().run('SAY {"n": "x"}', output_schema_json=SCHEMA, max_output_retries=retries)
    assert (result.outcome, result.turn.output_json) == ("FAILED INVALID_OUTPUT", "")
    asked = [item.user_message.text for item in result.items("user_message") if item.user_message.generated]
    assert len(asked) == corrections
    assert "$.n" in [*asked, result.turn.error.message][0]


def test_a_turn_that_fails_has_no_value_and_is_not_corrected(server):
    result = server.session().run('SAY {"n": 1}\nFAIL 500', output_schema_json=SCHEMA)
    assert (result.outcome, result.turn.output_json) == ("FAILED PROVIDER", "")
    assert len(result.items("user_message")) == 1


@pytest.mark.parametrize(
    "schema",
    ["{", "[]", '{"type": "whole"}', '{"$ref": "#/absent"}', '{"$ref": "http://127.0.0.1:1/schema"}'],
)
def test_an_unusable_schema_is_refused_at_once(server, schema):
    with refused("INVALID_ARGUMENT", "BAD_SCHEMA"):
        server.session().start("SAY 1", output_schema_json=schema)


def test_too_many_retries_are_refused(server):
    with refused("INVALID_ARGUMENT", "BAD_SETTING", saying="0 to 10"):
        server.session().start("SAY 1", output_schema_json=SCHEMA, max_output_retries=11)


@pytest.mark.parametrize(
    ("text", "value"),
    [
        (
            "country: no\nlit: on\nday: 2027-01-02\nat: 12:30\nn: 1_000",
            {"country": "no", "lit": "on", "day": "2027-01-02", "at": "12:30", "n": "1_000"},
        ),
        ("[010, 0o10, 0x10, 1e3, TRUE, ~, '7', !!str 7]", [10, 8, 16, 1000.0, True, None, "7", "7"]),
        ("Here it is:\r\n```YAML\r\n1: &a [x]\r\n2: *a\r\n```\r\nDone.", {"1": ["x"], "2": ["x"]}),
        ("code: |\n  ```\n  ls\n  ```\n", {"code": "```\nls\n```\n"}),
        ("%YAML 1.1\n---\n[no]", ["no"]),
    ],
)
def test_yaml_is_read_by_the_core_schema_of_1_2(text, value):
    found, mistake = schema_worker.extract_yaml(text, "{}")
    assert (json.loads(found or "0"), mistake) == (value, "")


LAUGHS = "a0: &a0 [x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n}, ' * 9}]\n" for n in range(12))


@pytest.mark.parametrize(
    ("text", "mistake"),
    [
        (LAUGHS, "aliases"),
        ("&a [*a]", "itself"),
        ("a: 1\na: 2", "twice"),
        ("a: .inf", "no number"),
        ("!!python/name:os.system ''", "tag"),
        ("a: [", "not usable"),
        ("a\n---\nb", "single document"),
    ],
    ids=range(7),
)
def test_yaml_that_json_cannot_hold_is_a_mistake(text, mistake):
    assert mistake in schema_worker.extract_yaml(text, "{}")[1]


def test_a_real_agent_is_asked_for_yaml_and_corrected(server):
    schema = json.dumps({"properties": {"country": {"type": "string"}}})
    prompt = "SAY country: 47\nNEXT\nSAY country: no"
    result = server.session("builtin").run(prompt, output_schema_json=schema, output_format="YAML")
    assert json.loads(result.turn.output_json) == {"country": "no"}
    assert "corrected YAML value" in result.items("user_message")[-1].user_message.text
