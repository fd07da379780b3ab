"""Starts a pod that has no copy yet, or else holds it, rejects it or sends it to another node."""

import time
from collections.abc import Callable

from vk.copies import eligibility, labelled, lag, marks
from vk.copies.events import Events
from vk.copies.marks import Held
from vk.copies.view import View
from vk.copies.warnings import REPEAT_AFTER
from vk.kube.cache import Key, key_of
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json, timestamp
from vk.kube.status import finished
from vk.pods import status, steps
from vk.pods.anti_affinity import AntiAffinity
from vk.pods.copier import Copier, earlier_copy
from vk.pods.host_ports import HostPorts
from vk.pods.progress import Progress
from vk.pods.status_writer import StatusWriter

# For this long, a refusal means "not yet". The consumer's Node authorizer lags behind a new pod,
# and the agent's RoleBinding behind a new namespace.
AUTHORIZER_LAG = 5.0


class Starter:
    """Takes the first step of a pod's life. `requeue(key, delay)` queues the pod again."""

    def __init__(
        self,
        view: View,
        copier: Copier,
        anti_affinity: AntiAffinity,
        events: Events,
        statuses: StatusWriter,
        requeue: Callable[[Key, float], None],
    ) -> None:
        self._view = view
        self._copier = copier
        self._anti_affinity = anti_affinity
        self._events = events
        self._statuses = statuses
        self._requeue = requeue
        self._host_ports = HostPorts(view)

    async def start(self, pod: Json, progress: Progress) -> None:
        """Create the pod's copy, unless the pod must be held, rejected or sent to another node."""
        progress.last, progress.interrupted = None, None  # Forget any copy that never started.
        place, age = self._view.place(pod), time.monotonic() - progress.since
        earlier = self._view.copies.get(place) if place else None
        # A refusal's text may differ each time, and then writing it would set off the next try.
        if (wait := progress.refused_until - time.monotonic()) > 0:
            self._requeue(key_of(pod), wait)
            return
        try:
            closed = await labelled.obstacle(self._view, key_of(pod)[0])
            if closed and closed.reason == labelled.WAITING:
                if age > AUTHORIZER_LAG:
                    raise closed
                self._requeue(key_of(pod), AUTHORIZER_LAG - age)  # Or sooner, once it is mapped.
                return
            if await self._delete_misscheduled(pod) or await self._reject(pod):
                return
            if closed:
                raise closed
            if earlier and marks.origin(earlier) == key_of(pod):
                if finished(earlier) and age < AUTHORIZER_LAG:
                    self._requeue(key_of(pod), AUTHORIZER_LAG)
                    return  # It is about to go, which is not worth a warning.
                raise earlier_copy()
            await self._copier.create(pod)
            progress.resumed = True
        except Held as why:
            if place and why.reason == status.REFUSED:
                self._view.watches.refused(place[0])
            await self.hold(pod, why, progress)
        except ApiError as error:
            if not lag.may_be_lag(error):
                raise
            # The pod's age would not do: in a burst, most of that is its wait for a worker.
            progress.first_refusal = progress.first_refusal or time.monotonic()
            if (refused_for := time.monotonic() - progress.first_refusal) < AUTHORIZER_LAG:
                self._requeue(key_of(pod), lag.next_wait(refused_for))
            else:
                await self.hold(pod, Held("ConsumerRefused", error.message), progress)

    async def _reject(self, pod: Json) -> bool:
        """Fail the pod, as a kubelet does, if another has its host port."""
        if not (port := await self._host_ports.taken(pod)):
            return False
        message = f"Pod was rejected: another pod on the node has the host port {port}."
        if await self._statuses.write(pod, status.rejected(pod, "NodePorts", message)):
            self._events.warn(pod, "NodePorts", message)
        return True

    async def _delete_misscheduled(self, pod: Json) -> bool:
        """Delete a pod that came only because it tolerates every taint, and return True if so.

        Raises Held if the pod would not be replaced on another node.
        """
        peering, controller = self._view.peering, eligibility.controller_of(pod)
        if not eligibility.is_misscheduled(pod, peering, self._view.node_labels):
            return False
        if not controller and pod["metadata"]["namespace"] in peering.namespaces:
            return False  # Nothing would replace it, and it can run here.
        cause = (
            f"The pod came to the virtual node {peering.name} only because it tolerates every "
            "taint."
        )
        if not controller or not await self._anti_affinity.keep_off(pod):
            raise Held(
                "NodeNotRequested",
                f"{cause} Create it again with a node affinity of vk/virtual-node DoesNotExist.",
            )
        message = f"{cause} It is deleted, and its replacement will go to another node."
        self._events.warn(pod, "NodeNotRequested", message)
        await self._view.consumer.delete(PODS.of(pod), uid=pod["metadata"]["uid"], grace=0)
        return True

    async def hold(self, pod: Json, why: Held, progress: Progress) -> None:
        """Keep the pod Pending with the reason `why` and retry, or fail it at its deadline."""
        key, now = key_of(pod), timestamp()
        wanted = status.held(pod, why, now)
        left = steps.deadline_left(pod | {"status": wanted}, time.time())
        # A request whose answer was lost may have made a copy after all.
        if left is not None and left <= 0 and not await self._view.live_copy(pod):
            wanted = status.past_deadline(pod, wanted, now)
        else:
            wait = REPEAT_AFTER if why.final else progress.next_retry()
            self._requeue(key, wait if left is None else min(wait, max(left, 1.0)))
            self._events.warn(pod, why.reason, str(why))
            if why.reason in ("ProviderRefused", "ConsumerRefused"):
                progress.refused_until = time.monotonic() + wait
        await self._statuses.write(pod, wanted)
