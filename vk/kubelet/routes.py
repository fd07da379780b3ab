"""What a kubelet request asks for, and which right that takes. Pure functions."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote

Query = list[tuple[str, str]]

# Latin-1 maps bytes to text and back unchanged, so a command need not be UTF-8.
QUERY_ENCODING = "latin-1"

_VERBS = {"GET": "get", "HEAD": "get", "POST": "create", "PUT": "update"}
_STREAMS = {"exec": "exec", "attach": "attach", "portForward": "portforward"}
_SUBRESOURCES = {  # By first path segment. A right to any one of the subresources is enough.
    "stats": ("stats",),
    "metrics": ("metrics",),
    "logs": ("log",),
    "checkpoint": ("checkpoint",),
    "pods": ("pods", "proxy"),
    "runningpods": ("pods", "proxy"),
    "healthz": ("healthz", "proxy"),
    "configz": ("configz", "proxy"),
}
_LOG_OPTIONS = {
    "follow",
    "previous",
    "timestamps",
    "sinceSeconds",
    "sinceTime",
    "tailLines",
    "limitBytes",
    "stream",
}
_CHANNELS = {"input": "stdin", "output": "stdout", "error": "stderr", "tty": "tty"}
_NAME = re.compile(r"[a-z0-9]([-a-z0-9.]{0,251}[a-z0-9])?")


class Refusal(Exception):
    """Ends a request with an HTTP status and a text that the user reads."""

    def __init__(self, status: int, text: str) -> None:
        super().__init__(text)
        self.status = status


@dataclass(frozen=True)
class Right:
    """A verb on the Node's subresources. A caller needs it on any one of them."""

    verb: str
    subresources: tuple[str, ...]


@dataclass(frozen=True)
class PodCall:
    """A log, exec, attach or port-forward request, with the provider API's names for its parts."""

    namespace: str
    pod: str
    subresource: str
    query: Query

    @property
    def takes_input(self) -> bool:
        return self.subresource == "portforward" or ("stdin", "true") in self.query


@dataclass(frozen=True)
class Route:
    method: str
    segments: tuple[str, ...]
    query: Query

    @property
    def path(self) -> str:
        return "/" + "/".join(self.segments)

    @property
    def right(self) -> Right:
        """The verb and node subresources that authorize the request. Streams need `create`."""
        first = self.segments[0]
        # A WebSocket exec is a GET, and reading a node must not be enough to run commands.
        verb = "create" if first in _STREAMS else _VERBS.get(self.method, self.method.lower())
        return Right(verb, _SUBRESOURCES.get(first, ("proxy",)))

    def pod_call(self) -> PodCall | None:
        """Return the log or stream request that this route makes, or None for any other path.

        Raises Refusal if the path does not name a pod properly, or the method is wrong.
        """
        first, *names = self.segments
        if first != "containerLogs" and first not in _STREAMS:
            return None
        if len(names) != (2 if first == "portForward" else 3) or not all(
            map(_NAME.fullmatch, names)
        ):
            raise Refusal(404, f"the path does not name a pod as /{first} needs it")
        if self.method not in (("GET", "POST") if first in _STREAMS else ("GET",)):
            raise Refusal(405, f"/{first} does not take this method")
        query = [("container", name) for name in names[2:]] + self._options(first)
        return PodCall(names[0], names[1], _STREAMS.get(first, "log"), query)

    def _options(self, first: str) -> Query:
        """Translate the query for the provider's API, dropping unknown options.

        `container`, for example, must come from the path alone.
        """
        if first == "containerLogs":
            return [(key, value) for key, value in self.query if key in _LOG_OPTIONS]
        if first == "portForward":
            ports = [value for key, value in self.query if key == "port"]
            return [("ports", ",".join(ports))] if ports else []
        options = [(_CHANNELS[k], "true") for k, v in self.query if k in _CHANNELS and v == "1"]
        commands = [pair for pair in self.query if pair[0] == "command"]
        return options + commands if first == "exec" else options


def parse(method: bytes, target: bytes) -> Route:
    """Parse a request's method and target. Raises Refusal if the target is not a path.

    Authorization and routing both use the result, so they cannot disagree.
    """
    path, _, query = target.decode(QUERY_ENCODING).partition("?")
    if not path.startswith("/"):
        raise Refusal(400, "the request's target must be a path")
    return Route(
        method.decode(QUERY_ENCODING),
        tuple(unquote(segment) for segment in path[1:].removesuffix("/").split("/")),
        parse_qsl(query, keep_blank_values=True, encoding=QUERY_ENCODING),
    )
