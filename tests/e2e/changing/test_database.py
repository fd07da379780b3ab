"""A replicated PostgreSQL, whose manifests know nothing of vk, runs in a labelled namespace."""

from pathlib import Path

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import Installed
from tests.e2e.workloads.support import Side, evicts, uid
from tests.lab import apps, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.storage import storage_class
from vk.copies import marks

pytestmark = [pytest.mark.soak, pytest.mark.timeout(900)]
MEMBERS = ("db-0", "db-1", "db-2")


@pytest.fixture
def edge(lab, consumer):
    """A peering whose consumer has a default class of its own, as k3s does."""
    default = storage_class(unique("local"), provisioner="example.com/none")
    default["metadata"]["annotations"] = {"storageclass.kubernetes.io/is-default-class": "true"}
    consumer.create(default)
    with Installed(lab, "--network", "--volumes", **LIGHT) as edge:
        edge.peer("--yes", "--dynamic-namespaces=1")
        yield edge
    consumer.delete("storageclass", default["metadata"]["name"])


def test_it_replicates_and_keeps_its_rows_through_an_eviction_and_new_pods(
    lab, edge, consumer, provider
):
    def sql(host, text):
        """Ask from a pod on the consumer's real node."""
        psql = ["psql", f"--host={host}", "--username=postgres", "-At", f"--command={text}"]
        return side.kubectl("exec", "client", "--", "env", "PGCONNECT_TIMEOUT=3", *psql).strip()

    def all_have(rows):
        streaming = "select count(*) from pg_stat_replication where state = 'streaming'"
        wait_for(lambda: sql("primary", streaming) == "2", "both standbys", interval=1)
        count = "select count(*) from notes"
        for name in MEMBERS:
            wait_for(lambda n=name: sql(f"{n}.db", count) == str(rows), name, interval=1)

    def replaced(before):
        wait_for(lambda: uid(side.get(before["metadata"]["name"])) != uid(before))
        side.ready(before["metadata"]["name"])

    apps.load(lab)
    side = Side(consumer, unique("shop"))
    namespace = resource("v1", "Namespace", side.namespace)
    namespace["metadata"]["labels"] = {f"offload.vk/{edge.name}": "always"}
    consumer.create(namespace)
    side.kubectl("apply", f"--filename={Path(__file__).with_name('postgresql.yaml')}")
    stays = {"labels": {"vk/place": "manual"}}
    side.start("client", container={"image": apps.IMAGE}, metadata=stays)
    pods = [side.ready(name) for name in MEMBERS]
    assert {each["spec"]["nodeName"] for each in pods} == {edge.name}
    assert side.ready("client")["spec"]["nodeName"] == consumer.node.name
    remote = Side(provider, marks.record_on(pods[0]).namespace)
    disks = set(map(uid, provider.list("pvc", remote.namespace)))
    assert len(disks) == len(MEMBERS)
    wait_for(lambda: sql("primary", "select 1"), interval=1)
    sql("primary", "create table notes as select generate_series(1, 1000) as number")
    all_have(1000)

    wait_for(lambda: evicts(remote, "db-1"))  # As the provider's autoscaler would.
    assert not evicts(remote, "db-2", "?dryRun=All")
    sql("primary", "insert into notes select generate_series(1, 1000)")
    replaced(pods[1])
    all_have(2000)

    pods = [side.get(name) for name in MEMBERS]
    side.kubectl("delete", "pods", "--selector=app=db", "--wait=false")
    for each in pods:
        replaced(each)
    all_have(2000)
    assert set(map(uid, provider.list("pvc", remote.namespace))) == disks

    consumer.delete("namespace", side.namespace)
    provider.wait_gone("namespace", remote.namespace)
