import secrets

from sandlot_server.errors import InvalidArgument
from sandlot_server.scoping import ID, bare, scoped


def new_id(prefix: str) -> str:
    return f"{prefix}_{secrets.token_hex(8)}"


def chosen_id(given: str, prefix: str) -> str:
    """The caller's id if it gave one, else a new one."""
    if given and not ID.fullmatch(given):
        raise InvalidArgument(
            "BAD_ID", f"{given[:140]!r} is not a valid id. Use up to 128 letters, digits, '-' and '_'."
        )
    return given or new_id(prefix)


def chosen_scoped_id(project: str, given: str, prefix: str) -> str:
    return scoped(project, chosen_id(bare(given), prefix))
