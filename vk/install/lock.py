"""The lock that lets one command at a time change a release. It is a Lease beside the release.

The holder renews the Lease and deletes it at the end. A Lease that stops changing belongs to a
command that died. Only the waiter's own clock judges that, as two machines' clocks can differ.
"""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Mapping

from vk.errors import VkError
from vk.install.helm import Release
from vk.install.waiting import POLL, Say
from vk.kube.errors import ApiError, KubeError
from vk.kube.resources import LEASES, Json, seconds, timestamp

RENEW_INTERVAL = 2.0
# A holder that cannot renew stops after RENEW_DEADLINE, before a waiter takes over after DURATION.
RENEW_DEADLINE = 12.0
DURATION = 15


@contextlib.asynccontextmanager
async def held(release: Release, labels: Mapping[str, str], say: Say) -> AsyncIterator[None]:
    """Wait for the release's lock and hold it. Losing it ends the block with a VkError."""
    api, lease = release.api, await _acquire(release, labels, say)
    try:
        async with asyncio.timeout(RENEW_DEADLINE) as deadline:
            renewing = asyncio.create_task(_renew(release, lease, deadline))
            try:
                yield
            finally:
                renewing.cancel()
    except TimeoutError:
        if not deadline.expired():
            raise
        raise VkError(
            f"this command could not renew its lock in the {api.role} for {RENEW_DEADLINE:g} s. "
            "Check the connection, and run this again."
        ) from None
    finally:
        with contextlib.suppress(KubeError, TimeoutError):  # The lock then expires.
            async with asyncio.timeout(RENEW_DEADLINE):
                await api.delete(LEASES.of(lease), uid=lease["metadata"]["uid"])


async def _acquire(release: Release, labels: Mapping[str, str], say: Say) -> Json:
    """Create the Lease, once its holder has deleted it or has stopped renewing it."""
    api, seen, since = release.api, None, 0.0
    # No peering's name has a dot, so no other Lease of vk's has this name.
    metadata = {"namespace": release.namespace, "name": f"{release.name}.lock", "labels": labels}
    path = LEASES.of({"metadata": metadata})
    while True:
        if not (found := await api.find(path)):
            try:
                spec = {"holderIdentity": socket.gethostname(), "leaseDurationSeconds": DURATION}
                wanted = LEASES.new(metadata, spec=spec | _renewal())
                return await api.create(LEASES.at(release.namespace), wanted)
            except ApiError as error:
                if error.status != 409:
                    raise
        elif found != seen:
            if not seen:
                say(f"Waiting for another command, on {found['spec'].get('holderIdentity')}")
            seen, since = found, time.monotonic()
        elif time.monotonic() - since > DURATION:
            await _clear_expired(release, found)
        await asyncio.sleep(POLL)


async def _clear_expired(release: Release, lease: Json) -> None:
    """Fail the revision that a dead holder has left pending, and then delete its Lease.

    A revision that began after that holder's death is another helm's, which may be at work.
    """
    died = seconds(lease["spec"].get("renewTime") or timestamp()) + DURATION
    await release.fail_pending(lambda record: seconds(record["info"]["last_deployed"]) < died)
    await release.api.delete(LEASES.of(lease), uid=lease["metadata"]["uid"])


async def _renew(release: Release, lease: Json, deadline: asyncio.Timeout) -> None:
    """Renew the Lease until cancelled, and put `deadline` off after each success."""
    while not deadline.expired():
        await asyncio.sleep(RENEW_INTERVAL)
        sent = asyncio.get_running_loop().time()
        patch = {"metadata": {"uid": lease["metadata"]["uid"]}, "spec": _renewal()}
        with contextlib.suppress(KubeError):
            await release.api.patch(LEASES.of(lease), patch, timeout=RENEW_DEADLINE / 2)
            if not deadline.expired():
                deadline.reschedule(sent + RENEW_DEADLINE)


def _renewal() -> Json:
    """Return the part of a Lease's spec that sets renewTime to now."""
    return {"renewTime": timestamp(micro=True)}
