"""Why a gateway leaves out a Service or an endpoint, and the events that report it."""

import logging
import time
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

from vk.copies.warnings import Warnings
from vk.gateway.objects import MAX_READ, Read
from vk.kube.cache import Key
from vk.kube.resources import SERVICES, Json, Resource
from vk.peering.network import IGNORE_POLICY_ANNOTATION
from vk.policies.rule import Denial

log = logging.getLogger(__name__)

ISOLATED = "IsolatedByNetworkPolicy"
REFUSED = "RefusedConnection"  # The one reason whose subject is a NetworkPolicy.
TOO_LARGE = "TooManyEndpoints"
TOO_MANY_RECORDS = "TooManyRecords"
ENDPOINT_NOT_CARRIED = "EndpointNotCarried"
NO_POD = "EndpointHasNoPod"
SERVICE_NOT_CARRIED = "ServiceNotCarried"

PERIOD = 60.0  # A problem is reported once in this time, however many connections meet it.
MAX_EACH_PERIOD = 100  # For one namespace, so that it cannot flood the cluster with events.

_END = {"Ingress": "a pod", "Egress": "a client"}
_NO_ADDRESS = (
    " An ipBlock cannot allow it, as vk cannot know which address an offloaded pod would have on a "
    "real node. Name pods with a podSelector."
)


class Problem(NamedTuple):
    service: Key  # As the consumer names it.
    reason: str
    message: str


def isolated(service: Key, namespace: str, denial: Denial) -> Problem:
    """Return the Service's warning that a policy of `namespace` has refused a connection to it.

    The name of another namespace's policy must not leak from there.
    """
    is_own = namespace == service[0]
    way_out = (
        f"To carry it unchecked, annotate the Service {IGNORE_POLICY_ANNOTATION}=true."
        if is_own
        else f"{IGNORE_POLICY_ANNOTATION} counts only for pods of the Service's own namespace."
    )
    message = (
        f"The NetworkPolicy {denial.policy if is_own else 'of another namespace'} isolates "
        f"{_END[denial.direction]} of this Service, and no policy allows a connection that was "
        f"tried between the clusters.{_NO_ADDRESS * denial.lacks_address} {way_out}"
    )
    return Problem(service, ISOLATED, message)


def refused(namespace: str, denial: Denial, service: Key, port: str) -> Problem:
    """Return the warning for the policy itself. `port` is the server's, such as 80/TCP."""
    reached = f"the Service {'/'.join(service)}" if service[1] else "a connection to a pod IP"
    message = (
        f"It isolates {_END[denial.direction]} of {reached}, and no policy "
        f"allows a connection to the port {port} that was tried between the clusters."
        f"{_NO_ADDRESS * denial.lacks_address}"
    )
    return Problem((namespace, denial.policy), REFUSED, message)


def endpoint_not_carried(service: Key, cause: str, reason: str = ENDPOINT_NOT_CARRIED) -> Problem:
    message = f"An endpoint of this Service is not carried between the clusters: {cause}."
    return Problem(service, reason, message)


def service_not_carried(service: Key, cause: str) -> Problem:
    message = f"The Service {'/'.join(service)} is not carried between the clusters: {cause}."
    return Problem(service, SERVICE_NOT_CARRIED, message)


def unread(namespace: str, services: Read, others: Mapping[str, Read]) -> Iterator[Problem]:
    """Yield warnings for the Services of a namespace that has too many objects to read.

    An unread Service is warned itself. If an object of a kind in `others` is unread, every Service
    that was read is warned.
    """
    names = [each["metadata"]["name"] for each in services.objects]
    for kind, (_, left_out) in {"Service": services, **others}.items():
        for name in left_out if kind == "Service" or not left_out else names:
            message = (
                f"This namespace's {kind}s take over {MAX_READ >> 20} MiB, so the gateway does not "
                f"read the largest, such as {left_out[-1]}. What they stand for is not carried."
            )
            yield Problem((namespace, name), TOO_LARGE, message)


def unexpected(service: Key, error: Exception) -> Problem:
    """Log an unforeseen error in handling a Service, and return a warning for that Service."""
    log.debug("cannot handle the Service %s", "/".join(service), exc_info=error)
    return service_not_carried(service, f"vk cannot handle it ({error!r}). Please report this")


class Events:
    """Writes problems as warning events, each once in a period, up to a limit for each namespace.

    `subject` gives the Service of this cluster that gets the events of a consumer's Service.
    """

    def __init__(
        self,
        warnings: Warnings,
        subject: Callable[[Key], Json | None],
        resource: Resource = SERVICES,
    ) -> None:
        self._resource = resource
        self._warnings = warnings
        self._subject = subject
        self._seen: set[Problem] = set()
        self._counts: Counter[str] = Counter()
        self._until = 0.0

    def report(self, problem: Problem) -> None:
        """Queue a Warning event on the problem's Service, unless repeated or over the limit."""
        if time.monotonic() > self._until:
            self._seen, self._counts = set(), Counter()
            self._until = time.monotonic() + PERIOD
        namespace = problem.service[0]
        if problem in self._seen or self._counts[namespace] >= MAX_EACH_PERIOD:
            return
        if subject := self._subject(problem.service):
            self._seen.add(problem)
            self._counts[namespace] += 1
            self._warnings.warn(subject, problem.reason, problem.message, self._resource)
