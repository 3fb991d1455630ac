"""Links that sign in to the Inspector. The token is in the fragment, which a browser sends to no server."""

import sys
from collections.abc import Awaitable, Callable
from urllib.parse import urlencode

from sandlot import v1 as pb

TOKEN_NAME = "inspector"
DEFAULT_HOURS = 12


def link(http_url: str, token: pb.Token | None) -> str:
    url = http_url.rstrip("/").removesuffix("/ui")
    url = url.replace("//0.0.0.0:", "//localhost:").replace("//[::]:", "//localhost:")
    if token is None:
        return f"{url}/ui/"
    session = {"session": token.session_id} if token.session_id else {}
    return f"{url}/ui/#{urlencode({'token': token.secret, **session})}"


async def greet(http_url: str | None, issue: Callable[[pb.Token], Awaitable[pb.Token]] | None) -> None:
    """Only a terminal is shown a link: any other output is somebody's log."""
    if not (http_url and http_url.startswith("http") and sys.stdout and sys.stdout.isatty()):
        return
    asked = pb.Token(name=TOKEN_NAME)
    asked.ttl.FromSeconds(DEFAULT_HOURS * 3600)
    token = await issue(asked) if issue else None
    lasting = f" (for {DEFAULT_HOURS} hours; `sandlot ui` prints a new link)" if token else ""
    print(f"\nThe Inspector{lasting}:\n{link(http_url, token)}\n", flush=True)
