"""What runs on a peering while it is upgraded, and the checks that it comes through."""

import base64
import json
from contextlib import contextmanager

from tests.e2e.doctor import support as doctor
from tests.e2e.peering.support import PEER_SECONDS, names, secret_data
from tests.e2e.volumes.support import Disks, claim, using
from tests.lab import manifests, wait_for
from tests.lab.manifests import resource
from vk.pods.tolerations import stays_bound

WEB = {"app": "web"}
SERVE = "mkdir /www; hostname >/www/index.html; httpd -p 8080 -h /www"
LIMITS = ("resourcequota", "limitrange", "networkpolicy")
GATEWAY_SLICES = "endpointslice.kubernetes.io/managed-by=gateway.vk"


def every_feature(edge):
    return ["--network", "--volumes", f"--place={edge.namespace}=overflow"]


@contextmanager
def as_released(edge, release):
    """In the block, the peering's commands are those of the release, with its image."""
    current = edge.program, edge.image
    edge.program, edge.image = release.command, release.load_image(edge.lab)
    yield
    edge.program, edge.image = current


def upgrade_by_vk_peer(edge, *flags):
    command = ["vk", "peer", edge.name, "--reuse-values", f"--image={edge.image}", *flags]
    return edge.lab.run(*command, timeout=PEER_SECONDS)


def dns_ports(edge):
    """The ports of the provider's gateways to which their Service leads DNS over UDP."""
    labels = f"kubernetes.io/service-name=vk-{edge.name}-gateway"
    slices = edge.provider.list("endpointslice", edge.homes["provider"], labels=labels)
    ports = (port for each in slices for port in each["ports"] or [])
    return {port["port"] for port in ports if port["protocol"] == "UDP"}


def service(name, selector, port):
    spec = {"selector": selector, "ports": [{"port": port, "targetPort": 8080}]}
    return resource("v1", "Service", name, spec=spec)


