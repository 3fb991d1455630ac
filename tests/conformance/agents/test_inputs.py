"""What a caller gives an agent: attachments, instructions, models, MCP servers, skills and a schema."""

import base64
import json
import re

import pytest

from sandlot import v1 as pb
from tests.conformance.agents.subjects import HOUSE_CALL_USD, HOUSE_MODEL, SECRETS, SKILL, SYSTEM_PROMPT
from tests.support.driver import select

PNG = base64.b64decode(
    "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAIAAACQd1PeAAAADElEQVR4nGP4z8AAAAMBAQDJ/pLvAAAAAElFTkSuQmCC"
)


@pytest.mark.needs("images")
def test_an_image_reaches_the_model(session):
    assert session.ask("IMAGES", attachments=[{"data": PNG}]) == f"image/png {len(PNG)}"


@pytest.mark.needs("files")
def test_a_file_is_where_the_model_is_told_it_is(session):
    told = session.ask("RECALL", attachments=[{"name": "log book.txt", "data": b"calm seas\n"}])
    [path] = set(re.findall(r"/\S+/log book\.txt", told))
    assert "calm seas" in session.ask(f"READ {path}")


@pytest.mark.needs("system_prompt")
def test_the_system_prompt_reaches_the_model_and_can_be_changed(session):
    assert SYSTEM_PROMPT in session.ask("SYSTEM")
    session.update(system_prompt="Only ever whisper.")
    assert "Only ever whisper." in session.ask("SYSTEM")


@pytest.mark.needs("model")
def test_the_model_changes_between_turns_and_has_the_operators_price(agent, session):
    first = session.ask("MODEL").split()[0]
    session.update(model=HOUSE_MODEL)
    assert session.ask("MODEL").split()[0] == HOUSE_MODEL
    cost = session.run("RUN true", "ALLOW_ONCE").turn.usage.cost_usd
    assert cost == pytest.approx(2 * HOUSE_CALL_USD if "cost" in agent.features else 0)
    session.update(model="")
    assert session.ask("MODEL").split()[0] == first != HOUSE_MODEL


@pytest.mark.needs("effort")
def test_the_effort_changes_between_turns(session):
    effort = "low" if session.ask("MODEL").endswith("effort=high") else "high"
    session.update(effort=effort)
    assert session.ask("MODEL").endswith(f"effort={effort}")


@pytest.mark.needs("list_models")
def test_models_are_listed_without_leaving_a_session(agent):
    stub = agent.server.stub
    before = {each.id for each in stub.ListSessions(pb.ListSessionsRequest()).sessions}
    models = stub.ListModels(pb.ListModelsRequest(agent_id=agent.id, endpoint="scripted")).models
    assert models
    assert all(model.id and model.title for model in models)
    assert {each.id for each in stub.ListSessions(pb.ListSessionsRequest()).sessions} == before


def check_echo(session, server, secret):
    name = f"mcp__{server}__echo"
    result = session.run(f'TOOL {name} {{"text": "ahoy"}}', "ALLOW_ONCE")
    [request], [item] = result.all("permission_requested"), result.items("tool_call")
    assert (request.tool_call.name, request.tool_call.category) == (name, pb.ToolCall.MCP)
    assert (item.tool_call.name, item.status) == (name, pb.Item.COMPLETED)
    assert f"ahoy {SECRETS[secret][::-1]}" in result.text


@pytest.mark.needs("mcp_stdio")
def test_an_mcp_server_is_reached_over_stdio_with_its_secret(session):
    check_echo(session, "near", "STDIO_WORD")


@pytest.mark.needs("mcp_http")
def test_an_mcp_server_is_reached_over_http_with_its_secret(session):
    check_echo(session, "far", "HTTP_WORD")


@pytest.mark.needs("mcp_stdio")
def test_an_mcp_server_that_fails_is_reported(session):
    session.ask("SAY hello")
    notices = select(session.events(), "notice")
    failures = [notice.message for notice in notices if notice.kind == pb.Notice.MCP_SERVER_FAILED]
    assert failures
    assert all("broken" in message for message in failures), failures


@pytest.mark.needs("skills")
def test_the_model_is_offered_a_skill_and_its_files_are_in_place(session):
    assert SKILL["description"] in session.ask("CONTEXT")
    folder = f"$(find ~/ -type d -name {SKILL['name']})"
    said = session.ask(f"RUN cat {folder}/SKILL.md {folder}/data/ports.txt")
    assert SKILL["instructions"] in said
    assert "Whitby" in said


SCHEMA = json.dumps({"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]})


@pytest.mark.needs("structured_output")
def test_structured_output_is_corrected_until_it_meets_the_schema(session):
    result = session.run('SAY {"n": "seven"}\nNEXT\nSAY {"n": 7}', output_schema_json=SCHEMA)
    assert (result.outcome, result.turn.output_json) == ("COMPLETED", '{"n": 7}')
    assert [item.user_message.generated for item in result.items("user_message")] == [False, True]
