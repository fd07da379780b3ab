"""Writes vk's log as text or JSON, and reads back the lines that carry a code.

A starting pod that cannot reach a cluster can tell the CLI so only through its log. Such lines
have the fields of a `Code`: as keys in JSON, and as `[reason=... cluster=...]` at the end in text.
"""

import contextlib
import json
import logging
import re
import time
from collections import deque
from typing import NamedTuple

from vk.errors import Code, Reason, parse_role

__all__ = ["FaultLog", "LoggedError", "coded", "configure", "unresolved_errors"]

REMEMBERED = 16  # One outage can alternate between several errors.
_TEXT_LINE = re.compile(
    r"\d\S+ [A-Z]+ +(?P<message>.*?)"
    r"(?: \[reason=(?P<reason>\w+) cluster=(?P<cluster>\w+)(?: server=(?P<server>\S+))?\])?"
)


def coded(code: Code | None) -> dict[str, Code | None]:
    """Return the `extra` argument that attaches `code` to a log line."""
    return {"code": code}


def _code_fields(record: logging.LogRecord) -> dict[str, str]:
    code = getattr(record, "code", None)
    if not isinstance(code, Code) or code.cluster is None:
        return {}
    return {key: str(value) for key, value in code._asdict().items() if value}


class _Text(logging.Formatter):
    def formatMessage(self, record: logging.LogRecord) -> str:
        """Format the record. One with a code goes on one line, with [KEY=VALUE ...] at the end."""
        line = super().formatMessage(record)
        if fields := " ".join(f"{key}={value}" for key, value in _code_fields(record).items()):
            # A message may quote a proxy's error page, and must stay on the line of its code.
            return f"{' '.join(line.splitlines())} [{fields}]"
        return line


class _Json(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": self.formatTime(record, self.datefmt),
            "level": record.levelname.lower(),
            "logger": record.name,
            "message": record.getMessage(),
            **_code_fields(record),
        }
        if record.exc_info:
            line["exception"] = self.formatException(record.exc_info)
        return json.dumps(line)


def configure(style: str = "text", level: str = "info") -> None:
    kind = _Json if style == "json" else _Text
    formatter = kind("%(asctime)s %(levelname)-7s %(message)s", "%Y-%m-%dT%H:%M:%SZ")
    formatter.converter = time.gmtime
    handler = logging.StreamHandler()
    handler.setFormatter(formatter)
    # Libraries stay at warnings: their debug lines hold request headers.
    logging.basicConfig(handlers=[handler], level=logging.WARNING, force=True)
    for package in ("vk", "tunnel"):
        logging.getLogger(package).setLevel(level.upper())
    logging.getLogger("asyncio").addFilter(_is_real_error)


def _is_real_error(record: logging.LogRecord) -> bool:
    """False for the harmless error that uvloop logs when TLS writes to a closed connection."""
    error = record.exc_info[1] if isinstance(record.exc_info, tuple) else None
    late = isinstance(error, RuntimeError) and "the handler is closed" in str(error)
    return not (late and record.getMessage().startswith("Fatal error on SSL protocol"))


class FaultLog:
    """Logs a fault that is being retried when it starts, when it changes and when it ends."""

    def __init__(self, log: logging.Logger) -> None:
        self._log = log
        self._logged: deque[str] = deque(maxlen=REMEMBERED)
        self._recovery: Code | None = None
        self.message: str | None = None

    def report(self, message: str, code: Code | None = None) -> None:
        """Log a fault as a warning, or at debug level if it repeats a recent one."""
        if message in self._logged:
            self._log.debug("%s", message, extra=coded(code))
        else:
            self._log.warning("%s", message, extra=coded(code))
            self._logged.append(message)
        if code and code.cluster:
            self._recovery = Code(Reason.CONNECTED, code.cluster)
        self.message = message

    def clear(self, message: str) -> None:
        """Forget the fault, and log `message` if there was one."""
        if self.message is not None:
            self._log.info("%s", message, extra=coded(self._recovery))
        self._logged.clear()
        self.message = self._recovery = None


class LoggedError(NamedTuple):
    message: str
    code: Code


def unresolved_errors(log: str) -> list[LoggedError]:
    """Return the errors in `log` about a cluster that has not answered since, oldest first."""
    errors: list[LoggedError] = []
    for message, code in map(_parse, log.splitlines()):
        if code and code.reason is Reason.CONNECTED:
            errors = [each for each in errors if each.code.cluster != code.cluster]
        elif code and code.cluster:
            errors.append(LoggedError(message, code))
    return errors


def _parse(line: str) -> tuple[str, Code | None]:
    """Return the message and the code of a log line in either format."""
    message, code = line, None
    with contextlib.suppress(KeyError, TypeError, ValueError, RecursionError):
        fields = text.groupdict() if (text := _TEXT_LINE.fullmatch(line)) else json.loads(line)
        message = str(fields["message"])
        code = Code(Reason(fields["reason"]), parse_role(fields["cluster"]), fields.get("server"))
    return message, code
