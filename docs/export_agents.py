"""Rewrites the tables in agents.md from the adapters' own declarations."""

from collections.abc import Iterable, Sequence
from pathlib import Path

from sandlot import v1 as pb
from sandlot_server.agents.catalog import BUILT_IN, Catalog
from sandlot_server.agents.contract import Feature
from sandlot_server.agents.features import support
from sandlot_server.agents.install import release_of
from sandlot_server.config import AgentConfig

PAGE = Path(__file__).with_name("agents.md")
START, END = "<!-- From here, `make generate` writes the page. -->\n", "<!-- Up to here. -->\n"
WORDS = {pb.Agent.NATIVE: "yes", pb.Agent.EMULATED: "emulated", pb.Agent.UNSUPPORTED: "-"}


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in (head, ["---"] * len(head), *rows))


def generate() -> str:
    catalog = Catalog({"ACP": AgentConfig(protocol="acp", command=("agent",))}, Path(), {})
    adapters = [*sorted(map(catalog.get, BUILT_IN), key=lambda each: not each.verified), catalog.get("ACP")]
    agents = table(
        ["Id", "Agent", "Version", "Model APIs", "Verified"],
        (
            [
                f"`{each.id}`",
                each.title,
                release_of(each.package) if each.package else "-",
                ", ".join(each.apis) or "its own service",
                "yes" if each.verified else "no",
            ]
            for each in adapters[:-1]
        ),
    )
    features = table(
        ["Feature", *(each.id for each in adapters)],
        ([f"`{feature}`", *(WORDS[support(each)[feature]] for each in adapters)] for feature in Feature),
    )
    notes = "".join(f"- **{each.title}.** {each.note}\n" for each in adapters if each.note)
    return f"\n{agents}\n## Features\n\n{features}\n## What to know\n\n{notes}\n"


if __name__ == "__main__":
    text = PAGE.read_text()
    PAGE.write_text(text.partition(START)[0] + START + generate() + END + text.partition(END)[2])
