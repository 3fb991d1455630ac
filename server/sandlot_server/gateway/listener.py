"""Decides where Envoy will listen before it starts, so that a mistake gets a clear error."""

import errno
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sandlot_server.config.address import Address
from sandlot_server.errors import FailedPrecondition


@contextmanager
def reserve(listen: Address) -> Iterator[Address]:
    """Gives the IP address and the port, or the socket, that every start of Envoy is to use."""
    with ExitStack() as held:
        try:
            if listen.path:
                _check_socket(listen.path)
                held.callback(listen.path.unlink, missing_ok=True)
                reserved = listen
            else:
                reserved = _bind(listen, held)
        except OSError as error:
            reason = "ADDRESS_IN_USE" if error.errno == errno.EADDRINUSE else "BAD_ADDRESS"
            remedy = "Choose another address with --http, or pass --http off."
            message = f"Cannot serve HTTP on {listen}: {error.strerror}. {remedy}"
            raise FailedPrecondition(reason, message) from None
        yield reserved


def _bind(listen: Address, held: ExitStack) -> Address:
    choices = socket.getaddrinfo(listen.host, listen.port, type=socket.SOCK_STREAM)
    family, *_, address = min(choices, key=lambda choice: choice[0] != socket.AF_INET)
    placeholder = held.enter_context(socket.socket(family))
    placeholder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    placeholder.bind(address)
    host, port, *_ = placeholder.getsockname()
    # Linux lets Envoy bind beside a socket that does not listen, and meanwhile hands the port to nobody
    # who asks for a free one.
    if sys.platform != "linux":
        placeholder.close()
    return Address(host, port)


def _check_socket(path: Path) -> None:
    """Envoy would replace whatever is there: a file, or the socket of a live server."""
    with socket.socket(socket.AF_UNIX) as probe:
        if path.is_socket():
            probe.setblocking(False)
            if probe.connect_ex(str(path)) != errno.ECONNREFUSED:
                raise OSError(errno.EADDRINUSE, "Address already in use")
            path.unlink()
    with socket.socket(socket.AF_UNIX) as probe:
        probe.bind(str(path))
