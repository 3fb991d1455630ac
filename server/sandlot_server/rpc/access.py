"""Who may call what. An RPC with no row here is refused."""

import math
from enum import Enum, auto
from typing import NamedTuple

import msgspec
from google.protobuf.message import Message

from sandlot import v1 as pb
from sandlot_server.errors import PermissionDenied
from sandlot_server.scoping import DEFAULT, bare

VIEWER, APPROVER, DEVELOPER, ADMIN = pb.Key.VIEWER, pb.Key.APPROVER, pb.Key.DEVELOPER, pb.Key.ADMIN
OPERATOR = ADMIN + 1  # the main token


class Reach(Enum):
    """What a token for one session may do with an RPC."""

    ANY = auto()
    OWN_SESSION = auto()
    OWN_SANDBOX = auto()  # the servicer looks it up, and calls `authorize_sandbox`
    NONE = auto()  # it would go past the session, or past its policy


class Rule(NamedTuple):
    role: int
    reach: Reach


_TABLE = {
    Rule(VIEWER, Reach.ANY): "ListAgents GetAgent ListProviders GetCaller",
    Rule(VIEWER, Reach.OWN_SESSION): """
        GetSession GetDiff GetPatch PreviewRewind ExportSession ListTurns GetTurn WatchEvents ListEvents
        ListItems GetContent ListPermissionRequests ListQuestions ListToolRequests""",
    Rule(VIEWER, Reach.OWN_SANDBOX): """
        GetSandbox ListProcesses GetProcess WatchProcessOutput ReadProcessOutput StatFile ListFiles ReadFile
        DownloadArchive""",
    Rule(VIEWER, Reach.NONE): """
        ListProfiles GetProfile ListExamples ListSessions ListSandboxes ListEnvironments GetEnvironment
        ListProjects GetProject GetUsage ListInbox WatchFeed""",
    Rule(APPROVER, Reach.OWN_SESSION): "ResolvePermissionRequest AnswerQuestion AnswerToolRequest",
    Rule(DEVELOPER, Reach.OWN_SESSION): """
        CreateTurn RunTurn SteerTurn CancelTurn CompactSession SuspendSession DeleteSession""",
    Rule(DEVELOPER, Reach.NONE): """
        InstallAgent ListModels MarkTurn CreateSession UpdateSession ForkSession RewindSession ImportSession
        PushSession CreateToken CreateSandbox SuspendSandbox DeleteSandbox Exec StartProcess DeleteProcess
        WriteProcessInput SignalProcess ResizeProcess WriteFile MakeDirectory MoveFile DeleteFile
        UploadArchive""",
    Rule(ADMIN, Reach.NONE): """
        CreateEnvironment UpdateEnvironment DeleteEnvironment BuildEnvironment CancelBuild
        CreateKey ListKeys DeleteKey ListAuditEntries""",
    Rule(OPERATOR, Reach.NONE): "CreateProject UpdateProject DeleteProject",
}
RULES = {name: rule for rule, names in _TABLE.items() for name in names.split()}


class Caller(msgspec.Struct, frozen=True, omit_defaults=True):
    """Also the claims of a scoped token, so only add fields."""

    name: str  # for its decisions
    read_only: bool = False
    session_id: str = ""
    expires: float = math.inf
    session_created_ns: int = 0  # tells that session from a later one of the same id
    project: str = DEFAULT
    role: int = DEVELOPER
    actor: str = "main"  # for its spend, and for the audit log
    key: str = ""  # the digest of the key that it is, or was made from
    is_scoped: bool = True

    @property
    def rights(self) -> int:
        return VIEWER if self.read_only else self.role

    def authorize(self, name: str, request: Message | None) -> None:
        if (rule := RULES.get(name)) is None:
            raise PermissionDenied("TOKEN_SCOPE", f"{name} is open to nobody.")
        if self.is_scoped and name == "CreateToken":
            raise PermissionDenied("TOKEN_SCOPE", "Making a token needs the server's main token, or a key.")
        if self.rights < rule.role:
            if self.read_only:
                raise PermissionDenied(
                    "TOKEN_SCOPE", "The token is read-only. This needs one with more rights."
                )
            needed = "the main token" if rule.role == OPERATOR else f"the role {pb.Key.Role.Name(rule.role)}"  # type: ignore[arg-type]
            raise PermissionDenied("TOKEN_SCOPE", f"This needs {needed}. Use a key with more rights.")
        if not self.session_id or rule.reach in (Reach.ANY, Reach.OWN_SANDBOX):
            return
        if rule.reach is Reach.NONE or getattr(request, "session_id", None) != self.session_id:
            raise PermissionDenied(
                "TOKEN_SCOPE",
                f"The token is only for working in the session {bare(self.session_id)!r}, and only reads its "
                "sandbox. Use another.",
            )
        if getattr(request, "turn", pb.Turn()).HasField("check"):  # it would run past the policy
            raise PermissionDenied("TOKEN_SCOPE", "A token for one session cannot set `check`. Leave it out.")

    def authorize_sandbox(self, sandbox: pb.Sandbox) -> None:
        """A shared sandbox holds other sessions' work too."""
        if self.session_id not in ("", sandbox.owner_session_id):
            raise PermissionDenied(
                "TOKEN_SCOPE",
                f"The token reaches only the sandbox that the session {self.session_id!r} owns. Use another.",
            )


MAIN = Caller("main", role=OPERATOR, is_scoped=False)
