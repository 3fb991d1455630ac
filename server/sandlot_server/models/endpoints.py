"""The server's endpoints, built in and configured, and the choice of API and key for a session."""

import importlib
import re
from collections.abc import Collection, Mapping, Sequence
from contextlib import AsyncExitStack
from dataclasses import dataclass, field, replace
from typing import Self, get_args
from urllib.parse import urlsplit

import anyio
import anyio.to_thread

from sandlot_server.config import Api, EndpointConfig
from sandlot_server.errors import FailedPrecondition, InvalidArgument, suggest
from sandlot_server.models.endpoint import Additions, Endpoint
from sandlot_server.models.key_command import KeyCommand
from sandlot_server.models.scripted.directives import Script, load_script

PLACEHOLDER_KEY = "sandlot-no-key-needed"
_OLLAMA_PORT = 11434
_VARIABLE = re.compile(r"\$\{(\w+)\}")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_SET_BY_HTTP = ("host", "content-length", "transfer-encoding", "connection", "accept-encoding")
_URL_REMEDY = "must be an http:// or https:// URL with no password or query, such as http://127.0.0.1:9000."


@dataclass(frozen=True)
class _Definition:
    apis: Sequence[Api]
    base_url: str = ""
    url_variable: str = ""  # replaces `base_url` when it is set
    key_variables: Sequence[str] = ()
    needs_key: bool = True
    is_root_url: bool = False  # it speaks several vendors' APIs, and OpenAI's are under /v1
    free: bool = False
    model: str = ""
    script: Script | None = None
    additions: Additions = field(default_factory=Additions)  # with ${NAME} still in them


_SCRIPTED = _Definition(get_args(Api), needs_key=False, is_root_url=True, script=Script())
_BUILT_IN = {
    "anthropic": _Definition(
        ["anthropic-messages"], "https://api.anthropic.com", "ANTHROPIC_BASE_URL", ["ANTHROPIC_API_KEY"]
    ),
    "openai": _Definition(
        ["openai-responses", "openai-chat"],
        "https://api.openai.com/v1",
        "OPENAI_BASE_URL",
        ["OPENAI_API_KEY", "CODEX_API_KEY"],
    ),
    "google": _Definition(
        ["gemini"],
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ["GEMINI_API_KEY", "GOOGLE_API_KEY"],
    ),
    "ollama": _Definition(
        ["openai-chat", "openai-responses", "anthropic-messages"],
        f"http://127.0.0.1:{_OLLAMA_PORT}",
        "OLLAMA_HOST",
        ["OLLAMA_API_KEY"],
        needs_key=False,
        is_root_url=True,
        free=True,
    ),
    "scripted": _SCRIPTED,
}
KEY_VARIABLES = {name: definition.key_variables for name, definition in _BUILT_IN.items()}


