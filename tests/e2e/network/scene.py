"""A peering with --network, and the pods and Services that its tests share.

In the offloaded namespace, the pod `near` runs in the consumer, and `far` and `far-2` in the
provider. The Services `near` and `far` select one each, and `web` all three. `near` and `far` are
members of the headless Service `peers`.

The consumer's namespace `other` is not offloaded. Of its Services `exposed` and `private`, the
first is given to --expose. In the provider, the pod `tenant` is somebody else's, in a namespace
with the same name as the offloaded one.
"""

import http.client
import json
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path

from prometheus_client.parser import text_string_to_metric_families

from tests.e2e.network.program import TALK_PORT, TIMEOUT
from tests.e2e.peering.support import Installed, secret_data
from tests.lab import Api, apps, manifests, unique, wait_for
from tests.lab.manifests import condition, resource

PROGRAM = ["python", "/code/program.py"]
GATEWAY_SLICES = "endpointslice.kubernetes.io/managed-by=gateway.vk"
HTTP = {"name": "http", "port": 80, "targetPort": "http"}
TALK = [
    {"name": "talk", "port": TALK_PORT},
    {"name": "datagrams", "port": TALK_PORT, "protocol": "UDP"},
]
REFUSED = {"ConnectionRefusedError", "ConnectionResetError", "ConnectionAbortedError"}


def service(name, selector, *ports, **spec):
    spec = {"selector": selector, "ports": list(ports or [HTTP])} | spec
    return resource("v1", "Service", name, spec={"ipFamilyPolicy": "PreferDualStack"} | spec)


def by_hand(name, address, port=8000, entry=None, **fields):
    """A Service with no selector, and a slice that gives it this endpoint."""
    endpoints, ports = [{"addresses": [address]} | (entry or {})], [{"name": "http", "port": port}]
    fields = {"addressType": "IPv4", "endpoints": endpoints, "ports": ports} | fields
    made = resource("discovery.k8s.io/v1", "EndpointSlice", name, **fields)
    made["metadata"]["labels"] = {"kubernetes.io/service-name": name}
    return service(name, None, HTTP, ipFamilies=["IPv4"]), made


def web_pod(name, labels, container=None, **spec):
    """A light pod that answers HTTP with its name, on the port `http`."""
    main = {
        "ports": [{"name": "http", "containerPort": 8000}],
        "readinessProbe": {"tcpSocket": {"port": 8000}, "periodSeconds": 1, "timeoutSeconds": 10},
    }
    script = "hostname >/tmp/index.html; httpd -p 8000 -h /tmp"
    metadata = {"labels": labels}
    return manifests.pod(
        name, script, container=main | (container or {}), metadata=metadata, **spec
    )


def app_pod(name, command, labels, container=None, **spec):
    main = {"image": apps.IMAGE, "command": command} | (container or {})
    return manifests.pod(name, container=main, metadata={"labels": labels}, **spec)


def controller(kind, pod, replicas, **spec):
    """A Deployment or a StatefulSet of pods like this one."""
    labels = pod["metadata"]["labels"]
    template = {"metadata": {"labels": labels}, "spec": pod["spec"]}
    spec |= {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template}
    return resource("apps/v1", kind, pod["metadata"]["name"], spec=spec)


def program_pod(name, labels, http_port=8000, **spec):
    container = {
        "ports": [
            {"name": "http", "containerPort": http_port},
            *({"containerPort": TALK_PORT, "protocol": each} for each in ("TCP", "UDP")),
        ],
        "volumeMounts": [{"name": "code", "mountPath": "/code"}],
    }
    volumes = [{"name": "code", "configMap": {"name": "program"}}]
    command = [*PROGRAM, "serve", f"[{http_port}]"]
    return app_pod(name, command, {"pod": name} | labels, container, volumes=volumes, **spec)