class Workloads:
    """A server with a Secret and a Service, a running pod that runs once, and a finished pod."""

    pods = ("web", "once", "finished")

    def __init__(self, edge):
        self.edge, self.consumer, self.provider = edge, edge.consumer, edge.provider
        self.here, self.there = edge.namespace, edge.remote_namespace
        self.port = 80
        self.consumer.apply(*self.manifests(), namespace=self.here)
        self.wait_until_started()
        self.before = self.identities()
        self.bindings = [
            (cluster, path, cluster.request("GET", path))
            for cluster, namespace in ((self.consumer, self.here), (self.provider, self.there))
            for path in [cluster.path("rolebinding", None, namespace)]
        ]

    def manifests(self):
        return [
            resource("v1", "Secret", "settings", stringData={"port": "80"}),
            service("web", WEB, 80),
            self.pod(
                "web",
                f"echo web; {SERVE}",
                metadata={"labels": WEB},
                volumes=[{"name": "settings", "secret": {"secretName": "settings"}}],
                container={"volumeMounts": [{"name": "settings", "mountPath": "/settings"}]},
            ),
            self.pod("once", "echo once; until [ -e /done ]; do sleep 0.2; done", idle=False),
            self.pod("finished", "echo finished", idle=False),
        ]

    def wait_until_started(self):
        for name in ("web", "once"):
            self.consumer.wait_ready("pod", name, self.here)
        self.consumer.wait_phase("finished", "Succeeded", self.here)
        wait_for(lambda: self.provider.get("service", "web", self.there))

    def pod(self, name, script, **fields):
        return manifests.pod(name, script, runtimeClassName=self.edge.name, **fields)

    def identities(self):
        """What would differ if an object were made again, or a container restarted."""
        found = {"node": self.consumer.get("node", self.edge.name)["metadata"]["uid"]}
        for kind in ("secret", "configmap", "service", "pvc", *LIMITS):
            for each in self.provider.list(kind, self.there):
                found[kind, each["metadata"]["name"]] = each["metadata"]["uid"]
        for cluster, namespace in ((self.consumer, self.here), (self.provider, self.there)):
            for each in cluster.list("endpointslice", namespace, labels=GATEWAY_SLICES):
                found["slice", each["metadata"]["name"]] = each["metadata"]["uid"]
            for name in self.pods:
                pod = cluster.get("pod", name, namespace)
                (container,) = pod["status"]["containerStatuses"]
                found[cluster.context, name] = (
                    *(pod["metadata"]["uid"], pod["metadata"].get("deletionTimestamp")),
                    *(pod["status"]["phase"], container["containerID"], container["restartCount"]),
                )
        return found

    def check_nothing_restarted(self):
        now = self.identities()
        assert {key: now.get(key) for key in self.before} == self.before

    def check_rights_were_handed_over(self):
        """Only the controllers' RoleBindings are left, and each came before the old one went."""
        for cluster, namespace, word in (
            (self.consumer, self.here, ":offloaded:"),
            (self.provider, self.there, ":mapped:"),
        ):

            def earlier(cluster=cluster, namespace=namespace, word=word):
                found = [*cluster.list("role", namespace), *cluster.list("rolebinding", namespace)]
                return [each for each in names(found) if word not in each]

            wait_for(lambda earlier=earlier: earlier() == [])
        self.check_no_right_lapsed()

    def check_no_right_lapsed(self):
        """Replay each change of the RoleBindings: whoever had one has had one ever since."""

        def subjects(bindings):
            return {subject["name"] for each in bindings.values() for subject in each["subjects"]}

        for cluster, path, listed in self.bindings:
            bindings = {each["metadata"]["name"]: each for each in listed["items"]}
            bound, version = subjects(bindings), listed["metadata"]["resourceVersion"]
            watch = f"{path}?watch=true&resourceVersion={version}&timeoutSeconds=2"
            for event in map(json.loads, cluster.request("GET", watch, b"").splitlines()):
                name = event["object"]["metadata"]["name"]
                bindings[name] = event["object"]
                if event["type"] == "DELETED":
                    del bindings[name]
                assert bound <= subjects(bindings), f"{name} went before its successor came"
            assert bindings.keys() == names(cluster.request("GET", path)["items"])

    def check_all_follows(self):
        """Changes reach the provider, streams work, a new pod runs, and nothing has restarted."""
        self.port += 1
        text, ports = str(self.port), [{"port": self.port, "targetPort": 8080}]
        self.consumer.patch("secret", "settings", {"stringData": {"port": text}}, self.here)
        self.consumer.patch("service", "web", {"spec": {"ports": ports}}, self.here)
        self.consumer.patch("pod", "web", {"metadata": {"labels": {"port": text}}}, self.here)
        new = f"new-{text}"
        self.consumer.apply(self.pod(new, "echo new", idle=False), namespace=self.here)

        def copy(kind, name):
            return self.provider.get(kind, name, self.there)

        wait_for(lambda: copy("pod", "web")["metadata"]["labels"]["port"] == text)
        wait_for(lambda: copy("service", "web")["spec"]["ports"][0]["port"] == self.port)
        encoded = base64.b64encode(text.encode()).decode()
        wait_for(lambda: copy("secret", "settings")["data"]["port"] == encoded)
        for name in Workloads.pods:
            assert wait_for(lambda name=name: self.edge.kubectl("logs", name)) == f"{name}\n"
        assert self.edge.kubectl("exec", "--stdin", "web", "--", "cat", input=text) == text
        self.consumer.wait_phase(new, "Succeeded", self.here)
        self.check_nothing_restarted()

    def check_it_is_as_a_new_peering(self):
        """The pods outlast an outage, a budget follows, and `vk doctor` finds no fault."""
        spec = {"minAvailable": 1, "selector": {"matchLabels": WEB}}
        budget = resource("policy/v1", "PodDisruptionBudget", "web", self.here, spec=spec)
        self.consumer.apply(budget)
        for name in ("web", "once"):
            wait_for(lambda name=name: stays_bound(self.consumer.get("pod", name, self.here)))
        wait_for(lambda: self.provider.list("poddisruptionbudget", self.there))
        wait_for(lambda: doctor.healthy(self.edge.lab, self.edge.name))
        status = doctor.status(self.edge.lab, self.edge.name)
        assert (status["ready"], status["problems"]) == (True, [])
        self.check_nothing_restarted()

    def check_they_finish_and_can_be_deleted(self):
        # The container may end before the command does, so its exit status says nothing.
        self.consumer.try_kubectl("--namespace", self.here, "exec", "once", "--", "touch", "/done")
        self.consumer.wait_phase("once", "Succeeded", self.here)
        assert self.identities()["provider", "once"][0] == self.before["provider", "once"][0]

        for kind in ("service", "pod"):
            for name in names(self.consumer.list(kind, self.here)):
                self.consumer.delete(kind, name, self.here)
        wait_for(lambda: not self.consumer.list("pod", self.here))
        for kind in ("pod", "service", "secret"):
            wait_for(lambda kind=kind: not self.provider.list(kind, self.there), f"no {kind}")


