"""Pods by the thousand: a quick client, and a provider node that only marks its pods Running."""

import asyncio
import time
from contextlib import asynccontextmanager

from tests.lab import wait_for
from tests.lab.manifests import resource
from vk.kube import kubeconfig
from vk.kube.api import STRATEGIC, Api
from vk.kube.cache import Cache, key_of
from vk.kube.queue import WorkQueue
from vk.kube.resources import LEASES, PODS, timestamp
from vk.node.lease import NAMESPACE as LEASE_NAMESPACE

NODE = "hollow"
ROOM = {"cpu": "1000", "memory": "1000Gi", "pods": "100000"}
HEARTBEAT = 10.0
PARALLEL = 8  # Requests of the client, and of the node.
LOOK_INTERVAL = 0.05
STUCK = 180.0
CROWD = {"labels": {"app": "crowd"}}


@asynccontextmanager
async def background(*coroutines):
    async with asyncio.TaskGroup() as group:
        tasks = [group.create_task(each) for each in coroutines]
        yield
        for task in tasks:
            task.cancel()


async def for_each(items, work):
    async def take(queue):
        for item in queue:
            await work(item)

    queue = iter(items)
    await asyncio.gather(*(take(queue) for _ in range(PARALLEL)))


async def until_zero(left, what):
    """Wait for a count to run down, for as long as it moves."""
    last, since = None, time.monotonic()
    while count := left():
        if count != last:
            last, since = count, time.monotonic()
        assert time.monotonic() - since < STUCK, f"stuck with {count} {what}"
        await asyncio.sleep(LOOK_INTERVAL)


def outline(pod):
    kept = ("namespace", "name", "uid", "resourceVersion", "deletionTimestamp")
    return {
        "metadata": {key: value for key, value in pod["metadata"].items() if key in kept},
        "phase": pod["status"]["phase"],
        "image": pod["spec"]["containers"][0]["image"],
    }


class Crowd:
    """The benchmark's pods in one namespace, and when each first showed as Running."""

    def __init__(self, api, namespace):
        self.api, self.namespace = api, namespace
        self.cache = Cache(api, PODS, namespace, labels="app=crowd", trim=outline)
        self.cache.listen(self._changed)
        self.running_at = {}

    def _changed(self, old, new):
        if not new:
            self.running_at.pop(old["metadata"]["name"], None)
        elif new["phase"] == "Running":
            self.running_at.setdefault(new["metadata"]["name"], time.perf_counter())

    async def create(self, manifest):
        await self.api.create(PODS.at(self.namespace), manifest)

    async def until_running(self, count):
        await until_zero(lambda: count - len(self.running_at), "pods not Running")

    async def delete(self):
        await for_each(self.cache.keys(), lambda key: self.api.delete(PODS.at(*key)))
        await until_zero(lambda: len(self.cache), "pods not gone")


class HollowNode:
    """Reports each pod Running, and once it is deleted Succeeded, and lets it go."""

    def __init__(self, api):
        self.api = api
        self.queue = WorkQueue(NODE)
        self.pods = Cache(api, PODS, fields=f"spec.nodeName={NODE}", trim=outline)
        self.pods.listen(lambda _, new: new and self.queue.add(key_of(new)))

    async def run(self):
        async with background(self.pods.run(), self.queue.run(self._reconcile, PARALLEL)):
            while True:
                spec = {"holderIdentity": NODE, "renewTime": timestamp(micro=True)}
                lease = LEASES.new({"name": NODE}, spec=spec)
                await self.api.apply(LEASES.at(LEASE_NAMESPACE, NODE), lease)
                await asyncio.sleep(HEARTBEAT)

    async def _reconcile(self, key):
        if not (pod := self.pods.get(key)):
            return
        deleted = "deletionTimestamp" in pod["metadata"]
        if deleted and pod["phase"] == "Succeeded":
            await self.api.delete(PODS.at(*key), uid=pod["metadata"]["uid"], grace=0)
        elif deleted or pod["phase"] == "Pending":
            status = _status(pod, running=not deleted)
            await self.api.patch(PODS.at(*key, "status"), {"status": status}, STRATEGIC)


def _status(pod, running):
    now, container_id = timestamp(), f"containerd://{pod['metadata']['uid']}"
    ended = {"exitCode": 0, "reason": "Completed", "startedAt": now, "finishedAt": now}
    container = {
        "name": "main",
        "image": pod["image"],
        "imageID": pod["image"],
        "containerID": container_id,
        "ready": running,
        "started": running,
        "restartCount": 0,
        "state": {"running": {"startedAt": now}} if running else {"terminated": ended},
    }
    holds = dict.fromkeys(("PodReadyToStartContainers", "ContainersReady", "Ready"), running)
    conditions = [
        {"type": kind, "status": str(value), "lastTransitionTime": now}
        for kind, value in (holds | {"Initialized": True}).items()
    ]
    return {
        "phase": "Running" if running else "Succeeded",
        "conditions": conditions,
        "containerStatuses": [container],
        "podIP": "10.42.255.1",
        "podIPs": [{"ip": "10.42.255.1"}],
    }


@asynccontextmanager
async def hollow_provider(*peerings):
    """Send the provider's new pods to the hollow node. Yields clients of consumer and provider."""
    lab, provider = peerings[0].lab, peerings[0].provider
    ready = {"type": "Ready", "status": "True", "lastHeartbeatTime": timestamp()}
    status = {"capacity": ROOM, "allocatable": ROOM, "conditions": [ready]}
    node = resource("v1", "Node", NODE, status=status)
    node["metadata"]["labels"] = provider.get("node", provider.node.name)["metadata"]["labels"]
    provider.create(node)
    provider.patch("node", NODE, {"spec": {"taints": None}})
    provider.patch("node", provider.node.name, {"spec": {"unschedulable": True}})

    def memory():
        nodes = (lab.consumer.get("node", peering.name) for peering in peerings)
        return {node["status"]["capacity"]["memory"] for node in nodes}

    wait_for(lambda: memory() == {ROOM["memory"]})
    near, far = (
        Api(kubeconfig.load(role, str(lab.kubeconfig), role)) for role in ("consumer", "provider")
    )
    try:
        async with near, far, background(HollowNode(far).run()):
            yield near, far
    finally:
        provider.delete("node", NODE)
        provider.patch("node", provider.node.name, {"spec": {"unschedulable": False}})
