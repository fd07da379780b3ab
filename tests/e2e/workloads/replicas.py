"""`Pods` in this process, against the lab's clusters: a test can stall it or change its options."""

import asyncio
import contextlib
import queue
import threading

import orjson

from tests.e2e.workloads.support import Side
from tests.lab import unique, wait_for
from tests.lab.manifests import resource
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.credentials import Credential
from vk.kube.errors import ApiError, Unreachable
from vk.peering.config import Options
from vk.peering.live import LiveOptions
from vk.peering.names import Peering
from vk.pods import Pods


class Faulty(Api):
    """A real connection whose pod watches can stall, and whose answers can get lost."""

    stalled = False
    lossy = False

    def __init__(self, cluster):
        super().__init__(kubeconfig.load(cluster.context, str(cluster.kubeconfig), cluster.context))
        self.reads, self.writes = [], []
        self.token_refusals = []  # A status and a message for each of the next requests for tokens.

    async def watch(self, path, *arguments):
        async with contextlib.aclosing(super().watch(path, *arguments)) as events:
            async for event in events:
                while self.stalled and path.endswith("/pods"):
                    await asyncio.sleep(0.05)
                yield event

    async def request(self, method, path, body=None, **options):
        if path.endswith("/token") and self.token_refusals:
            status, message = self.token_refusals.pop()
            raise ApiError(self.role, status, orjson.dumps({"message": message}))
        answer = await super().request(method, path, body, **options)
        if method == "GET":
            self.reads.append(path)
        elif not (options.get("params") or {}).get("dryRun"):
            self.writes.append((method, path))
            if self.lossy and self.writes.count((method, path)) == 1:
                raise Unreachable(self.role, self.server, TimeoutError())
        return answer


class Replica:
    """Watches from the start, and writes once told to lead."""

    def __init__(self, lab, name, consumer_id, namespaces, token):
        self.consumer, self.provider = Faulty(lab.consumer), Faulty(lab.provider)
        if token:
            self.provider.access.credentials = Credential(token)
        self._live, self._changes = LiveOptions(Options(), namespaces), queue.SimpleQueue()
        peering = Peering(name, consumer_id, self._live.namespaces)
        self.pods = Pods(peering, self.consumer, self.provider, self._live)
        self.leading, self._done = threading.Event(), threading.Event()
        self._thread = threading.Thread(target=asyncio.run, args=[self._run()])
        self._thread.start()

    def change(self, namespaces, **options):
        """Replace the options, as a `helm upgrade` would, and wait until they are in force."""
        version = unique("options")
        self._changes.put((Options(**options), namespaces, version))
        wait_for(lambda: self._live.version == version)

    def stop(self):
        self._done.set()
        self._thread.join()

    async def _run(self):
        async with self.consumer, self.provider, asyncio.TaskGroup() as group:
            tasks = [group.create_task(self.pods.watch())]
            while not self._done.is_set():
                if self.leading.is_set() and len(tasks) == 1:
                    tasks.append(group.create_task(self.pods.reconcile()))
                while not self._changes.empty():
                    self._live.update(*self._changes.get())
                await asyncio.sleep(0.02)
            for task in tasks:
                task.cancel()


class World:
    def __init__(self, lab, stack, namespace):
        self.lab, self.stack, self.node = lab, stack, unique("doubt")
        self.local, self.remote = Side(lab.consumer, namespace), self.new_remote()
        self.mapping = {namespace: self.remote.namespace}
        lab.consumer.create(resource("v1", "Node", self.node))
        stack.callback(lab.consumer.delete, "node", self.node)

    def new_remote(self, name=None):
        name = self.lab.provider.create_namespace(name or unique("remote"))
        self.stack.callback(self.lab.provider.delete, "namespace", name)
        return Side(self.lab.provider, name)

    def replica(self, lead=True, namespaces=None, consumer_id="one", token=None):
        mapping = self.mapping if namespaces is None else namespaces
        replica = Replica(self.lab, self.node, consumer_id, mapping, token)
        self.stack.callback(replica.stop)
        if lead:
            replica.leading.set()
        return replica

    def start(self, name, script=None, **keywords):
        return self.local.start(name, script, nodeName=self.node, **keywords)
