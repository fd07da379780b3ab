"""Why a connection or a flow was not carried."""

from prometheus_client import Counter

REFUSALS = Counter(
    "vk_gateway_refusals_total", "Connections and flows that were refused or cut off.", ["reason"]
)

NO_LINK = "NoLink"
UNKNOWN_CLIENT = "UnknownClient"
UNKNOWN_TARGET = "UnknownTarget"
TOO_MANY_WAITING = "TooManyWaiting"
TOO_MANY_CONNECTIONS = "TooManyConnections"
TOO_MANY_FLOWS = "TooManyFlows"
LINK_BUSY = "LinkBusy"  # The client opens streams faster than its share of the link carries.
OUT_OF_MEMORY = "OutOfMemory"
NO_ENDPOINT = "NoEndpoint"  # None of the target's addresses took the connection.
NOT_ACCEPTED = "NotAccepted"  # The other gateway refused it, or the link failed first.
BAD_NAME = "BadName"
INTERNAL_ERROR = "InternalError"


class Refused(Exception):
    """A connection or flow is not carried. `reason` is in CamelCase, and labels a metric."""

    def __init__(self, reason: str) -> None:
        super().__init__(reason)
        self.reason = reason


def count(reason: str) -> None:
    REFUSALS.labels(reason).inc()
