"""The requests that change something for one real pod, as both apiservers' audit logs count them.

The pod has a token, starts, runs until it is Ready, and is deleted.
"""

from collections import Counter
from functools import partial

from tests.bench.rig import peerings
from tests.bench.scenario import interleave
from tests.lab import Lab, unique, wait_for
from vk.copies.references import token_secret

MOST = 11
WRITES = ("create", "update", "patch", "delete", "deletecollection")


def writes(peering):
    """All that vk has sent so far to the peering's two namespaces, refused ones too."""
    places = (peering.consumer, peering.namespace), (peering.provider, peering.remote_namespace)
    return Counter(
        (cluster.name, event["verb"], about["resource"], about.get("subresource", ""))
        for cluster, namespace in places
        for event in cluster.audit_events()
        if event["verb"] in WRITES
        and event.get("userAgent", "").startswith("vk/")
        and (about := event.get("objectRef", {})).get("namespace") == namespace
    )


def one_life(peering):
    before, name = writes(peering), unique("pod")
    token = token_secret(peering.run_pod(name)["metadata"]["uid"])
    peering.kubectl("delete", "pod", name)
    wait_for(lambda: not peering.provider.find("secret", token, peering.remote_namespace))
    return {"writes": (writes(peering) - before).total()}


def run(options):
    with Lab(audit=True) as lab, peerings(lab, options) as sides:
        for peering in sides.values():
            peering.run_pod("resident")  # What all pods of a namespace share stays with it.
        rounds = interleave(options.rounds, {k: partial(one_life, v) for k, v in sides.items()})
    yield rounds.row("API writes in a real pod's life", "writes", "requests", at_most=MOST)