class Endpoints:
    """Owns the scripted models' servers, which start on first use."""

    def __init__(self, configured: Mapping[str, EndpointConfig], environ: Mapping[str, str]) -> None:
        self._definitions = _BUILT_IN | {name: _define(name, it, environ) for name, it in configured.items()}
        self._environ = environ
        self._servers = AsyncExitStack()
        self._server_urls: dict[str, str] = {}
        self._starting = anyio.Lock()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self._servers.aclose()

    def check(self, name: str, apis: Sequence[Api], secrets: Mapping[str, str]) -> Api:
        """Raises what `resolve` would, and starts nothing. Returns the API that it would choose."""
        api = self._api(name, apis)
        self._key(name, secrets)
        self._url(name)
        self._additions(name)
        return api

    async def resolve(self, name: str, apis: Sequence[Api], secrets: Mapping[str, str]) -> Endpoint:
        """`apis` are the agent's, best first."""
        definition = self._get(name)
        api, key, url = self._api(name, apis), self._key(name, secrets), self._url(name)
        if definition.script is not None:
            url = await self._serve(name, definition.script)
        if definition.is_root_url:
            url = url.removesuffix("/v1") + ("/v1" if api.startswith("openai") else "")
        source = _key_source(definition, secrets, self._environ)
        return Endpoint(name, api, url, key, definition.model, source, definition.free, self._additions(name))

    def names(self) -> Collection[str]:
        return self._definitions.keys()

    def has_key(self, name: str) -> bool:
        """Whether a session can use it with no key of its own."""
        definition = self._definitions.get(name)
        return definition is not None and (not definition.needs_key or bool(_keys(definition, self._environ)))

    def default_model(self, name: str) -> str:
        return self._get(name).model

    def secret_values(self) -> list[str]:
        values = {key for it in self._definitions.values() for key in _keys(it, self._environ)}
        names = (name for it in self._definitions.values() for name in _variables_in(it.additions))
        return sorted({*values, *filter(None, (self._environ.get(name, "").strip() for name in names))})

    def keys_among(self, secrets: Mapping[str, str], names: Collection[str] | None = None) -> set[str]:
        """The secrets that are keys of those endpoints, or of any."""
        chosen = (it for name, it in self._definitions.items() if names is None or name in names)
        return {key for definition in chosen for key in _keys(definition, secrets)}

    def _get(self, name: str) -> _Definition:
        if name not in self._definitions:
            cause = f"There is no endpoint {name[:100]!r}. {suggest(name, self._definitions)}"
            raise InvalidArgument("UNKNOWN_ENDPOINT", cause)
        return self._definitions[name]

    def _api(self, name: str, apis: Sequence[Api]) -> Api:
        spoken = self._get(name).apis
        for api in apis:
            if api in spoken:
                return api
        cause = f"The endpoint {name} speaks {' and '.join(spoken)}"
        if not apis:
            remedy = "but this agent finds its model by itself. Leave the endpoint unset."
        else:
            fitting = [other for other, it in self._definitions.items() if set(it.apis) & set(apis)]
            remedy = f"but this agent needs {' or '.join(apis)}. Use one of: {', '.join(fitting)}."
        raise InvalidArgument("INCOMPATIBLE_ENDPOINT", f"{cause}, {remedy}")

    def _key(self, name: str, secrets: Mapping[str, str]) -> str:
        definition = self._get(name)
        keys = _keys(definition, secrets) or _keys(definition, self._environ)
        if not keys and definition.needs_key:
            raise FailedPrecondition(
                "MISSING_API_KEY",
                f"The endpoint {name} has no key. Set {definition.key_variables[0]} for the server, or give "
                "the session a secret of that name. To try an agent with no key, use the endpoint scripted.",
            )
        if keys and not (keys[0].isascii() and keys[0].isprintable()):
            raise FailedPrecondition(
                "BAD_API_KEY",
                f"The key in {' or '.join(definition.key_variables)} has a line break or another character "
                "that an HTTP header cannot carry. Copy the key again.",
            )
        return keys[0] if keys else PLACEHOLDER_KEY

    def _additions(self, name: str) -> Additions:
        additions = self._get(name).additions
        values = {variable: self._environ.get(variable, "").strip() for variable in _variables_in(additions)}
        for variable, value in values.items():
            if not (value and value.isprintable()):
                raise FailedPrecondition(
                    "MISSING_API_KEY",
                    f"The endpoint {name} refers to ${{{variable}}}. Set that for the server, to one line.",
                )
        headers, query = (
            {key: _VARIABLE.sub(lambda found: values[found[1]], text) for key, text in table.items()}
            for table in (additions.headers, additions.query)
        )
        return replace(additions, headers=headers, query=query, hidden=tuple(values.values()))

    def _url(self, name: str) -> str:
        definition = self._get(name)
        url = self._environ.get(definition.url_variable, "").strip()
        if not url:
            return definition.base_url
        if definition.url_variable == "OLLAMA_HOST" and "://" not in url:
            host, slash, path = url.partition("/")
            port = "" if re.search(r":\d+$", host) else f":{_OLLAMA_PORT}"
            url = f"http://{'127.0.0.1' if host.startswith(':') else ''}{host}{port}{slash}{path}"
        if not _is_base_url(url):
            raise FailedPrecondition("BAD_BASE_URL", f"The server's {definition.url_variable} {_URL_REMEDY}")
        return url.rstrip("/")

    async def _serve(self, name: str, script: Script) -> str:
        async with self._starting:
            if name not in self._server_urls:
                # Importing aiohttp would hold up every stream.
                server = await anyio.to_thread.run_sync(
                    importlib.import_module, "sandlot_server.models.scripted.server"
                )
                self._server_urls[name] = await self._servers.enter_async_context(server.serve(script))
        return self._server_urls[name]


