"""Log lines, as text or JSON, that say each thing once."""

import json
import logging
import time
from collections import deque

__all__ = ["FaultLog", "configure"]

REMEMBERED = 16  # One outage can alternate between several errors.


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.formatTime(record, self.datefmt),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(style: str = "text", level: str = "info") -> None:
    kind = _Json if style == "json" else logging.Formatter
    formatter = kind("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    # Libraries stay at warnings: their debug lines hold request headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("vk", "tunnel"):
        logging.getLogger(package).setLevel(level.upper())
    logging.getLogger("asyncio").addFilter(_is_news)


def _is_news(record: logging.LogRecord) -> bool:
    """uvloop calls it fatal when TLS has bytes left for a connection that was just given up."""
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    late = isinstance(error, RuntimeError) and "the handler is closed" in str(error)
    return not (late and record.getMessage().startswith("Fatal error on SSL protocol"))


class FaultLog:
    """A fault that is retried: logged when it starts or changes, and when it ends."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._said: deque[str] = deque(maxlen=REMEMBERED)
        self.message: str | None = None

    def report(self, message: str) -> None:
        if message in self._said:
            self._log.debug("%s", message)
        else:
            self._log.warning("%s", message)
            self._said.append(message)
        self.message = message

    def clear(self, message: str) -> None:
        if self.message is not None:
            self._log.info("%s", message)
        self._said.clear()
        self.message = None
