"""The gRPC service config, with which a client retries the calls that are safe to repeat."""

import json

from api_model import Api
from google.protobuf.descriptor_pb2 import MethodOptions

# Whatever their fields. A command that makes something is safe only with an id, which a config cannot see.
REPEATABLE = {
    "AnswerQuestion",
    "AnswerToolRequest",
    "CancelTurn",
    "InstallAgent",
    "MakeDirectory",
    "PushSession",
    "ResolvePermissionRequest",
    "UpdateSession",
}
# gRPC allows five attempts. They span about as long as a takeover does by default.
RETRY_POLICY = {
    "maxAttempts": 5,
    "initialBackoff": "0.5s",
    "backoffMultiplier": 4,
    "maxBackoff": "20s",
    "retryableStatusCodes": ["UNAVAILABLE"],
}


def render(api: Api) -> str:
    names = [
        {"service": service.full_name, "method": method.name}
        for service in api.services
        for method in service.methods
        if method.name in REPEATABLE or method.GetOptions().idempotency_level == MethodOptions.NO_SIDE_EFFECTS
    ]
    config = {
        "loadBalancingConfig": [{"round_robin": {}}],
        "healthCheckConfig": {"serviceName": ""},
        "methodConfig": [{"name": names, "retryPolicy": RETRY_POLICY}],
    }
    return json.dumps(config, indent=2) + "\n"
