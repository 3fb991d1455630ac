"""A trusted repository's commands: files with a prompt, for which `/NAME arguments` stands."""

import re
import tomllib
from collections.abc import Mapping
from contextlib import suppress

from sandlot_server.errors import SandlotError
from sandlot_server.repository.instructions import MAX_BYTES, as_text
from sandlot_server.repository.tree import Outside, Tree

_CALL = re.compile(r"/([\w:./-]+)(?:\s+(.*))?", re.DOTALL)
_FRONT_MATTER = re.compile(r"\A---\n.*?^---$\n*", re.DOTALL | re.MULTILINE)
_PLACEHOLDER = re.compile(r"\$ARGUMENTS|\$@|\{\{args\}\}|\$([1-9])")
_WORD = re.compile(r""""([^"]*)"|'([^']*)'|(\S+)""")


def read_commands(tree: Tree, folder: str) -> dict[str, str]:
    """Their prompts by name. One in a subfolder is called `subfolder:name`."""
    commands = {}
    for path in tree.files_at(folder)[0]:
        name, _, suffix = path.removeprefix(f"{folder}/").rpartition(".")
        if suffix in ("md", "toml"):
            with suppress(Outside, OSError, SandlotError, tomllib.TOMLDecodeError, KeyError):
                text = as_text(tree.read(tree.resolve(path)[0], MAX_BYTES))
                prompt = _FRONT_MATTER.sub("", text) if suffix == "md" else tomllib.loads(text)["prompt"]
                commands[name.replace("/", ":")] = str(prompt)
    return commands


def expand(prompt: str, commands: Mapping[str, str]) -> str:
    call = _CALL.fullmatch(prompt.strip()) if commands else None
    if not call or not (template := commands.get(call[1].replace("/", ":"))):
        return prompt
    arguments = call[2] or ""
    words = ["".join(groups) for groups in _WORD.findall(arguments)] + [""] * 9
    text, filled = _PLACEHOLDER.subn(lambda it: words[int(it[1]) - 1] if it[1] else arguments, template)
    return text if filled else f"{text}\n\n{arguments}".rstrip()
