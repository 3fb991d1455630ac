"""The keys under [telemetry] and [webhooks]."""

from typing import Annotated, Literal, get_args

from msgspec import Meta, Struct

from sandlot_server.config.durations import Positive

Url = Annotated[str, Meta(pattern=r"^https?://[^\s/]+\S*$")]
WebhookType = Literal["turn.ended", "permission.requested", "question.asked", "tool.requested"]


class TelemetryConfig(Struct, frozen=True, forbid_unknown_fields=True):
    otlp_endpoint: Url | None = None
    otlp_protocol: Literal["http/protobuf", "grpc"] = "http/protobuf"
    prometheus: str = ""  # HOST:PORT
    include_content: bool = False


class WebhookConfig(Struct, frozen=True, forbid_unknown_fields=True):
    url: Url
    secret_env: str
    types: tuple[WebhookType, ...] = get_args(WebhookType)
    projects: tuple[str, ...] | None = None  # unset: all
    timeout_seconds: Positive = 15
    max_backoff_seconds: Positive = 300
    give_up_hours: Positive = 72
