"""Which values are masked for a session."""

from contextlib import suppress

import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument
from sandlot_server.masking.masker import Masker
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import notes


def masker_for(services: Services, session: pb.Session, note: notes.SessionNote) -> Masker:
    values = [*servers_secrets(services, session), *kept_masked(services, note)]
    with suppress(FailedPrecondition):  # the secrets key was changed
        values += services.vault.unseal_secrets(note.sealed_secrets).values()
    return Masker(values)


def servers_secrets(services: Services, session: pb.Session) -> list[str]:
    values = list(services.known_secrets)
    with suppress(InvalidArgument):  # its agent may have left the config
        values.append(services.environ.get(services.catalog.get(session.agent).key_variable, ""))
    return values


def kept_masked(services: Services, note: notes.SessionNote) -> set[str]:
    """Former secrets, and whatever else its agent has seen and may still have in its memory or its files."""
    with suppress(FailedPrecondition):
        if note.sealed_masked:
            return msgspec.json.decode(services.vault.unseal(note.sealed_masked), type=set[str])
    return set()


def keep_masked(services: Services, note: notes.SessionNote, values: set[str]) -> bool:
    """Returns whether any of them is new."""
    if is_new := not values <= (kept := kept_masked(services, note)):
        forget_if_unreadable(services, note)
        note.sealed_masked = services.vault.seal(msgspec.json.encode(kept | values))
    return is_new


def forget_if_unreadable(services: Services, note: notes.SessionNote) -> None:
    """Under another secrets key they cannot be masked, so the agent goes back to its masked snapshot."""
    if note.sealed_masked and not kept_masked(services, note):
        note.sealed_masked, note.stale_home = b"", True
