"""Without --network, a name of the consumer's leads to the right Service or nowhere."""

import pytest

from tests.e2e.workloads.support import Side
from tests.lab import Peering, unique, wait_for
from tests.lab.manifests import resource

SERVE = "mkdir /www; echo {} > /www/index.html; httpd -p 8080 -h /www"


def service(name, **spec):
    spec = {"selector": {"app": "db"}, "ports": [{"port": 8080}], **spec}
    return resource("v1", "Service", name, spec=spec)


def serve(side, answer, *names):
    """Start the pod db-0 behind the Service `db`, the headless `all`, and any others."""
    side.apply(service("all", clusterIP="None"), *map(service, ["db", *names]))
    member = {"hostname": "db-0", "subdomain": "all", "metadata": {"labels": {"app": "db"}}}
    side.start("db-0", SERVE.format(answer), **member)


def answers(side, *names):
    script = "".join(f"timeout 5 wget -qO- {name}:8080 2>&1 | tail -n 1\n" for name in names)
    return side.shell("client", script).splitlines()


@pytest.fixture(scope="module")
def scene(lab):
    """The client's side, a namespace that stays home, and one that keeps its name."""
    home, same = (lab.consumer.create_namespace(unique(each)) for each in ("home", "same"))
    with Peering(lab, f"--offload={same}={same}") as edge:
        client = Side(lab.consumer, edge.namespace, edge.name)
        strangers = [
            Side(lab.provider, lab.provider.create_namespace(each))
            for each in (edge.namespace, home)
        ]
        for each in strangers:
            serve(each, "stranger", "own")
        for each in (edge.remote_namespace, same):
            lab.provider.apply(service("taken"), namespace=each)
        serve(Side(lab.consumer, home), "home")
        serve(client, "copy", "taken")
        serve(Side(lab.consumer, same, edge.name), "same", "taken")
        for name in ("db", "own"):
            alias = {"type": "ExternalName", "externalName": f"{name}.{home}.svc.cluster.local"}
            client.apply(resource("v1", "Service", f"to-{name}", spec=alias))
        for each in strangers:
            each.ready("db-0")
        wait_for(lambda: lab.consumer.get("endpoints", "all", home)["subsets"][0]["addresses"])
        client.start("client")
        client.ready("client")
        wait_for(
            lambda: answers(client, f"own.{home}", f"own.{edge.namespace}") == ["stranger"] * 2
        )
        yield client, home, same
    for each in (home, same):
        lab.consumer.delete("namespace", each)
    for each in (edge.namespace, home, same):
        lab.provider.delete("namespace", each)


def test_no_spelling_of_a_services_name_reaches_the_providers_namesake(scene):
    client, home, same = scene
    names = [
        f"{host}.{namespace}{suffix}"
        for namespace in (client.namespace, home)
        for host in ("db", "all", "db-0.all")
        for suffix in ("", ".svc", ".svc.cluster.local")
    ]
    names += ["taken", f"taken.{same}", "kubernetes.default.svc"]
    said = dict(zip(names, answers(client, *names), strict=True))
    assert {name: text for name, text in said.items() if "Network is unreachable" not in text} == {}


def test_names_that_lead_to_a_copy_still_work(scene):
    client, _, same = scene
    names = ["db", "db-0.all", f"db.{same}", f"db-0.all.{same}.svc.cluster.local"]
    wait_for(lambda: answers(client, *names) == ["copy", "copy", "same", "same"])


def test_an_external_name_follows_only_while_it_names_no_service_that_stays_home(scene, provider):
    client, home, _ = scene
    assert "bad address" in answers(client, "to-db")[0]
    assert answers(client, "to-own") == ["stranger"]
    client.api.apply(service("own"), namespace=home)
    provider.wait_gone("service", "to-own", f"{client.namespace}-{client.runtime_class}")
