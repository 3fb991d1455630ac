"""A project and an id as one scoped id, which is all that tables, locks, leases and folders ever see.

Callers, events and archives have bare ids. In the project `default` the two are the same. No caller's id can
hold the separator, so none reaches into another project.
"""

import re

from sandlot import v1 as pb

DEFAULT = "default"
ID = re.compile(r"[A-Za-z0-9_-]{1,128}")
SCOPED_ID = re.compile(rf"([A-Za-z0-9_-]{{1,64}}~)?{ID.pattern}")


def scoped(project: str, bare_id: str) -> str:
    """Repeatable. An empty id stays empty."""
    return bare_id if project == DEFAULT or not bare_id or "~" in bare_id else f"{project}~{bare_id}"


def project_of(scoped_id: str) -> str:
    """A draft's id has one more separator, in front."""
    return scoped_id.lstrip("~").rpartition("~")[0] or DEFAULT


def bare(scoped_id: str) -> str:
    return scoped_id if scoped_id.startswith("~") else scoped_id.rpartition("~")[2]


def scope_session(session: pb.Session, project: str) -> pb.Session:
    for message, name in _ids_in(session):
        setattr(message, name, scoped(project, getattr(message, name)))
    return session


def bare_session(session: pb.Session) -> pb.Session:
    for message, name in _ids_in(session):
        setattr(message, name, bare(getattr(message, name)))
    return session


def _ids_in(session: pb.Session) -> list[tuple[object, str]]:
    own = [(session, name) for name in ("id", "sandbox_id", "parent_session_id", "environment")]
    sandboxes = [(session.sandbox, name) for name in ("id", "owner_session_id")]
    return [(message, name) for message, name in (*own, *sandboxes) if getattr(message, name)]


def folder_name(session: pb.Session) -> str:
    """Of its HOME and its checkpoints. A warm agent has those before its session has an id."""
    return "+warm" if session.started_warm else session.id
