"""A peering that is installed with the chart alone."""

from tests.e2e.peering.support import PEER_SECONDS, Installed, names
from tests.lab import pod, tools, wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json


class Charted(Installed):
    """By default, neither its releases nor their namespaces are named as `vk peer` would."""

    def __init__(self, lab, major, name=None, home=None):
        super().__init__(lab)
        self.program, self.name = tools.helm(major), name or self.name
        self.remote_namespace = f"{self.namespace}-{self.name}"
        self.homes = dict.fromkeys(self.homes, home or f"gitops-{self.name}")
        self.plain = {"image": self.image, "offload": [self.namespace]}
        self.plain |= {"remoteServer": lab.provider.servers[0].url}
        self.plain |= {"replicas": 1, "lingerSeconds": 0, "gateway": {"replicas": 1}}
        write_json(
            self.values, self.plain | {"name": self.name, "networkPolicy": {"enabled": True}}
        )

    def __exit__(self, *error):
        self.unpeer("--force", "--delete-volumes", "--timeout=1", check=False)
        self.consumer.delete("namespace", self.namespace)
        for cluster in (self.consumer, self.provider):
            cluster.delete("namespace", self.home)

    def every_feature(self):
        return self.plain | {"network": True, "volumes": True, "place": {self.namespace: "always"}}

    def helm(self, side, *arguments):
        place = (f"--kube-context={side}", f"--namespace={self.home}")
        return self.lab.run(self.program, *arguments, *place, timeout=PEER_SECONDS)

    def install(self, side, *flags):
        chart = ("link", "charts/vk", f"--values={self.values}", f"--set=side={side}")
        return self.helm(side, "upgrade", "--install", "--create-namespace", *chart, *flags)

    def copy_join(self):
        name = f"vk-{self.name}-join"
        data = wait_for(lambda: self.provider.get("secret", name, self.home)["data"])
        self.consumer.apply(resource("v1", "Namespace", self.home))
        self.consumer.apply(resource("v1", "Secret", name, self.home, data=data))

    def enrolment_rights(self):
        bindings = self.consumer.list("clusterrolebinding", labels=f"vk/peering={self.name}")
        return [name for name in names(bindings) if "enrol" in name]


def check_every_feature(edge):
    """An unchanged pod is placed, writes to a claim, and is read back through its Service."""
    consumer, namespace = edge.consumer, edge.namespace
    consumer.wait_ready("node", edge.name)
    claim = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": "1Mi"}}}
    service = {"selector": {"app": "web"}, "ports": [{"port": 8000}]}
    consumer.apply(
        resource(
            "v1", "PersistentVolumeClaim", "data", spec=claim | {"storageClassName": edge.name}
        ),
        resource("v1", "Service", "web", spec=service),
        namespace=namespace,
    )
    web = pod(
        "web",
        "echo hello | tee /data/index.html; httpd -p 8000 -h /data",
        metadata={"labels": {"app": "web"}},
        container={"volumeMounts": [{"name": "data", "mountPath": "/data"}]},
        volumes=[{"name": "data", "persistentVolumeClaim": {"claimName": "data"}}],
    )
    wait_for(lambda: consumer.create(web, namespace))  # Refused until the webhook answers.
    consumer.apply(pod(edge.namespace))
    try:
        assert consumer.wait_ready("pod", "web", namespace)["spec"]["nodeName"] == edge.name
        edge.check_streams("web")
        fetch = ("timeout", "5", "wget", "-qO-", f"http://web.{namespace}.svc.cluster.local:8000")
        assert wait_for(lambda: consumer.kubectl("exec", namespace, "--", *fetch)) == "hello\n"
    finally:
        consumer.delete("pod", namespace)
