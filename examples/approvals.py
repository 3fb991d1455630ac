"""Decides each of an agent's permission requests in code. Needs no key: the model is scripted."""

import sandlot
from sandlot import v1 as pb


def decide(request: pb.PermissionRequest) -> bool:
    line = request.tool_call.command.line
    allowed = line == "touch wanted.txt"
    print("allowed:" if allowed else "denied:", line)
    return allowed


with sandlot.embedded() as client:
    session = client.create_session(agent="claude", endpoint="scripted")
    run = session.run("RUN touch wanted.txt\nRUN touch unwanted.txt\nSAY Done.", on_permission=decide)
    print(run.result().output_text)
