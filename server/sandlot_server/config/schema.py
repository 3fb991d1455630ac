"""Every key of the config file. A `Path` is relative to the file, and may start with `~`."""

from pathlib import Path
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from sandlot_server.config.durations import Positive
from sandlot_server.config.observability import TelemetryConfig, Url, WebhookConfig

MIB = 1 << 20

Api = Literal["anthropic-messages", "openai-responses", "openai-chat", "gemini"]
Count = Annotated[int, Meta(gt=0)]
Size = Annotated[int, Meta(gt=0, le=900 * MIB)]  # a store takes no larger value
Dollars = Annotated[float, Meta(ge=0, le=1e9)]


class Section(Struct, frozen=True, forbid_unknown_fields=True):
    pass


class LoopConfig(Section, frozen=True):
    """How the builtin agent works."""

    max_steps: Count = 100  # model calls in one turn
    max_parallel_tools: Count = 8
    model_attempts: Count = 3
    context_tokens: Count = 100_000
    compaction: Literal["summary", "window"] = "summary"
    plugins: tuple[str, ...] = ()  # each as module:function


class AgentConfig(Section, frozen=True):
    protocol: str = ""  # for an agent that is not built in: "acp", or the id of an agent that it is like
    command: tuple[str, ...] = ()  # used instead of installing one
    version: str = ""  # installed instead of the pinned one
    env: dict[str, str] = field(default_factory=dict)
    use_login: bool = False  # sessions with no endpoint use the login of the server's user
    state_paths: tuple[str, ...] = ()  # under HOME: where it keeps conversations, so that they can be forked
    mounts: tuple[Path, ...] | None = None  # what it must be able to read; found from `command` if unset
    mode: str = ""  # the ACP mode to select; if unset, one in which it asks
    api: Api | None = None  # lets a session name an endpoint, which reaches an ACP agent through `env`
    # How long an ACP agent must have been quiet before it gets another prompt.
    late_output_seconds: Annotated[float, Meta(ge=0, le=10)] = 0.1
    loop: LoopConfig | None = None


class EndpointConfig(Section, frozen=True):
    api: Api | None = None
    base_url: str = ""
    api_key_env: str = ""
    api_key_command: tuple[str, ...] = ()  # prints the key
    auth: str = ""  # "bearer", or the header that carries the key; the API's own way if unset
    headers: dict[str, str] = field(default_factory=dict)  # ${NAME} is a variable of the server
    query: dict[str, str] = field(default_factory=dict)
    model: str = ""
    script: Path | None = None  # makes it a scripted model that follows this file


class Price(Section, frozen=True):
    """US dollars for a million tokens."""

    input: Dollars
    output: Dollars
    cached_input: Dollars | None = None
    cache_write: Dollars | None = None


class Limits(Section, frozen=True):
    max_request_bytes: Size = 32 * MIB
    max_live_agents: Count = 64
    max_queued_turns: Count = 100
    max_watchers: Count = 4096
    max_line_bytes: Size = 64 * MIB
    max_archive_bytes: Count = 4096 * MIB
    idle_seconds: Positive = 600
    park_seconds: Positive = 300
    resume_within_seconds: Positive = 3600
    start_seconds: Positive = 120
    mcp_start_seconds: Positive = 30
    stall_seconds: Positive = 900
    model_retry_seconds: Annotated[float, Meta(ge=0, le=3600)] = 120
    cancel_seconds: Positive = 5
    heartbeat_seconds: Positive = 15


class Retention(Section, frozen=True):
    max_age_days: Positive | None = None
    max_bytes: Count | None = None
    check_seconds: Positive = 60


class StoreConfig(Section, frozen=True):
    survive_power_loss: bool = False


class ReplicasConfig(Section, frozen=True):
    lease_seconds: Annotated[float, Meta(ge=1, le=3600)] = 6
    drain_seconds: Annotated[float, Meta(ge=0)] = 300
    ca_file: Path | None = None  # that signed the other replicas' certificates; the system's if unset