class EveryFeature(Workloads):
    """Also the pod `near` in the consumer, and `far`, which has data on a volume.

    Each has a Service, and keeps a record of its attempts to reach the other's.
    """

    pods = (*Workloads.pods, "far")

    def manifests(self):
        def script(server):
            attempt = f"timeout 5 wget -qO- {server} 2>/dev/null || echo failed"
            return f"{SERVE}; while sleep 0.5; do {attempt}; done >>/answers &"

        def labelled(name):
            return {"labels": {"app": name}}

        far = f"echo precious >/data/file; {script('near')}\ntrue"
        return [
            *super().manifests(),
            *(service(name, {"app": name}, 80) for name in ("near", "far")),
            claim("data", self.edge.name),
            self.pod("far", far, metadata=labelled("far"), **using("data")),
            manifests.pod("near", f"{script('far')}\ntrue", metadata=labelled("near")),
        ]

    def wait_until_started(self):
        super().wait_until_started()
        self.answers()

    def answers(self):
        """Wait until each pod reaches the other. Return what both have heard since last asked."""
        heard = []
        ends = (
            (self.consumer, self.here, "near", "far"),
            (self.provider, self.there, "far", "near"),
        )
        for cluster, namespace, client, server in ends:
            shell = ("--namespace", namespace, "exec", client, "--", "sh", "-c")

            def is_answered(cluster=cluster, shell=shell, server=server):
                lines = cluster.kubectl(*shell, "cat /answers; : >/answers").split()
                heard.extend(lines)
                return lines[-1:] == [server]

            wait_for(is_answered, f"{client} to reach {server}")
        return heard

    def check_all_follows(self):
        super().check_all_follows()
        self.answers()
        assert Disks(self.edge).read("data") == ["precious"]
        path = self.consumer.path("pod", None, self.here) + "?dryRun=All"
        placed = self.consumer.request("POST", path, manifests.pod("placed"))
        assert "vk/virtual-node" in [each.get("key") for each in placed["spec"]["tolerations"]]

    def check_no_earlier_right_is_left(self, name, home):
        """`name` and `home` are the peering's name and its release's namespace in the provider."""
        self.check_rights_were_handed_over()
        for secret in (f"vk-{name}-token", f"vk-{name}-link-token"):
            self.provider.wait_gone("secret", secret, home)
        own = f"vk-{self.edge.name}"
        for secret in (f"{own}-provider", f"{own}-link"):
            data = secret_data(self.consumer, secret, self.edge.home)
            kubeconfig = json.loads(data["kubeconfig"])
            claims = kubeconfig["users"][0]["user"]["token"].split(".")[1]
            assert "exp" in json.loads(base64.urlsafe_b64decode(f"{claims}=="))
        self.check_nothing_restarted()
