"""Checks what a caller asks of a session or a turn. Every option is applied or refused."""

import math
import re
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import PurePosixPath

import anyio
from google.api import field_behavior_pb2 as behavior
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.agents.catalog import Catalog
from sandlot_server.agents.contract import Adapter, Feature
from sandlot_server.agents.features import require
from sandlot_server.errors import FailedPrecondition, InvalidArgument, SandlotError, suggest
from sandlot_server.masking.fields import texts
from sandlot_server.masking.masker import MIN_SECRET_LENGTH, Masker
from sandlot_server.models.defaults import DEFAULT_MODELS, effort_for
from sandlot_server.models.endpoints import Endpoints
from sandlot_server.policy.policy import policies_of
from sandlot_server.policy.validation import validate_policy
from sandlot_server.projects import limits
from sandlot_server.projects.directory import Directory
from sandlot_server.settings import choices, delegation, structured_output
from sandlot_server.settings.profiles.library import Profiles
from sandlot_server.settings.strategy import validate_check, validate_retry_policy
from sandlot_server.settings.tools import check_against_api, schemas_of, validate_tools, with_secrets
from sandlot_server.workspaces.manager import Workspaces

MAX_SESSION_BYTES = 512 << 10
_MAX_EXAMPLES_BYTES = 256 << 10
MAX_SECRETS_BYTES = 256 << 10
MAX_PROMPT_BYTES = 4 << 20  # about a million tokens
_MAX_ENTRIES = {"mcp_servers": 100, "skills": 500}
_MAX_VARIABLE_BYTES = 100_000  # Linux takes no variable over 128 KiB
_VARIABLE = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_MCP_NAME = re.compile(r"[A-Za-z0-9-]+(_[A-Za-z0-9-]+)*")  # two underscores separate it from a tool's name
_LOOPBACK = re.compile(r"https?://(localhost|127(\.\d+){3}|\[::1\])(:\d+)?(/|$)")
_SKILL_NAME = re.compile(r"[a-z0-9]+(-[a-z0-9]+)*")


@dataclass(frozen=True)
class Offerings:
    """What a server has, and so what settings can name."""

    catalog: Catalog
    endpoints: Endpoints
    profiles: Profiles
    workspaces: Workspaces
    directory: Directory
    environ: Mapping[str, str]  # the server's; only an adapter's `key_variable` is ever passed on
    known_secrets: tuple[str, ...]  # the server's own, masked in every session


def fields_with(message: type[Message], wanted: int) -> list[str]:
    fields = message.DESCRIPTOR.fields
    return [each.name for each in fields if wanted in each.GetOptions().Extensions[behavior.field_behavior]]  # type: ignore[index]


def drop_output_fields(message: Message) -> None:
    """So that a reply can be sent back as a request."""
    for name in fields_with(type(message), behavior.OUTPUT_ONLY):
        message.ClearField(name)


def adapter_for(server: Offerings, agent_id: str) -> Adapter:
    if not agent_id:
        raise InvalidArgument("UNKNOWN_AGENT", f"agent is required. {suggest('', server.catalog.ids())}")
    return server.catalog.get(agent_id)


async def check_session(
    server: Offerings, session: pb.Session, secrets: Mapping[str, str], *, need_keys: bool = True
) -> None:
    """For a caller's settings: `validate_session` off the event loop, and then the tools' schemas."""
    await anyio.to_thread.run_sync(partial(validate_session, server, session, secrets, need_keys=need_keys))
    await structured_output.check_schemas(schemas_of(session))


