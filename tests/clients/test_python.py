import sandlot
from tests.clients.scenario import AGENT, PROMPT, dropped_in_mid_turn


def test_the_scenario(server, tmp_path):
    with (
        dropped_in_mid_turn(server, tmp_path) as way,
        sandlot.connect(way.address, token=server.token) as client,
    ):
        session = client.create_session(agent=AGENT, endpoint="scripted", cwd=tmp_path)
        events = list(session.run(PROMPT, on_permission=lambda _: True))
    assert events == [event for event in server.driver(session.id).events() if event.turn_id]
    assert events[-1].turn_ended.output_text == "After."
