"""Real programs that dial or publish a pod's IP, with pods in both clusters.

Each runs where the clusters' pod ranges are apart, and where they are the same. There a pod's own
interface has another address than the one at which the other cluster reaches it.
"""

import json
from pathlib import Path

import pytest

from tests.e2e.network.scene import Shell, service
from tests.e2e.peering.support import Installed
from tests.lab import apps, environment, pod, tools, wait_for
from tests.lab.manifests import resource

pytestmark = [pytest.mark.soak, pytest.mark.timeout(1800)]  # The first run fetches 450 MB.

JOBS = Path(__file__).with_name("jobs")
RBAC = "rbac.authorization.k8s.io"
SECONDS = 240  # These programs import for a long time on a busy machine.
HUB_TOKEN = "a-token-for-this-test"


class Site(Installed):
    """A peering with --pod-ips, whose pods run the programs."""

    def __init__(self, lab):
        flags = "--network", "--pod-ips", "--pod-security=privileged", "--yes"
        super().__init__(lab, *flags, replicas=1, lingerSeconds=0)
        apps.load(lab)

    def apply(self, *objects):
        return self.consumer.apply(*objects, namespace=self.namespace)

    def start(self, name, command, *, files=None, programs=None, offloaded=False, **spec):
        """Run the command in a pod that has `files` in /files. Its name is also `NAME.pods`."""
        volume, container = environment.mount(programs or environment.programs())
        container["volumeMounts"].append({"name": "files", "mountPath": "/files"})
        container |= {"command": command, "workingDir": "/tmp"}
        spec |= {"hostname": name, "subdomain": "pods", "restartPolicy": "Never"}
        spec["volumes"] = [volume, {"name": "files", "configMap": {"name": name}}]
        if offloaded:
            spec["runtimeClassName"] = self.name
        labels = {"pod": name, "named": "true"}
        self.apply(
            resource("v1", "ConfigMap", name, data=files or {}),
            pod(name, container=container, metadata={"labels": labels}, **spec),
        )

    def account(self, name, *verbs):
        """Make a ServiceAccount that may do that to the namespace's pods and events."""
        rules = [{"apiGroups": [""], "resources": ["pods", "events"], "verbs": verbs}]
        role = {"apiGroup": RBAC, "kind": "Role", "name": name}
        subjects = [{"kind": "ServiceAccount", "name": name}]
        self.apply(
            resource("v1", "ServiceAccount", name),
            resource(f"{RBAC}/v1", "Role", name, rules=rules),
            resource(f"{RBAC}/v1", "RoleBinding", name, roleRef=role, subjects=subjects),
        )
        return name

    def address(self, name):
        return self.consumer.wait_ready("pod", name, self.namespace)["status"]["podIP"]

    def own_address(self, name):
        """The address on an offloaded pod's interface."""
        return self.provider.get("pod", name, self.remote_namespace)["status"]["podIP"]

    def outcome(self, *names):
        """Wait until one of these pods ends. Returns its phase and its log."""

        def ended():
            for name in names:
                phase = self.consumer.get("pod", name, self.namespace)["status"]["phase"]
                if phase in ("Succeeded", "Failed"):
                    return phase, self.kubectl("logs", name)
            return None

        return wait_for(ended, f"{' or '.join(names)} to end", timeout=SECONDS)

    def curl(self, name, arguments):
        """What curl prints in that pod of the consumer."""
        return Shell(self.consumer, self.namespace, name).sh(f"curl -sSf {arguments}")


@pytest.fixture(scope="module", params=["apart", "same"])
def ranges(request):
    return request.param


@pytest.fixture(scope="module")
def lab(new_lab, ranges):
    with new_lab(ranges=ranges) as lab:
        yield lab


@pytest.fixture(scope="module")
def peered(lab):
    """It ends with its lab."""
    site = Site(lab)
    site.peer()
    site.apply(service("pods", {"named": "true"}, clusterIP="None"))
    return site


@pytest.fixture
def site(peered):
    """The peering with no pods. A failed test shows the logs of its own."""
    yield peered
    for each in peered.consumer.list("pod", peered.namespace):
        name = each["metadata"]["name"]
        log = peered.consumer.try_kubectl("logs", "-n", peered.namespace, "--tail=40", name)
        print(f"--- {name} at {each['status'].get('podIP')}\n{log.stdout}{log.stderr}")
    peered.kubectl("delete", "pods", "--all")


def job(name):
    return {name: (JOBS / name).read_text()}


def test_prometheus_scrapes_offloaded_pods_that_it_discovers(site):
    script = """echo "served_by{name=\\"$(hostname)\\"} 1" >/tmp/metrics; httpd -p 9100 -h /tmp"""
    target = {"container": {"ports": [{"name": "metrics", "containerPort": 9100}]}}
    site.apply(
        pod("near", script, **target),
        *(pod(name, script, runtimeClassName=site.name, **target) for name in ("far", "far-2")),
    )
    port_name, pod_name = (
        [f"__meta_kubernetes_pod_{label}"] for label in ("container_port_name", "name")
    )
    scrape = {
        "job_name": "pods",
        "scrape_interval": "2s",
        "kubernetes_sd_configs": [{"role": "pod", "namespaces": {"names": [site.namespace]}}],
        "relabel_configs": [
            {"source_labels": port_name, "regex": "metrics", "action": "keep"},
            {"source_labels": pod_name, "target_label": "pod"},
        ],
    }
    site.start(
        "prometheus",
        ["prometheus", "--config.file=/files/config.json"],
        files={"config.json": json.dumps({"scrape_configs": [scrape]})},
        programs=tools.prometheus().parent,
        serviceAccountName=site.account("prometheus", "list", "watch"),
    )
    wanted = {(name, name, f"{site.address(name)}:9100") for name in ("near", "far", "far-2")}

    def has_each_sample_under_its_own_pod():
        answer = json.loads(site.curl("prometheus", "127.0.0.1:9090/api/v1/query?query=served_by"))
        series = [each["metric"] for each in answer["data"]["result"]]
        assert {(each["name"], each["pod"], each["instance"]) for each in series} == wanted
        return True

    wait_for(has_each_sample_under_its_own_pod)


