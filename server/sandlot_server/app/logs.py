"""The server's log: on stderr, as JSON lines unless that is a terminal, with known secrets masked."""

import contextlib
import sys
from collections.abc import Callable

import structlog


def configure_logging(level: str, mask: Callable[[str], str]) -> None:
    renderer: structlog.typing.Processor = structlog.processors.JSONRenderer()
    if sys.stderr.isatty():
        renderer = structlog.dev.ConsoleRenderer(
            sort_keys=False, exception_formatter=structlog.dev.plain_traceback
        )
    structlog.configure(
        processors=[
            structlog.processors.add_log_level,
            structlog.processors.TimeStamper(fmt="iso", key="time"),
            structlog.processors.format_exc_info,
            lambda logger, name, event: mask(str(renderer(logger, name, event))),
        ],
        wrapper_class=structlog.make_filtering_bound_logger(level),
        logger_factory=_Stderr,
    )


class _Stderr:
    def _write(self, line: str) -> None:
        with contextlib.suppress(OSError):  # a full disk or a closed pipe must not fail the work being logged
            print(line, file=sys.stderr, flush=True)

    debug = info = warning = error = exception = critical = _write