@dataclass
class Shell:
    """Runs commands in a pod, through the cluster that holds it, so also during a cut."""

    cluster: Api
    namespace: str
    name: str

    @property
    def addresses(self):
        pod = self.cluster.get("pod", self.name, self.namespace)
        return [each["ip"] for each in pod["status"]["podIPs"]]

    def _exec(self, *command):
        return ["--namespace", self.namespace, "exec", "--stdin", self.name, "--", *command]

    def sh(self, script):
        return self.cluster.kubectl(*self._exec("sh", "-ec", script)).strip()

    def call(self, function, *arguments):
        """The result of that function of program.py."""
        command = self._exec(*PROGRAM, function, json.dumps(arguments))
        return json.loads(self.cluster.kubectl(*command, timeout=240))

    @contextmanager
    def calling(self, function, *arguments):
        """Start a function that waits for the test. Yields what ends it and gives its result."""
        command = self._exec(*PROGRAM, function, json.dumps(arguments))
        with self.cluster.start_kubectl(*command) as process:

            def finish():
                output, errors = process.communicate(timeout=240)
                assert process.returncode == 0, errors.decode()
                return json.loads(output)

            assert process.stdout.raw.read(1) == b"\n", process.stderr.read().decode()
            yield finish

    def get(self, host, port=80, count=1, path="/", timeout=TIMEOUT):
        """How often each pod answered, and each error came."""
        return self.call("get", host, port, count, path, timeout)

    def reaches(self, host, *pods, port=80):
        """Wait until just these pods answer there."""
        __tracebackhide__ = True

        def check():
            seen = self.get(host, port, count=15 * len(pods), timeout=3)
            assert seen.keys() == set(pods), seen
            return True

        wait_for(check, f"{self.name} to reach just {pods} at {host}:{port}")

    def is_refused(self, host, port=80):
        """Wait until connections fail, and not by hanging."""
        __tracebackhide__ = True

        def check():
            seen = self.get(host, port, count=3, timeout=2)
            assert seen.keys() <= REFUSED, seen
            return True

        wait_for(check, f"{self.name} to be refused at {host}:{port}")

    def dig(self, question):
        """The data of the answer's records, sorted."""
        return sorted(self.sh(f"dig +short +search {question}").splitlines())

    def rcode(self, question):
        return self.sh(f"dig +time=10 {question}").partition("status: ")[2].partition(",")[0]


