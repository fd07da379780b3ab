"""Where each pod ran, as the two API servers showed it while the specs were running."""

import json
import threading
from collections import defaultdict
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import datetime

from vk.copies import marks


@dataclass
class Pod:
    name: str
    created: float
    node: str = ""
    containers: frozenset[str] = frozenset()  # The IDs that its statuses have shown.


class Evidence:
    def __init__(self):
        self.pods = defaultdict(dict)  # The consumer's, by namespace and UID.
        self.copies = {}  # The provider's, by their originals' UIDs.

    def note_pod(self, pod):
        meta = pod["metadata"]
        _note(self.pods[meta["namespace"]], meta["uid"], pod)

    def note_copy(self, copy):
        _note(self.copies, marks.annotation(copy, marks.UID), copy)

    def of(self, spec):
        """The pods that the spec made and that got a node, by UID."""
        return {
            uid: pod
            for namespace in spec.namespaces
            for uid, pod in self.pods[namespace].items()
            if pod.node and int(spec.began) <= pod.created <= spec.ended
        }

    def misplaced(self, spec, node, *, offloaded):
        """What shows that a pod of the spec did not run where it should have."""
        for uid, pod in self.of(spec).items():
            theirs = self.copies[uid].containers if uid in self.copies else set()
            if pod.node != node and pod.containers:
                yield f"the pod {pod.name} ran on {pod.node}"
            elif offloaded and not pod.containers <= theirs:
                yield f"the pod {pod.name} showed a container that its copy never had"

    def rows(self, specs):
        """A table of each spec's pods, with the node of each pod and of its copy."""
        yield "spec\tresult\tpod\tnode\tnode of its copy\tcontainers\n"
        for spec in specs:
            for uid, pod in self.of(spec).items():
                remote = self.copies[uid].node if uid in self.copies else ""
                cells = spec.name, spec.state, pod.name, pod.node, remote, len(pod.containers)
                yield "\t".join(map(str, cells)) + "\n"


def _note(known, uid, pod):
    meta, status = pod["metadata"], pod.get("status") or {}
    created = datetime.fromisoformat(meta["creationTimestamp"]).timestamp()
    entry = known.setdefault(uid, Pod(meta["name"], created))
    entry.node = pod["spec"].get("nodeName", "")
    lists = (each for key, each in status.items() if key.lower().endswith("containerstatuses"))
    entry.containers |= {c["containerID"] for each in lists for c in each if "containerID" in c}


@contextmanager
def collecting(lab):
    evidence = Evidence()
    with _watching(lab.consumer, evidence.note_pod), _watching(lab.provider, evidence.note_copy):
        yield evidence


@contextmanager
def _watching(cluster, note):
    """Give `note` each state of each pod. Without a time limit, the server would pick one."""
    version = cluster.revision()
    path = f"/api/v1/pods?watch=true&timeoutSeconds=86400&resourceVersion={version}"

    def read():
        for line in kubectl.stdout:
            note(json.loads(line)["object"])

    with cluster.start_kubectl("get", "--raw", path) as kubectl:
        reader = threading.Thread(target=read)
        reader.start()
        try:
            yield
            assert reader.is_alive(), f"the watch of the {cluster.name}'s pods ended early"
        finally:
            kubectl.terminate()
            reader.join()
