"""The options with which a session starts from a repository."""

import hashlib
from dataclasses import dataclass
from typing import Annotated

from click import BadParameter

from sandlot import aio
from sandlot_server.cli.options import not_empty
from sandlot_server.cli.parsing import Option
from sandlot_server.config.loader import typed_path


@dataclass(frozen=True)
class RepositoryOptions:
    repo: Annotated[str, Option(metavar="URL", callback=not_empty, help="Work in a fresh clone of this.")] = (
        ""
    )
    setup: Annotated[str, Option(metavar="SCRIPT", help="Makes that clone ready, such as 'npm ci'.")] = ""
    environment: Annotated[
        str, Option(metavar="NAME", callback=not_empty, help="Start from this environment instead.")
    ] = ""
    ref: Annotated[str, Option(metavar="NAME", callback=not_empty, help="The branch, tag or commit.")] = ""

    @property
    def url(self) -> str:
        return self.repo and as_url(self.repo)

    @property
    def environment_id(self) -> str:
        """The same for the same options, so that runs share a build."""
        digest = hashlib.sha256(f"{self.url}\0{self.setup}".encode()).hexdigest()
        return f"repo-{digest[:16]}" if self.repo else self.environment

    def check(self) -> None:
        if self.repo and self.environment:
            raise BadParameter("give either --repo or --environment.")
        if self.setup and not self.repo:
            raise BadParameter("it goes with --repo. Add that.", param_hint="--setup")

    async def fields(self, client: aio.Client) -> dict[str, str]:
        """Of a new session."""
        if self.repo:
            await client.create_environment(self.environment_id, git_url=self.url, setup=self.setup)
        return {"environment": self.environment_id, "ref": self.ref}


def as_url(text: str) -> str:
    """As for git, an address with no colon is a folder."""
    return text if ":" in text.partition("/")[0] else typed_path(text).resolve().as_uri()