class Scene(Installed):
    def __init__(self, lab, *flags, domain="cluster.local", dial_from="consumer", **keywords):
        flags += (f"--dial-from={dial_from}",)
        super().__init__(lab, *flags, **{"replicas": 1, "lingerSeconds": 0} | keywords)
        self.dial_from = dial_from
        apps.load(lab)
        self.domain, self.suffix = domain, f"{self.namespace}.svc.{domain}"
        self.other = self.consumer.create_namespace(unique("other"))
        self.provider.create_namespace(self.namespace)
        self.network_flags = ["--network", f"--expose={self.other}/exposed"]
        self.near = Shell(self.consumer, self.namespace, "near")
        self.far = Shell(self.provider, self.remote_namespace, "far")
        self.far_2 = Shell(self.provider, self.remote_namespace, "far-2")
        self.tenant = Shell(self.provider, self.namespace, "tenant")
        self.offloaded = {"runtimeClassName": self.name}

    def __exit__(self, *error):
        super().__exit__(*error)
        self.consumer.delete("namespace", self.other)
        self.provider.delete("namespace", self.namespace)

    def start(self):
        self.start_local_pods()
        self.peer("--yes", *self.network_flags)
        self.start_offloaded_pods()
        self.settle()
        return self

    def start_local_pods(self):
        source = Path(__file__).with_name("program.py").read_text()
        code = resource("v1", "ConfigMap", "program", data={"program.py": source})
        labels = {"app": "web", "member": "true", "spare": "true"}
        self.apply(
            code,
            program_pod("near", labels, hostname="near", subdomain="peers"),
            service("near", {"pod": "near"}, HTTP, *TALK),
            service("far", {"pod": "far"}, HTTP, *TALK),
            service("web", {"app": "web"}),
            service("peers", {"member": "true"}, {"name": "http", "port": 8000}, clusterIP="None"),
        )
        selector = {"pod": "other"}
        services = [service(name, selector) for name in ("exposed", "private")]
        self.consumer.apply(web_pod("other", selector), *services, namespace=self.other)
        services = [service(name, {"pod": "tenant"}) for name in ("near", "theirs")]
        self.provider.apply(code, program_pod("tenant", {}), *services, namespace=self.namespace)

    def start_offloaded_pods(self):
        labels = {"app": "web", "member": "true"}
        self.apply(
            program_pod("far", labels, hostname="far", subdomain="peers", **self.offloaded),
            program_pod("far-2", {"app": "web"}, http_port=8002, **self.offloaded),
        )
        for name in ("near", "far", "far-2"):
            self.consumer.wait_ready("pod", name, self.namespace, timeout=240)
        self.provider.wait_ready("pod", "tenant", self.namespace)

    def settle(self):
        """Wait until all is well, as it must be when a test ends."""
        wait_for(self.is_linked, "every gateway to be ready and linked")
        for shell in (self.near, self.far):
            shell.reaches("web", "near", "far", "far-2")
        self.near.reaches("far", "far")
        self.far.reaches("near", "near")

    def ends(self, client):
        """The client's shell, and the name of the pod and Service in the other cluster."""
        return getattr(self, client), "far" if client == "near" else "near"

    def apply(self, *objects):
        return self.consumer.apply(*objects, namespace=self.namespace)

    @contextmanager
    def temporary(self, *objects):
        """In the offloaded namespace, for the block."""
        with ExitStack() as stack:
            for each in objects:
                place = each["kind"], each["metadata"]["name"], self.namespace
                stack.callback(self.consumer.delete, *place)
                self.apply(each)
            yield

    def ready(self, name):
        return self.consumer.wait_ready("pod", name, self.namespace)

    def slices(self, name=None):
        """Those that the consumer's gateway has added to any Service, or for kube-proxy to one."""
        of_one = f",kubernetes.io/service-name={name},!service.kubernetes.io/service-proxy-name"
        labels = GATEWAY_SLICES + (of_one if name else "")
        return self.consumer.list("endpointslice", self.namespace, labels=labels)

    def gateways(self, side):
        """The pods, without those that are stopping."""
        labels = f"app.kubernetes.io/component=gateway,vk/gateway={self.name}"
        pods = getattr(self.lab, side).list("pod", self.homes[side], labels=labels)
        return [each for each in pods if "deletionTimestamp" not in each["metadata"]]

    def _page(self, gateway, path):
        with self.lab.inside(gateway["spec"]["nodeName"]):
            connection = http.client.HTTPConnection(gateway["status"]["podIP"], 8080, TIMEOUT)
            try:
                connection.request("GET", path)
                return connection.getresponse().read().decode()
            finally:
                connection.close()

    def gateway_status(self, side, gateway):
        return json.loads(self._page(gateway, "/status"))

    def metric(self, side, name, **labels):
        """Its value in each of that side's gateways, summed over the labels not given."""
        return [
            sum(
                sample.value
                for family in text_string_to_metric_families(self._page(pod, "/metrics"))
                for sample in family.samples
                if sample.name == name and labels.items() <= sample.labels.items()
            )
            for pod in self.gateways(side)
        ]

    def is_linked(self):
        for side in ("consumer", "provider"):
            assert [condition(each).get("status") for each in self.gateways(side)] == ["True"] * 2
        for side in ("consumer", "provider"):
            assert min(self.metric(side, "vk_gateway_links_up")) >= 1
        return True

    def link_keys(self, side):
        return secret_data(getattr(self.lab, side), f"vk-{self.name}-link", self.homes[side])
