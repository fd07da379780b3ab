"""Stopping one copy, or every copy of a peering for `vk unpeer --force`.

That command stops them itself if it can reach the provider. It also asks the running vk, which may
reach a provider that the command cannot.
"""

from collections.abc import Iterable

from vk.copies import marks
from vk.copies.creation import is_refusal, remove_finalizer
from vk.copies.view import read_pod
from vk.kube import parallel
from vk.kube.api import Api
from vk.kube.cache import key_of
from vk.kube.errors import ApiError
from vk.kube.resources import PODS, Json
from vk.kube.status import deleting, finished

DEFAULT_GRACE = 30  # Kubernetes' own, in seconds.


def grace_within(pod: Json, limit: int) -> int:
    """Return the pod's grace period, cut to `limit`.

    The result is at least 1, since with 0 a copy would vanish while it still ran.
    """
    own = pod["spec"].get("terminationGracePeriodSeconds", DEFAULT_GRACE)
    return max(1, min(int(own), limit))


async def delete_copy(provider: Api, copy: Json, grace: int | None) -> None:
    """Delete the copy with this grace period, or with its own if the provider refuses a longer one.

    A guest's terms limit the grace period, and `kubectl delete --grace-period` can ask for more.
    """
    path, uid = PODS.of(copy), copy["metadata"]["uid"]
    try:
        await provider.delete(path, uid=uid, grace=grace)
    except ApiError as error:
        if not grace or not is_refusal(error) or grace_within(copy, grace) == grace:
            raise
        await provider.delete(path, uid=uid, grace=grace_within(copy, grace))


def may_run(copy: Json) -> bool:
    """Whether the copy runs or could still start. No scheduler places one that is being deleted."""
    return not finished(copy) and (bool(copy["spec"].get("nodeName")) or not deleting(copy))


async def with_recorded(provider: Api, labelled: list[Json], pods: Iterable[Json]) -> list[Json]:
    """Return the copies among the `labelled` pods, plus any others that `pods` have on record.

    The others are copies that have lost vk's marks. vk's own pods in the provider have the
    peering's labels too, but are not copies, and are left out.
    """
    labelled = [each for each in labelled if all(marks.origin(each))]
    known = set(map(marks.record_of, labelled))
    records = {marks.record_on(pod) for pod in pods if not finished(pod)} - known
    wanted = [record for record in records if record]
    found = await parallel.each(lambda r: read_pod(provider, (r.namespace, r.name)), wanted)
    return [*labelled, *(copy for copy in found if copy and marks.record_of(copy) in records)]


async def stop(provider: Api, copies: list[Json], limit: int) -> list[str]:
    """Delete each copy that may run, giving it at most `limit` seconds, and return their names.

    Every copy also loses vk's finalizer.
    """

    async def one(copy: Json) -> None:
        meta, grace = copy["metadata"], grace_within(copy, limit)
        try:
            if may_run(copy) and meta.get("deletionGracePeriodSeconds", grace + 1) > grace:
                await provider.delete(PODS.of(copy), uid=meta["uid"], grace=grace)
            if marks.has_finalizer(copy):
                await remove_finalizer(provider, copy)
        except ApiError as error:
            if not is_refusal(error):  # One refusal must not keep the other copies running.
                raise

    await parallel.each(one, copies)
    return sorted("/".join(key_of(copy)) for copy in copies if may_run(copy))
