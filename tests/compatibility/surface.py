"""Lists the names that programs may rely on, other than the protos' and the routes.

After adding one: python -m tests.compatibility.surface > tests/compatibility/surface.txt
"""

import inspect
import re
from pathlib import Path

import msgspec.inspect

import sandlot
import sandlot.aio
import sandlot_server
from sandlot import SandlotError
from sandlot_server.cli.main import COMMANDS, load
from sandlot_server.config import Config
from sandlot_server.store.contract import Kind


def commands():
    for name in COMMANDS:
        yield from _command(f"sandlot {name}", load(name))


def _command(path, command):
    yield path
    yield from (
        f"{path} {flag}"
        for each in command.params
        if not getattr(each, "hidden", False)
        for flag in each.opts
        if flag.startswith("-")
    )
    for name, child in getattr(command, "commands", {}).items():
        yield from _command(f"{path} {name}", child)


def config_keys(path, kind):
    for inner in getattr(kind, "types", [kind]):
        if isinstance(inner, msgspec.inspect.DictType):
            yield from config_keys(f"{path}NAME.", inner.value_type)
        for field in getattr(inner, "fields", ()):
            yield f"config {path}{field.encode_name}"
            yield from config_keys(f"{path}{field.encode_name}.", field.type)


def python_names(path, value):
    yield path
    if inspect.isfunction(value):
        yield from (f"{path}({name})" for name in inspect.signature(value).parameters if name != "self")
    elif inspect.isclass(value) and not issubclass(value, Exception):
        for name, member in vars(value).items():
            if not name.startswith("_"):
                yield from python_names(f"{path}.{name}", member)


def reasons():
    """Each reason with its code. It is the name in capitals that an error is made with, or that follows its
    class in a table; a subclass that fixes its reason passes it to its base."""
    client_codes = {each.__name__: each.code for each in (SandlotError, *SandlotError.__subclasses__())}
    name, reason = rf"\b({'|'.join(client_codes)})", r'\s*"([A-Z_]+)"'
    made = re.compile(rf"{name}(?:[(,]|\):(?:\n(?: .*)?)*?\n +super\(\).__init__\(){reason}")
    server_codes = client_codes | {"SandlotError": "INTERNAL"}
    for package, codes in (sandlot, client_codes), (sandlot_server, server_codes):
        for source in Path(package.__file__).parent.rglob("*.py"):
            yield from ((found, codes[kind]) for kind, found in made.findall(source.read_text()))
    yield from ((f"{kind.name}_NOT_FOUND", "NOT_FOUND") for kind in Kind)


def surface():
    names = {*commands(), *config_keys("", msgspec.inspect.type_info(Config))}
    names.update(f"reason {reason} {code}" for reason, code in reasons())
    for name in sandlot.__all__:
        names.update(python_names(f"sandlot.{name}", getattr(sandlot, name)))
    return sorted(names | {f"sandlot.aio.{name}" for name in sandlot.aio.__all__})


if __name__ == "__main__":
    print(*surface(), sep="\n")
