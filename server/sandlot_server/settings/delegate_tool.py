"""The tool through which a model delegates."""

import json

from sandlot import v1 as pb
from sandlot_server.policy.own_tools import DELEGATE
from sandlot_server.settings.profiles.library import Profiles

_DESCRIPTION = """\
Hands tasks to other agents, and returns their answers. They work in your workspace, but see nothing of this \
conversation or of each other's answers, so each prompt must be complete. Tasks run in order, and a failure \
skips the rest, unless `parallel` is true. You may start {count} tasks in one turn. The profiles are:
{profiles}"""


def delegate_tool(delegation: pb.Delegation, profiles: Profiles) -> pb.Tool:
    known = [profiles.find(name) or pb.Profile(id=name) for name in delegation.profiles]
    task = {
        "type": "object",
        "properties": {
            "profile": {"type": "string", "enum": list(delegation.profiles)},
            "prompt": {"type": "string", "minLength": 1},
        },
        "required": ["profile", "prompt"],
        "additionalProperties": False,
    }
    schema = {
        "type": "object",
        "properties": {
            "tasks": {"type": "array", "items": task, "minItems": 1},
            "parallel": {"type": "boolean"},
        },
        "required": ["tasks"],
        "additionalProperties": False,
    }
    listed = "\n".join(f"- {each.id}: {each.description or each.session.agent}" for each in known)
    description = _DESCRIPTION.format(count=delegation.max_children, profiles=listed)
    return pb.Tool(name=DELEGATE, description=description, input_schema_json=json.dumps(schema))
