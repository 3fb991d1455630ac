"""A server of the first release, from another Python environment."""

from tests.support.server import FAKE_AGENTS, Server


class Released(Server):
    def __init__(self, python, config="", **options):
        super().__init__(config, **options)
        self.python = str(python)
        self.env.pop("SANDLOT_SANDBOX", None)

    @property
    def command(self):
        return [self.python, *super().command[1:]]

    def config_text(self):
        return self.config + FAKE_AGENTS.replace("late_output_seconds = 0", "")
