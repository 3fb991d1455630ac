from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path

from sandlot_server.agents.catalog import Catalog
from sandlot_server.config import Limits
from sandlot_server.config.schema import CheckpointsConfig
from sandlot_server.models.endpoints import Endpoints
from sandlot_server.models.prices import Prices
from sandlot_server.sessions.driver.rewind_locks import RewindLocks
from sandlot_server.sessions.driver.vault import Vault
from sandlot_server.sessions.log.observers import Outbox, Telemetry
from sandlot_server.settings.latency import Latencies
from sandlot_server.settings.profiles.library import Profiles
from sandlot_server.store.contract import Store
from sandlot_server.workspaces.manager import Workspaces


@dataclass(frozen=True)
class Services:
    """What all sessions of a server share."""

    store: Store
    catalog: Catalog
    endpoints: Endpoints
    prices: Prices
    workspaces: Workspaces
    profiles: Profiles
    limits: Limits
    checkpoints: CheckpointsConfig
    vault: Vault
    environ: Mapping[str, str]  # the server's; only an adapter's `key_variable` is ever passed on
    known_secrets: tuple[str, ...]  # the server's own, masked in every session
    login_home: Path  # where `use_login` finds an agent's login
    scratch: Path  # for files that last no longer than a call
    telemetry: Telemetry = field(default_factory=Telemetry)
    outbox: Outbox = field(default_factory=Outbox)
    latencies: Latencies = field(default_factory=Latencies)
    rewind_locks: RewindLocks = field(default_factory=RewindLocks)