class NetworkConfig(Section, frozen=True):
    ca_file: Path | None = None  # trusted beside the system's; SSL_CERT_FILE if unset


class HttpConfig(Section, frozen=True):
    allowed_origins: tuple[str, ...] = ()
    allowed_hosts: tuple[str, ...] = ()


class TlsConfig(Section, frozen=True):
    cert_file: Path
    key_file: Path
    client_ca_file: Path | None = None


class CheckpointsConfig(Section, frozen=True):
    enabled: bool = True
    max_files: Count = 50_000
    max_bytes: Count = 512 * MIB
    max_seconds: Annotated[float, Meta(gt=0, le=86_400)] = 60  # poll() takes no wait of over 24 days


class KubernetesConfig(Section, frozen=True):
    kubeconfig: Path | None = None  # unset: the service account of the server's pod
    namespace: str = "sandlot-sandboxes"
    runtime_class: str = ""
    storage_class: str = ""
    image_pull_secrets: tuple[str, ...] = ()  # in that namespace
    volume_bytes: Count = 10240 * MIB


class SandboxesConfig(Section, frozen=True):
    default: str = ""  # unset: landlock, or else bubblewrap
    allowed: tuple[str, ...] | None = None
    workspace_roots: tuple[Path, ...] | None = None
    readable: tuple[Path, ...] = ()  # more for a local sandbox to see
    writable: tuple[Path, ...] = ()
    images: dict[str, str] = field(default_factory=dict)  # by provider, for sandboxes that name none
    memory_bytes: Annotated[int, Meta(ge=16 * MIB)] | None = None  # for sandboxes that set none
    max_processes: Annotated[int, Meta(ge=8, le=1 << 22)] = 4096
    remote_folder: Annotated[str, Meta(pattern=r"^(/[\w@+-][\w.@+-]*)+$")] = "/var/tmp/sandlot"  # inside them
    lifetime_seconds: Count = 300  # how long a remote sandbox runs on after the server has died
    kubernetes: KubernetesConfig = KubernetesConfig()


class GitConfig(Section, frozen=True):
    url_prefix: str
    token_env: str = ""
    username: str = "x-access-token"  # goes with the token; few hosts care
    ssh_key_file: Path | None = None
    known_hosts_file: Path | None = None  # unset: that of the server's user, and the system's
    push_branches: tuple[str, ...] = ("sandlot/*",)


class JwtGrant(Section, frozen=True):
    claim: str
    value: str  # that the claim is, or has
    project: str
    role: Literal["viewer", "approver", "developer", "admin"]


class JwtConfig(Section, frozen=True):
    issuer: str
    audience: str
    jwks_url: Url | None = None
    public_key_file: Path | None = None  # instead: a PEM file
    project_claim: str = ""  # with role_claim, for an issuer that names both
    role_claim: str = ""
    grants: tuple[JwtGrant, ...] = ()


class Config(Section, frozen=True):
    agents: dict[str, AgentConfig] = field(default_factory=dict)
    endpoints: dict[str, EndpointConfig] = field(default_factory=dict)
    prices: dict[str, Price] = field(default_factory=dict)
    profiles: dict[str, Any] = field(default_factory=dict)  # read into the API's messages, by config.messages
    environments: dict[str, Any] = field(default_factory=dict)  # likewise
    projects: dict[str, Any] = field(default_factory=dict)  # likewise
    jwt: dict[str, JwtConfig] = field(default_factory=dict)
    git: dict[str, GitConfig] = field(default_factory=dict)
    telemetry: TelemetryConfig | None = None
    webhooks: dict[str, WebhookConfig] = field(default_factory=dict)
    limits: Limits = Limits()
    retention: Retention = Retention()
    store: StoreConfig = StoreConfig()
    replicas: ReplicasConfig = ReplicasConfig()
    network: NetworkConfig = NetworkConfig()
    http: HttpConfig = HttpConfig()
    tls: TlsConfig | None = None
    sandboxes: SandboxesConfig = SandboxesConfig()
    checkpoints: CheckpointsConfig = CheckpointsConfig()