def shuffle(site, worker_flags=lambda name: ()):
    """Run a scheduler and the worker `near` in the consumer, and `far` in the provider."""
    scheduler = "tcp://scheduler.pods:8786"
    site.start("scheduler", ["dask", "scheduler", "--no-dashboard"])
    site.address("scheduler")
    for name in ("near", "far"):
        command = ["dask", "worker", scheduler, "--nthreads=1", *worker_flags(name)]
        site.start(name, command, offloaded=name == "far")
    site.start("client", ["python", "/files/shuffle.py", scheduler], files=job("shuffle.py"))
    return site.outcome("client")


def test_dask_shuffles_with_its_defaults_only_if_the_ranges_are_apart(site, ranges):
    phase, log = shuffle(site)
    if ranges == "same":
        assert phase == "Failed"
        assert f"Timed out trying to connect to tcp://{site.own_address('far')}:" in log
        return
    assert phase == "Succeeded"
    result = json.loads(log.splitlines()[-1])
    assert result["correct"]
    for name in ("near", "far"):
        assert result["workers"][name].startswith(f"tcp://{site.address(name)}:")


def test_dask_shuffles_if_each_worker_publishes_a_cluster_ip(site):
    """A name will not do: the scheduler resolves it, and then does not know the worker by it."""
    workers = {}
    for name in ("near", "far"):
        made = site.apply(service(name, {"pod": name}, {"port": 9000}))
        workers[name] = f"tcp://{made['spec']['clusterIP']}:9000"

    def flags(name):
        return "--listen-address=tcp://0.0.0.0:9000", f"--contact-address={workers[name]}"

    phase, log = shuffle(site, flags)
    assert phase == "Succeeded"
    assert json.loads(log.splitlines()[-1]) == {"correct": True, "workers": workers}


def test_gloo_reduces_with_a_rank_on_each_side_only_if_the_ranges_are_apart(site, ranges):
    names, addresses = ("rank-0", "rank-1"), []
    for rank, name in enumerate(names):
        flags = "--nnodes=2", f"--node-rank={rank}", "--master-addr=rank-0.pods"
        command = ["torchrun", *flags, "/files/all_reduce.py"]
        site.start(name, command, files=job("all_reduce.py"), offloaded=rank == 1)
        addresses.append(site.address(name))
    if ranges == "same":
        # One rank dials the address on the other's interface, while the other waits for it.
        phase, log = site.outcome(*names)
        assert phase == "Failed"
        interfaces = addresses[0], site.own_address("rank-1")
        assert any(f"remote=[{each}]" in log for each in interfaces), log
        return
    for phase, log in map(site.outcome, names):
        assert phase == "Succeeded"
        assert "sums: [3.0]" in log


def test_jupyterhub_reaches_a_server_that_it_spawned_on_the_node(site):
    volume, container = environment.mount(environment.programs())
    scopes = ["admin:users", "admin:servers", "access:servers", "proxy"]
    config = {
        "JupyterHub": {
            "authenticator_class": "null",
            "spawner_class": "kubespawner.KubeSpawner",
            "hub_ip": "0.0.0.0",
            "hub_connect_ip": "hub.pods",
            "services": [{"name": "test", "api_token": HUB_TOKEN}],
            "load_roles": [{"name": "test", "services": ["test"], "scopes": scopes}],
        },
        "KubeSpawner": {
            "extra_pod_config": {"runtimeClassName": site.name},
            "pod_name_template": "jupyter-{username}",
            "image": container["image"],
            "environment": {each["name"]: each["value"] for each in container["env"]},
            "volumes": [volume],
            "volume_mounts": container["volumeMounts"],
            "cmd": ["jupyterhub-singleuser", "--allow-root"],
            "http_timeout": SECONDS,
        },
    }
    site.start(
        "hub",
        ["jupyterhub", "--config=/files/hub.json"],
        files={"hub.json": json.dumps(config)},
        serviceAccountName=site.account("hub", "get", "list", "watch", "create", "delete"),
    )

    def ask(path, method="GET"):
        """Send a request to the hub's proxy, as a browser does."""
        header = f"'Authorization: token {HUB_TOKEN}'"
        answer = site.curl("hub", f"-X {method} -H {header} 127.0.0.1:8000{path}")
        return json.loads(answer or "null")

    wait_for(lambda: ask("/hub/api/proxy"), "the hub to start", timeout=SECONDS, interval=2)
    ask("/hub/api/users/ada", "POST")
    ask("/hub/api/users/ada/server", "POST")
    wait_for(lambda: ask("/hub/api/users/ada")["server"], "the server", timeout=SECONDS, interval=2)
    assert site.copy_uid("jupyter-ada")
    target = ask("/hub/api/proxy")["/user/ada/"]["target"]
    assert target == f"http://{site.address('jupyter-ada')}:8888"
    assert ask("/user/ada/api/status")["kernels"] == 0
