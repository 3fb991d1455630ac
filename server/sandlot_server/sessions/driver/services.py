from contextlib import suppress
from dataclasses import dataclass, field
from functools import cache, cached_property
from pathlib import Path

import anyio

from sandlot import v1 as pb
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import support
from sandlot_server.config import Limits
from sandlot_server.config.schema import CheckpointsConfig
from sandlot_server.environments.manager import Environments
from sandlot_server.errors import InvalidArgument
from sandlot_server.masking.vault import Vault
from sandlot_server.models.prices import Prices
from sandlot_server.sessions.driver.rewind_locks import RewindLocks
from sandlot_server.sessions.log.observers import Outbox, Telemetry
from sandlot_server.sessions.machine.transition import Abilities, Config
from sandlot_server.settings.latency import Latencies
from sandlot_server.settings.validation import Offerings
from sandlot_server.store.contract import Store


@dataclass(frozen=True)
class Services(Offerings):
    """What all sessions of a server share."""

    store: Store
    environments: Environments
    prices: Prices
    limits: Limits
    checkpoints: CheckpointsConfig
    vault: Vault
    login_home: Path  # where `use_login` finds an agent's login
    scratch: Path  # for files that last no longer than a call
    telemetry: Telemetry = field(default_factory=Telemetry)
    outbox: Outbox = field(default_factory=Outbox)
    latencies: Latencies = field(default_factory=Latencies)
    rewind_locks: RewindLocks = field(default_factory=RewindLocks)
    inheritance_lock: anyio.Lock = field(default_factory=anyio.Lock)

    @cached_property
    def machine_config(self) -> Config:
        return Config(self.limits, cache(self._abilities), self.workspaces.replica)

    def _abilities(self, agent_id: str) -> Abilities:
        with suppress(InvalidArgument):  # it may have left the config
            adapter = self.catalog.get(agent_id)
            return Abilities(
                steers=Feature.STEERING in adapter.native,
                interrupts=Feature.INTERRUPT in adapter.native,
                corrects=adapter.corrects_calls,
                plans=Feature.PLAN_MODE in adapter.native,
                takes_system_prompt=Feature.SYSTEM_PROMPT in adapter.native,
                saves_memory=bool(adapter.state_paths),
                forks=support(adapter)[Feature.FORK] != pb.Agent.UNSUPPORTED,
                knows_prices=adapter.verified and Feature.COST in adapter.native,
                handles_refusals=adapter.handles_refusals,
                one_turn_per_process=adapter.one_turn_per_process,
            )
        return Abilities()
