"""One of the lab's clusters: a datastore, servers, controllers and nodes."""

import json
import secrets
import shutil
from contextlib import suppress

from tests.lab import datastore, metrics_server, policies, storage, tools
from tests.lab.api import Api
from tests.lab.manifests import resource, unique
from tests.lab.network import OBSERVER, PODS, PODS_APART, Host, block_range, host_port
from tests.lab.node import Node
from tests.lab.pki import Authority, Pair, new_key, write_kubeconfig
from tests.lab.server import API_PORT, Server, flags

# etcd and the address that the cluster's own parts use lie outside its block, so no cut hits them.
BACKSTAGE = 100


class Cluster(Api):
    def __init__(self, lab, name, block):
        super().__init__(lab, lab.kubeconfig, name, OBSERVER.name)
        self.name, self.block = name, block
        self.sandbox, self.network, self.options = lab.sandbox, lab.network, lab.options
        consumer, options = name == "consumer", lab.options
        self.distro = options.distro if consumer else "kubernetes"
        self.version = options.kube if consumer else options.provider_kube or options.kube
        self.pod_security = None if consumer else options.provider_pod_security
        self.family = self.network.families[0]
        self.bin = tools.kubernetes(self.version)
        self.folder = lab.folder / name
        self.server_ca = Authority.at(self.folder / "pki/server-ca")
        self.client_ca = Authority.at(self.folder / "pki/client-ca")
        self.request_header_ca = Authority.at(self.folder / "pki/request-header-ca")
        self.admin = Pair.at(self.folder / "pki/admin")
        self.token_key = self.folder / "pki/service-accounts.key"
        self.addresses = [block_range(block, 4), block_range(block, 6)]
        self.vip_host = Host("vip", block, 200)
        self.vip = self.vip_host.ip(self.family)
        self.control_host = Host("control", BACKSTAGE + block, 1)
        self._etcd = Host(f"{name}-etcd", BACKSTAGE + block, 2)
        self.datastore = datastore.KINDS[options.datastore](self.sandbox, self._etcd, options)
        self.etcd_url = self.datastore.url
        self.pod_ranges = PODS_APART if options.ranges == "apart" and not consumer else PODS
        self.nodes = [Node(self, index) for index in range(options.nodes)]
        self.node = self.nodes[0]
        self.daemons = [self._etcd.name, f"{name}-controllers", f"{name}-scheduler"]
        self._servers = {}

    def __repr__(self):
        return f"<Cluster {self.name}>"

    @property
    def servers(self):
        """Oldest first, stopped ones included."""
        return [
            server for server in self._all_servers() if not (server.folder / "removed").exists()
        ]

    @property
    def vip_holder(self):
        return self._holder(self.vip_host)

    @property
    def join_password(self):
        return (self.folder / "pki/password").read_text()

    def add_server(self, wait=True):
        server = self._server(len(self._all_servers()) + 1)
        server.create()
        self.lab.write_kubeconfig()
        server.start(wait)
        return server

    def replace_server(self, server, clean=True):
        """Remove a server and start another at a new address."""
        server.remove(clean)
        return self.add_server()

    def move_vip(self, server):
        self._move(self.vip_host, server)

    def fail_over(self):
        """Keep the floating addresses on a server that is up."""
        up = [server for server in self.servers if server.is_up]
        for floating in (self.control_host, self.vip_host):
            if self._holder(floating) not in up:
                self._move(floating, up[0] if up else None)

    def node_of(self, pod):
        return next(node for node in self.nodes if node.name == pod["spec"]["nodeName"])

    def load_image(self, archive):
        for node in self.nodes:
            node.load_image(archive)

    def start_metrics_server(self):
        metrics_server.start(self)

    def start_local_path(self):
        storage.start_local_path(self)

    def revision(self):
        """The datastore's count of writes, from which resourceVersions come."""
        return int(self.request("GET", "/api/v1/namespaces?limit=1")["metadata"]["resourceVersion"])

    def advance_revision(self, target):
        """Write until the revision is `target` or more, as a busy cluster would in time."""
        while True:
            filler = resource("v1", "ConfigMap", "lab-filler", data={"value": unique("write")})
            written = self.apply(filler, namespace="kube-public")
            if int(written["metadata"]["resourceVersion"]) >= target:
                return

    def snapshot(self):
        """A file with the datastore's contents, for `restore`."""
        file = self.folder / f"{unique('snapshot')}.db"
        self.datastore.save(file)
        return file

    def restore(self, snapshot):
        """Go back to a snapshot, revision and all. Every part restarts, the nodes' pods too."""
        for server in self.servers:
            server.kill()
        self.sandbox.end(f"{self.name}-controllers", f"{self.name}-scheduler")
        self.datastore.restore(snapshot)
        for server in self.servers:
            server.start()
        self._start_controllers()
        for node in self.nodes:
            node.restart()

    def audit_events(self):
        """What the apiservers have recorded, in a lab with `audit=True`."""
        logs = [log.read_text() for log in self.folder.glob("*/audit.log")]
        # What follows the last newline is still being written.
        return [json.loads(line) for log in logs for line in log.split("\n")[:-1]]

    def contexts(self):
        urls = {server.name: server.url for server in self._all_servers()}
        urls = {self.name: self._server(1).url, **urls}
        urls[f"{self.name}-vip"] = f"https://{host_port(self.vip, API_PORT)}"
        return {name: (url, self.server_ca, self.admin) for name, url in urls.items()}

    def write_kubeconfig(self, path, user=None, groups=("system:masters",), *, token=None):
        """A kubeconfig for one of the cluster's own parts. It always leads to a live server."""
        url = f"https://{self.control_host.ip()}:{API_PORT}"
        who = token or self.client_ca.issue(user, groups)
        return write_kubeconfig(path, {"default": (url, self.server_ca, who)})

    def ranges(self, by_family):
        return ",".join(by_family[family] for family in self.network.families)

    def create_keys(self):
        for authority in (self.server_ca, self.client_ca, self.request_header_ca):
            authority.create()
        new_key(self.token_key)
        (self.folder / "pki/password").write_text(secrets.token_hex(16))
        admin = self.client_ca.issue("system:admin", ["system:masters"])
        shutil.move(admin.cert, self.admin.cert)
        shutil.move(admin.key, self.admin.key)
        self.write_kubeconfig(self.folder / "kubeconfig", "lab:tests")

    def boot(self, servers, images):
        self.network.add(self._etcd)
        self.datastore.start()
        for node in self.nodes:
            node.create()
        first = self.add_server(wait=False)
        for image in images:
            self.load_image(image)
        first.wait_until_ready()
        # Apiservers that start together on an empty etcd race to fill it.
        others = [self.add_server(wait=False) for _ in range(servers - 1)]
        self._start_controllers()
        self.node.join()
        for server in others:
            server.wait_until_ready()
        self.node.wait_until_ready()
        for node in self.nodes[1:]:  # In turn, so that each is given the podCIDR that it uses.
            node.join()
            node.wait_until_ready()
        if self.options.policies:
            policies.enforce(self)
        self.create_namespace("default")
        if self.name == "provider":
            storage.start(self)
        if self.distro != "kubernetes":
            marks = {"annotations": {f"{self.distro}.io/node-args": '["server"]'}}
            self.patch("node", self.node.name, {"metadata": marks})

    def _start_controllers(self):
        signers = {
            "kube_apiserver_client": self.client_ca,
            "kubelet_client": self.client_ca,
            "kubelet_serving": self.server_ca,
            "legacy_unknown": self.server_ca,
        }
        settings = flags(
            root_ca_file=self.server_ca.cert,
            service_account_private_key_file=self.token_key,
            allocate_node_cidrs=True,
            cluster_cidr=self.ranges(self.pod_ranges),
            flex_volume_plugin_dir=self.folder / "volume-plugins",
            **{f"cluster_signing_{name}_cert_file": ca.cert for name, ca in signers.items()},
            **{f"cluster_signing_{name}_key_file": ca.key for name, ca in signers.items()},
        )
        if seconds := self.options.certificate_seconds:
            settings += flags(cluster_signing_duration=f"{seconds}s")
        self._start_controller("controllers", "kube-controller-manager", settings)
        self._start_controller("scheduler", "kube-scheduler", [])

    def _start_controller(self, name, program, settings):
        kubeconfig = self.write_kubeconfig(self.folder / f"{name}.kubeconfig", f"system:{program}")
        common = flags(kubeconfig=kubeconfig, leader_elect=False, secure_port=0)
        common += flags(kube_api_qps=200, kube_api_burst=400)
        command = [self.bin / program, *common, *settings]
        self.sandbox.spawn(f"{self.name}-{name}", self._etcd.name, *command)

    def _server(self, number):
        if number not in self._servers:
            self._servers[number] = Server(self, number)
        return self._servers[number]

    def _all_servers(self):
        count = len(list(self.folder.glob(f"{self.name}-[0-9]*")))
        return [self._server(number) for number in range(1, count + 1)]

    def _holder(self, floating):
        with suppress(FileNotFoundError, ValueError):
            return self._server(int((self.folder / f"{floating.name}.holder").read_text()))
        return None

    def _move(self, floating, server):
        holder = self._holder(floating)
        if holder != server:
            self.network.move(floating, holder and holder.host, server and server.host)
            (self.folder / f"{floating.name}.holder").write_text(str(server and server.number))
            if floating == self.control_host and holder:
                # Or the kubelet's and controllers' watches would stay deaf for half a minute.
                for host in (*(node.host for node in self.nodes), self._etcd, OBSERVER):
                    self.network.reset_connections(host, floating)

    def _direct_access(self):
        return self.folder / "kubeconfig", "default"

    def _command(self, arguments):
        live = next((server.name for server in self.servers if server.is_up), self.name)
        return ["kubectl", f"--kubeconfig={self.kubeconfig}", f"--context={live}", *arguments]

    def try_kubectl(self, *arguments, host="workstation", **keywords):
        return super().try_kubectl(*arguments, host=host, **keywords)

    def start_kubectl(self, *arguments, host="workstation", **keywords):
        return super().start_kubectl(*arguments, host=host, **keywords)
