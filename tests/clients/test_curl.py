import json
import shutil
import subprocess

import pytest

from tests.clients.scenario import AGENT, PROMPT, dropped_in_mid_turn

pytestmark = pytest.mark.system


def test_the_scenario(server, tmp_path):
    assert shutil.which("curl"), "curl is missing: install the package curl"

    def curl(path, body):
        command = ["curl", "-sN", "-H", f"authorization: Bearer {server.token}", "-d", json.dumps(body)]
        with subprocess.Popen([*command, way.url + path], env={}, stdout=subprocess.PIPE) as process:
            yield from (json.loads(line) for line in process.stdout if line.endswith(b"\n"))

    def follow(cursor):
        for line in curl(f"/v1/sessions/s/turns:run?afterSequence={cursor}", {"id": "t", "prompt": PROMPT}):
            cursor = line["result"]["cursor"]
            for event in line["result"]["events"]:
                events.append(event)
                if request := event.get("permissionRequested"):
                    path = f"/v1/sessions/s/permissionRequests/{request['id']}:resolve"
                    list(curl(path, {"decision": "ALLOW_ONCE"}))
        return cursor

    events = []
    with dropped_in_mid_turn(server, tmp_path) as way:
        list(curl("/v1/sessions", {"id": "s", "agent": AGENT, "endpoint": "scripted", "cwd": str(tmp_path)}))
        cursor = follow(0)
        assert "turnEnded" not in events[-1]
        follow(cursor)
    logged = [event.sequence for event in server.driver("s").events() if event.turn_id]
    assert [int(event["sequence"]) for event in events] == logged
    assert events[-1]["turnEnded"]["outputText"] == "After."
