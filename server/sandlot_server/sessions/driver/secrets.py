"""Which values are masked for a session."""

from contextlib import suppress

import msgspec

from sandlot import v1 as pb
from sandlot_server.errors import FailedPrecondition, InvalidArgument
from sandlot_server.masking.masker import Masker
from sandlot_server.sessions.driver.services import Services
from sandlot_server.sessions.machine import inputs, notes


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


def changed(
    services: Services, note: notes.SessionNote, to_mask: set[str], new_secrets: dict[str, str] | None
) -> inputs.SetSecrets | None:
    """What another secrets key sealed cannot be masked, so the agent goes back to its masked snapshot."""
    vault, kept = services.vault, kept_masked(services, note)
    change = inputs.SetSecrets(note.sealed_secrets, b"", stale_home=bool(note.sealed_masked and not kept))
    if new_secrets is not None:
        change.sealed_secrets = vault.seal_secrets(new_secrets)
        try:
            to_mask |= set(vault.unseal_secrets(note.sealed_secrets).values()) - set(new_secrets.values())
        except FailedPrecondition:
            change.stale_home = True
    elif to_mask <= kept and not change.stale_home:
        return None
    change.sealed_masked = vault.seal(msgspec.json.encode(kept | to_mask)) if kept or to_mask else b""
    return change