def validate_session(
    server: Offerings, session: pb.Session, secrets: Mapping[str, str], *, need_keys: bool = True
) -> None:
    """Checks the settings, and fills in the defaults so that replies show what is in effect."""
    adapter = adapter_for(server, session.agent)
    if session.ByteSize() > MAX_SESSION_BYTES:
        raise InvalidArgument(
            "SESSION_TOO_LARGE", "A session's settings may take 512 KiB. Shorten the longest."
        )
    if sum(len(f"{name}{value}".encode()) for name, value in secrets.items()) > MAX_SECRETS_BYTES:
        raise InvalidArgument("SESSION_TOO_LARGE", "A session's secrets may take 256 KiB in all. Give fewer.")
    for name, most in _MAX_ENTRIES.items():
        if len(getattr(session, name)) > most:
            raise InvalidArgument("BAD_SETTING", f"A session may have {most} {name}. Remove some.")
    if session.mode not in pb.Session.Mode.values():
        raise InvalidArgument("BAD_SETTING", f"mode {session.mode} is unknown. Use DEFAULT or PLAN.")
    session.mode = session.mode or pb.Session.DEFAULT
    session.permission_policy.default_action = (
        session.permission_policy.default_action or pb.PermissionPolicy.ASK
    )
    check_variables(env=session.env, secrets=secrets)
    if any(not key or "=" in key for key in session.labels):
        raise InvalidArgument("BAD_SETTING", "A label's key must not be empty or hold '='.")
    _check_features(adapter, session)
    _check_mcp_servers(adapter, session)
    if need_keys:
        with_secrets(session, secrets)
    validate_tools(adapter, session)
    check_reach(session)
    _check_skills(session)
    check_budget(adapter, session.budget)
    with suppress(*() if need_keys else (FailedPrecondition,)):
        _resolve_endpoint(server, adapter, session, secrets)
    apply_project(server, session)
    if session.HasField("check"):
        validate_check(session.check)
    if session.HasField("retry_policy"):
        _validate_retries(server, session, secrets, need_keys)
    if session.HasField(
        "own_choice"
    ):  # the next turn goes back to it, perhaps with a key that has come by then
        validate_session(server, choices.own(session), secrets, need_keys=False)
    if session.HasField("delegation"):
        _validate_delegation(server, session, secrets, need_keys)
    check_no_secret(session, [*server.known_secrets, *secrets.values()], "a secret")


def apply_project(server: Offerings, session: pb.Session) -> None:
    """Gives it its project's present policy, and holds it against that project's present limits."""
    adapter = adapter_for(server, session.agent)
    if owner := session.id or session.parent_session_id:  # a profile by itself is in none
        project = server.directory.of(owner)
        session.ClearField("project_policy")
        if project.HasField("permission_policy"):
            session.project_policy.CopyFrom(project.permission_policy)
        limits.check_profile(project, session.profile)
        has_login = server.catalog.config(adapter.id).use_login or adapter.key_variable in server.environ
        if session.endpoint or has_login:
            limits.check_endpoint(project, session.endpoint)
        check_budget(adapter, project.monthly_budget, "the project's monthly_budget")
    for name, policy in policies_of(session).items():
        try:
            validate_policy(policy, adapter)
        except SandlotError as error:
            whose = "The project's " if name == "project_policy." else ""
            raise type(error)(error.reason, whose + error.message) from None


def check_no_secret(settings: Message, values: Iterable[str], what: str) -> None:
    masker = Masker(values)
    for text in texts(settings):
        map_keys = " ".join(re.findall(r"\[(.*?)\](?=\.|$)", text.path))
        if masker.found_in(f"{map_keys} {text.value}".encode()) and "secret_names" not in text.path:
            raise InvalidArgument(
                "SECRET_IN_SETTINGS",
                f"{masker.text(text.path)} holds {what}, and is stored in the clear. Use only `secrets`.",
            )


def validate_turn(adapter: Adapter, turn: pb.Turn) -> None:
    check_budget(adapter, turn.budget)
    if turn.compact and (
        turn.attachments or turn.variables or turn.output_schema_json or turn.HasField("check")
    ):
        raise InvalidArgument(
            "BAD_SETTING", "With `compact`, leave out attachments, variables, output_schema_json and check."
        )
    if turn.HasField("check"):
        validate_check(turn.check)
    if turn.output_format == pb.Turn.YAML and not turn.output_schema_json:
        raise InvalidArgument("BAD_SETTING", "output_format needs output_schema_json. `{}` takes any value.")
    if turn.examples.ByteSize() > _MAX_EXAMPLES_BYTES:
        raise InvalidArgument("BAD_SETTING", "examples may have 256 KiB. Give fewer, or shorter ones.")
    if turn.output_schema_json:
        structured_output.check_size(turn.output_schema_json, "output_schema_json")
        if not turn.HasField("max_output_retries"):
            turn.max_output_retries = structured_output.DEFAULT_RETRIES
    if not 0 <= turn.max_output_retries <= structured_output.MAX_RETRIES:
        raise InvalidArgument(
            "BAD_SETTING", f"max_output_retries must be from 0 to {structured_output.MAX_RETRIES}."
        )