def _keys(definition: _Definition, variables: Mapping[str, str]) -> list[str]:
    return [key for name in definition.key_variables if (key := variables.get(name, "").strip())]


def _variables_in(additions: Additions) -> list[str]:
    return _VARIABLE.findall(" ".join([*additions.headers.values(), *additions.query.values()]))


def _key_source(definition: _Definition, secrets: Mapping[str, str], environ: Mapping[str, str]) -> str:
    if definition.additions.key_command:
        return "its api_key_command"
    for owner, variables in (("the session's secret", secrets), ("the server's variable", environ)):
        for name in definition.key_variables:
            if variables.get(name, "").strip():
                return f"{owner} {name}"
    return ""


def _define(name: str, config: EndpointConfig, environ: Mapping[str, str]) -> _Definition:
    """A table named like a built-in endpoint changes only the keys that it sets."""

    def mistake(key: str, cause: str) -> InvalidArgument:
        return InvalidArgument("BAD_CONFIG", f"In the config file, endpoints.{name}.{key} {cause}")

    definition = _BUILT_IN.get(name)
    if config.script is not None:
        definition = replace(_SCRIPTED, script=load_script(config.script))
    if definition is None:
        if config.api is None:
            raise mistake("api", f"is missing. Set it to one of {', '.join(get_args(Api))}; or set script.")
        if not config.base_url:
            raise mistake("base_url", "is missing. Set it to the URL that the vendor's SDK would take.")
        definition = _Definition([], needs_key=False)
    for key in ("base_url", "api_key_env", "api_key_command", "auth", "headers", "query"):
        if definition.script is not None and getattr(config, key):
            raise mistake(key, "has no meaning for a scripted model. Remove it.")
    if config.base_url:
        if not _is_base_url(config.base_url):
            raise mistake("base_url", _URL_REMEDY)
        definition = replace(definition, base_url=config.base_url.rstrip("/"), url_variable="")
    if config.api_key_env:
        if not re.fullmatch(r"[A-Za-z_]\w*", config.api_key_env, re.ASCII):
            raise mistake("api_key_env", "must be the name of a variable, such as GATEWAY_KEY, not a key.")
        definition = replace(definition, key_variables=[config.api_key_env], needs_key=True)
    key_command = None
    if config.api_key_command:
        if config.api_key_env:
            raise mistake("api_key_command", "and api_key_env both give the key. Remove one.")
        key_command = KeyCommand(name, config.api_key_command, environ)
        definition = replace(definition, key_variables=(), needs_key=False)
    if config.auth and not _HEADER_NAME.fullmatch(config.auth):
        raise mistake("auth", 'must be "bearer", or the name of a header, such as "api-key".')
    for header, value in config.headers.items():
        if not (_HEADER_NAME.fullmatch(header) and value.isprintable()) or header.lower() in _SET_BY_HTTP:
            raise mistake(
                "headers", f"has {header[:100]!r}, which cannot be sent as it is. Mend or remove it."
            )
    return replace(
        definition,
        apis=[config.api] if config.api else definition.apis,
        model=config.model,
        additions=Additions(key_command, config.auth.lower(), config.headers, config.query),
    )


def _is_base_url(url: str) -> bool:
    try:
        parts = urlsplit(url)
        has_address = bool(parts.hostname) and parts.port != 0 and "@" not in parts.netloc
    except ValueError:
        return False
    return has_address and parts.scheme in ("http", "https") and not re.search(r"[\s?#]", url)
