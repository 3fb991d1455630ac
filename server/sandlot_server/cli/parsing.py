"""Makes click commands from annotated functions.

Typer would do the same, but it loads pydantic, which adds half to the server's start-up time.
"""

import dataclasses
import inspect
from collections.abc import Callable, Iterator
from pathlib import Path
from types import NoneType
from typing import Any, Literal, get_args, get_origin

import click

from sandlot_server.config.loader import typed_path

Function = Callable[..., None]


class Option:
    """In an `Annotated`. It takes the arguments of click's; the type and the default are the parameter's."""

    def __init__(self, *names: str, **settings: Any) -> None:
        self.names, self.settings = names, settings


class Argument(Option): ...


def command(function: Function, name: str = "", kind: type[click.Command] = click.Command) -> click.Command:
    """A parameter whose type is a dataclass stands for that class's fields."""

    def call(target: Callable[..., Any], values: dict[str, Any]) -> Any:
        return target(
            **{
                each.name: call(each.annotation, values) if _is_group(each) else _plain(values[each.name])
                for each in inspect.signature(target).parameters.values()
            }
        )

    return kind(
        name or function.__name__,
        callback=lambda **values: call(function, values),
        params=list(_parameters(function)),
        help=inspect.getdoc(function),
    )


class Group(click.Group):
    def add(self, name: str = "") -> Callable[[Function], Function]:
        def register(function: Function) -> Function:
            self.add_command(command(function, name))
            return function

        return register


def _parameters(function: Callable[..., Any]) -> Iterator[click.Parameter]:
    for each in inspect.signature(function).parameters.values():
        if _is_group(each):
            yield from _parameters(each.annotation)
            continue
        kind, declared = get_args(each.annotation)
        kind = get_args(kind)[0] if NoneType in get_args(kind) else kind
        is_list, required = get_origin(kind) is list, each.default is each.empty
        settings = {"type": _click_type(get_args(kind)[0] if is_list else kind), "required": required}
        settings |= ({} if required or is_list else {"default": each.default}) | declared.settings
        if isinstance(declared, Argument):
            yield click.Argument([each.name], nargs=-1 if is_list else 1, **settings)
        else:
            flag = each.name.replace("_", "-")
            names = declared.names or [f"--{flag}/--no-{flag}" if kind is bool else f"--{flag}"]
            settings |= (
                {"is_flag": True} if kind is bool else {"show_default": bool(each.default) and not required}
            )
            yield click.Option([*names, each.name], multiple=is_list, **settings)


def _click_type(kind: Any) -> Any:
    if get_origin(kind) is Literal:
        return click.Choice(get_args(kind), case_sensitive=False)
    return typed_path if kind is Path else kind


def _is_group(parameter: inspect.Parameter) -> bool:
    return dataclasses.is_dataclass(parameter.annotation)


def _plain(value: Any) -> Any:
    return list(value) if isinstance(value, tuple) else value