def check_prompt(prompt: str) -> None:
    if len(prompt) > MAX_PROMPT_BYTES or len(prompt.encode()) > MAX_PROMPT_BYTES:
        raise InvalidArgument(
            "PROMPT_TOO_LARGE",
            "A prompt may take 4 MiB. Attach the rest as a file, which the agent can search.",
        )
    if not prompt.strip():
        raise InvalidArgument(
            "EMPTY_PROMPT", "The prompt is empty. Say in `prompt` what the agent should do."
        )


def is_inside(path: str) -> bool:
    """Whether a relative path stays in its folder."""
    parts = PurePosixPath(path).parts
    return bool(parts) and parts[0][0] != "/" and ".." not in parts and "\0" not in path


def _validate_retries(
    server: Offerings, session: pb.Session, secrets: Mapping[str, str], need_keys: bool
) -> None:
    validate_retry_policy(session.retry_policy)
    for at, fallback in enumerate(session.retry_policy.fallbacks):
        candidate = choices.applied(session, fallback)
        candidate.ClearField("retry_policy")
        try:
            validate_session(server, candidate, secrets, need_keys=need_keys)
        except SandlotError as error:
            raise type(error)(error.reason, f"retry_policy.fallbacks[{at}]: {error.message}") from None


def _resolve_endpoint(
    server: Offerings, adapter: Adapter, session: pb.Session, secrets: Mapping[str, str]
) -> None:
    use_login = server.catalog.config(adapter.id).use_login
    if session.endpoint and not adapter.apis:
        raise InvalidArgument(
            "INCOMPATIBLE_ENDPOINT",
            f"The agent {adapter.id!r} finds its model by itself. Leave `endpoint` out.",
        )
    session.endpoint = session.endpoint or ("" if use_login else adapter.default_endpoint)
    if session.endpoint:
        api = server.endpoints.check(session.endpoint, adapter.apis, secrets)
        session.model = session.model or server.endpoints.default_model(session.endpoint)
        effort_for(api, session.model or DEFAULT_MODELS[api], session.effort)  # raises if tools cannot work
        check_against_api(session, api)
    elif (variable := adapter.key_variable) and not use_login:
        sources = (secrets, session.env, server.environ, server.catalog.config(adapter.id).env)
        if not any(source.get(variable) for source in sources):
            raise FailedPrecondition(
                "MISSING_API_KEY",
                f"The agent {adapter.id!r} needs an account. "
                f"Set {variable} for the server, or give it in `secrets`.",
            )


def _validate_delegation(
    server: Offerings, session: pb.Session, secrets: Mapping[str, str], need_keys: bool
) -> None:
    delegation.validate_delegation(session.delegation)
    for number, name in enumerate(session.delegation.profiles):
        try:
            child = delegation.child_of(session, name, server.profiles)
            child.ClearField("delegation")  # the next generation is checked when this one is made
            validate_session(server, child, secrets, need_keys=need_keys)
        except SandlotError as error:
            raise type(error)(error.reason, f"delegation.profiles[{number}]: {error.message}") from None


def check_variables(**by_field: Mapping[str, str]) -> None:
    for field, variables in by_field.items():
        for name, value in variables.items():
            if not _VARIABLE.fullmatch(name):
                mistake = "is not a variable's name. Use letters, digits and '_'."
            elif name == "HOME":
                mistake = "cannot be set: each session has a private HOME."
            elif "\0" in value or len(value.encode()) > _MAX_VARIABLE_BYTES:
                mistake = f"must have no NUL character, and at most {_MAX_VARIABLE_BYTES} bytes."
            elif field != "env" and len(value.strip()) < MIN_SECRET_LENGTH:
                mistake = f"is under {MIN_SECRET_LENGTH} characters, too short to be masked. Put it in `env`."
            else:
                continue
            raise InvalidArgument("BAD_SETTING", f"{field}[{name[:100]!r}] {mistake}")


