from collections.abc import Mapping
from dataclasses import dataclass, field

from sandlot_server.config import Api
from sandlot_server.models.key_command import KeyCommand

# The time limit to give an agent for a model call. If it gave up, it would pay for the call twice.
MODEL_CALL_SECONDS = 86_400


@dataclass(frozen=True)
class Additions:
    """What only the relay knows of, and adds to each call."""

    key_command: KeyCommand | None = None  # gives the key, in place of `api_key`
    auth: str = ""
    headers: Mapping[str, str] = field(default_factory=dict)
    query: Mapping[str, str] = field(default_factory=dict)
    hidden: tuple[str, ...] = ()  # the variables' values that are in those


@dataclass(frozen=True)
class Endpoint:
    """Where one session's model calls go. Each adapter turns this into its agent's own settings."""

    name: str
    api: Api
    base_url: str  # as that vendor's SDK takes it, so OpenAI's ends in /v1
    api_key: str = field(repr=False)  # a placeholder if the endpoint needs none
    model: str = ""  # for sessions that name none
    key_source: str = ""  # where the key came from, in words; empty if there is none
    free: bool = False  # it runs its models itself, so list prices do not apply
    additions: Additions = field(default_factory=Additions, repr=False)
