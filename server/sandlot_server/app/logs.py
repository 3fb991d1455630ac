"""The server's log: on stderr, as JSON lines unless that is a terminal, with known secrets masked."""

import json
import logging
import sys
from collections.abc import Callable
from datetime import UTC, datetime

_NOT_EXTRA = {*vars(logging.makeLogRecord({})), "message"}


def configure_logging(level: str, mask: Callable[[str], str]) -> None:
    logging.raiseExceptions = False  # a full disk or a closed pipe must not fail the work being logged
    handler, logger = logging.StreamHandler(), logging.getLogger("sandlot_server")
    handler.setFormatter(_Formatter(mask))
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(level.upper())


class _Formatter(logging.Formatter):
    def __init__(self, mask: Callable[[str], str]) -> None:
        super().__init__()
        self._mask = mask

    def format(self, record: logging.LogRecord) -> str:
        fields = {name: value for name, value in vars(record).items() if name not in _NOT_EXTRA}
        fields |= {"exception": self.formatException(record.exc_info)} if record.exc_info else {}
        event, level = record.getMessage(), record.levelname.lower()
        time = f"{datetime.fromtimestamp(record.created, UTC):%Y-%m-%dT%H:%M:%S.%fZ}"
        if sys.stderr.isatty():
            return self._mask(" ".join([time, f"[{level}]", event, *(f"{k}={v}" for k, v in fields.items())]))
        return self._mask(json.dumps({**fields, "event": event, "level": level, "time": time}, default=repr))