def _check_features(adapter: Adapter, session: pb.Session) -> None:
    for name, is_set, feature in (
        ("model", session.model, Feature.MODEL),
        ("effort", session.effort, Feature.EFFORT),
        ("system_prompt", session.system_prompt, Feature.SYSTEM_PROMPT),
        ("skills", session.skills, Feature.SKILLS),
        ("mode PLAN", session.mode == pb.Session.PLAN, Feature.PLAN_MODE),
    ):
        if is_set:
            require(adapter, feature, name)
    if not session.model.isprintable() or session.model.startswith("-") or len(session.model) > 256:
        raise InvalidArgument("BAD_SETTING", "model is not a model's name. Check the agent's list of models.")
    if session.effort and adapter.efforts:
        session.effort = session.effort.lower()
        if session.effort not in adapter.efforts:
            remedy = suggest(session.effort, adapter.efforts)
            raise InvalidArgument(
                "BAD_SETTING", f"{adapter.id} has no effort {session.effort[:40]!r}. {remedy}"
            )


def _check_mcp_servers(adapter: Adapter, session: pb.Session) -> None:
    names = [server.name for server in session.mcp_servers]
    for number, server in enumerate(session.mcp_servers):
        if not _MCP_NAME.fullmatch(server.name) or len(server.name) > 40 or names.count(server.name) > 1:
            mistake = "needs a name of its own: up to 40 letters, digits, '-' and single '_'."
        elif bool(server.command) == bool(server.url):
            mistake = "needs either `command` or `url`."
        elif server.url and not server.url.startswith(("http://", "https://")):
            mistake = "has a url that does not start with http:// or https://."
        elif server.env if server.url else server.headers:
            mistake = "mixes its settings: `env` goes with `command`, and `headers` with `url`."
        else:
            require(adapter, Feature.MCP_HTTP if server.url else Feature.MCP_STDIO, f"mcp_servers[{number}]")
            continue
        raise InvalidArgument("BAD_SETTING", f"mcp_servers[{number}] {mistake}")


def check_reach(session: pb.Session) -> None:
    """To be called again once a new session has its sandbox, which is when its network is known."""
    if session.sandbox.network != pb.Sandbox.MODEL_ONLY:
        return
    for number, server in enumerate(session.mcp_servers):
        # Only a sandbox that stands by itself can have a server running inside it before its agent starts.
        is_inside_it = (
            session.sandbox_id and not session.sandbox.owner_session_id and _LOOPBACK.match(server.url)
        )
        if server.url and not is_inside_it:
            raise InvalidArgument(
                "BAD_SETTING",
                f"mcp_servers[{number}] has a url, which the sandbox's network, MODEL_ONLY, cannot reach. "
                "Use ALLOW_LIST with its host, or give it a `command`.",
            )


def _check_skills(session: pb.Session) -> None:
    names = [skill.name for skill in session.skills]
    for number, skill in enumerate(session.skills):
        if not _SKILL_NAME.fullmatch(skill.name) or len(skill.name) > 64 or names.count(skill.name) > 1:
            mistake = "needs a name of its own: up to 64 lower-case letters, digits and '-'."
        elif not skill.description.strip() or not skill.instructions.strip():
            mistake = "needs a description and instructions."
        elif bad := [path for path in skill.files if not is_inside(path) or path == "SKILL.md"]:
            mistake = (
                f"has the file {bad[0][:200]!r}. Use a relative path inside its folder, other than SKILL.md."
            )
        else:
            continue
        raise InvalidArgument("BAD_SETTING", f"skills[{number}] {mistake}")


def check_budget(adapter: Adapter | None, budget: pb.Budget, name: str = "budget") -> None:
    for field, value in budget.ListFields():
        number = value.ToNanoseconds() if field.name == "max_working_time" else value
        if not 0 <= number < math.inf:
            raise InvalidArgument(
                "BAD_SETTING", f"{name}.{field.name} must be zero or more. Unset, it is no bound."
            )
        if adapter and (
            feature := {"max_cost_usd": Feature.COST, "max_tokens": Feature.USAGE}.get(field.name)
        ):
            require(adapter, feature, f"{name}.{field.name}")
