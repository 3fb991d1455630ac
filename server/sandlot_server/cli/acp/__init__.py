"""`sandlot acp`: Sandlot as an agent of the Agent Client Protocol, for an editor."""

import anyio

from sandlot_server.cli import options
from sandlot_server.cli.acp.agent import Agent
from sandlot_server.cli.opening import Opening
from sandlot_server.cli.settings import TurnOptions


def acp(*, opening: Opening, turn: TurnOptions, yes: options.Yes = False) -> None:
    """Serve an editor over the Agent Client Protocol, on stdio.

    The options apply to each session that the editor starts.
    """
    opening.check()
    anyio.run(Agent(opening, turn.fields(), yes).serve)
