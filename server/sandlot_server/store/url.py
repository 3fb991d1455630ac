"""A database's URL, whose password must appear in no message."""

from urllib.parse import parse_qsl, unquote, urlsplit

from sandlot_server.errors import InvalidArgument


def check_url(url: str) -> str:
    """Returns the part that may be shown."""
    try:
        parts = urlsplit(url)
        # With one of these in the password, the rest of it would be taken for the host or the database.
        cut_short = "@" in parts.path + parts.fragment or parts.netloc.count("@") > 1
        cut_short |= "@" in parts.query and not parts.path
        hosts = parts.netloc.rpartition("@")[2]
        for host in hosts.split(","):
            _ = urlsplit(f"//{host}").port
        parse_qsl(parts.query, strict_parsing=True)
        if not cut_short:
            return hosts + parts.path
    except ValueError:
        pass
    raise InvalidArgument(
        "BAD_FLAG",
        "--store is not a valid URL. Write KIND://USER:PASSWORD@HOST:PORT/DATABASE, with any of "
        "@ / ? # [ ] in the password percent-encoded.",
    )


def passwords(url: str) -> list[str]:
    """In each form in which a message might quote them."""
    check_url(url)
    parts = urlsplit(url)
    given = [parts.password or "", *(value for name, value in parse_qsl(parts.query) if "password" in name)]
    return [form for password in given for form in (password, unquote(password)) if form]
