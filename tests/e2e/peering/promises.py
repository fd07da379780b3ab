"""Promises that hold for each kind of consumer."""

import json
import re
import shlex
import threading
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.peering.support import names
from tests.lab import wait_for
from tests.lab.manifests import condition

# A dial that crosses the close of a tunnel fails, so vk closes it just after a request.
PAUSE = 0.5


def check_rolling_upgrade(edge, pod, upgrade):
    """`upgrade()` replaces every replica, while no logs request fails and the node stays Ready."""
    consumer, old, copy = edge.consumer, names(edge.replicas()), edge.copy_uid(pod)
    path = consumer.path("pod", pod, edge.namespace) + "/log"
    done = threading.Event()

    def ask():
        answers = []
        while not done.wait(PAUSE):
            try:
                answers.append(consumer.request("GET", path))
            except (AssertionError, OSError) as error:
                answers.append(str(error))
        return answers

    start = consumer.request("GET", "/api/v1/nodes")["metadata"]["resourceVersion"]
    with ThreadPoolExecutor() as pool:
        asking = pool.submit(ask)
        try:
            upgrade()
        finally:
            done.set()

    assert len(old) == len(edge.replicas()) == 2
    assert not old & names(edge.replicas())
    assert set(asking.result()) == {"hello\n"}, set(asking.result())
    # Every state that the Node has been in since, of which a new leader has written one.
    query = (
        f"watch=1&resourceVersion={start}&timeoutSeconds=2&fieldSelector=metadata.name={edge.name}"
    )
    history = wait_for(lambda: consumer.kubectl("get", "--raw", f"/api/v1/nodes?{query}"))
    nodes = [json.loads(line)["object"] for line in history.splitlines()]
    assert {condition(node)["status"] for node in nodes} == {"True"}
    assert edge.copy_uid(pod) == copy


def check_repair(edge, pod):
    """With every key damaged, vk stops with a command, which works as printed from outside."""
    consumer, copy = edge.consumer, edge.copy_uid(pod)
    damaged = {"stringData": dict.fromkeys(edge.keys(), "damaged")}
    consumer.patch("secret", f"vk-{edge.name}-keys", damaged, edge.home)
    for replica in names(edge.replicas()):
        consumer.delete("pod", replica, edge.home)

    def last_words():
        (status,) = edge.replicas()[0]["status"]["containerStatuses"]
        return (status["lastState"] | status["state"])["terminated"]["message"]

    # The deleted replica is listed until it has stopped, and may have other last words.
    command = wait_for(lambda: re.search(r"`(vk enrol .*?)`", last_words()))[1]
    edge.lab.run(*shlex.split(command))

    wait_for(lambda: edge.kubectl("logs", pod) == "hello\n", timeout=180)
    assert edge.copy_uid(pod) == copy
