"""Starts an ACP agent, and gives it the session's endpoint through the variables that its config names."""

import re

from sandlot_server.agents.contract import Launch, Setup
from sandlot_server.config import AgentConfig

PLACEHOLDER = re.compile(r"\{(base_url|api_key|model)\}")


def launch(setup: Setup) -> Launch:
    values = {"model": setup.session.model}
    if endpoint := setup.endpoint:
        values = {"base_url": endpoint.base_url, "api_key": endpoint.api_key}
        values["model"] = setup.session.model or endpoint.model
    env = {
        name: PLACEHOLDER.sub(lambda found: values[found[1]], template)
        for name, template in setup.config.env.items()
        # With no value for it, a variable is left unset, and the agent uses its own default.
        if setup.config.api and (used := PLACEHOLDER.findall(template)) and all(map(values.get, used))
    }
    return Launch(setup.command, env)


def plain_variables(config: AgentConfig) -> dict[str, str]:
    """Those of the config that `launch` does not fill in."""
    return {
        name: value for name, value in config.env.items() if not (config.api and PLACEHOLDER.search(value))
    }


def takes_model_by_variable(config: AgentConfig) -> bool:
    return bool(config.api) and any("{model}" in value for value in config.env.values())
