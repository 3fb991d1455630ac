"""The config file: its schema, and how it is read."""

from sandlot_server.config.loader import load_config
from sandlot_server.config.schema import (
    AgentConfig,
    Api,
    Config,
    EndpointConfig,
    HttpConfig,
    Limits,
    Price,
    Retention,
    SandboxesConfig,
    TlsConfig,
)

__all__ = [
    "AgentConfig",
    "Api",
    "Config",
    "EndpointConfig",
    "HttpConfig",
    "Limits",
    "Price",
    "Retention",
    "SandboxesConfig",
    "TlsConfig",
    "load_config",
]
