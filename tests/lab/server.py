"""One server of a cluster: a real apiserver and, on k3s and RKE2, the stand-in supervisor."""

import json
import signal
import socket
import subprocess
import sys
from contextlib import contextmanager
from functools import cache

from tests.lab.api import Api
from tests.lab.network import OBSERVER, SERVICES, Host, host_port
from tests.lab.pki import write_json, write_kubeconfig

API_PORT = 6443
SUPERVISOR_PORTS = {"k3s": API_PORT, "rke2": 9345}
VERSION_SUFFIXES = {"k3s": "+k3s1", "rke2": "+rke2r1"}
# k3s serves the API through its supervisor. An apiserver advertises the port that it listens on,
# so it gives way by address.
BEHIND_SUPERVISOR = "127.0.0.2"
SERVICE_NAMES = ("kubernetes", "kubernetes.default", "kubernetes.default.svc")


def flags(**values):
    return [f"--{name.replace('_', '-')}={value}" for name, value in values.items()]


@cache
def exact_version(folder):
    return subprocess.check_output([folder / "kube-apiserver", "--version"], text=True).split()[1]


class Server(Api):
    """Also an `Api` that goes through this server alone, from a host that is never cut off."""

    def __init__(self, cluster, number):
        self.cluster = cluster
        self.sandbox = cluster.sandbox
        self.number = number
        self.name = f"{cluster.name}-{number}"
        self.host = Host(self.name, cluster.block, 10 + number)
        self.ip = self.host.ip(cluster.family)
        self.url = f"https://{host_port(self.ip, API_PORT)}"
        self.supervisor_port = SUPERVISOR_PORTS.get(cluster.distro)
        self.folder = cluster.folder / self.name
        self._apiserver = f"{self.name}-apiserver"
        self._supervisor = f"{self.name}-supervisor"
        self.daemons = [self._apiserver] + ([self._supervisor] if self.supervisor_port else [])
        super().__init__(cluster.lab, self.folder / "kubeconfig", self.name, OBSERVER.name)

    def __repr__(self):
        return f"<Server {self.name} at {self.ip}>"

    @property
    def addresses(self):
        floating = self.cluster.vip_host.addresses if self.cluster.vip_holder == self else []
        return self.host.addresses + floating

    @property
    def is_up(self):
        return (self.folder / "up").exists()

    def sessions(self):
        """The names of the nodes that hold a tunnel to this server, once for each tunnel."""
        with socket.socket(socket.AF_UNIX) as peer:
            peer.settimeout(30)
            peer.connect(str(self.folder / "sessions.sock"))
            with peer.makefile() as answer:
                return json.load(answer)

    def supervisor_log(self):
        return self.sandbox.log(self._supervisor)

    def create(self):
        cluster = self.cluster
        access = (self.url, cluster.server_ca, cluster.admin)
        write_kubeconfig(self.kubeconfig, {self.name: access})
        cluster.network.add(self.host)
        cluster.network.route_through(self.host, cluster.node)
        cluster.network.route_others(self.host, cluster.node)
        for node in cluster.nodes[1:]:
            cluster.network.route_pods(self.host, node)
        # The supervisor listens on the floating address before it arrives.
        there = f"ip netns exec {self.name}"
        self.sandbox.shell(
            f"echo 1 | {there} tee /proc/sys/net/ipv{cluster.family}/ip_nonlocal_bind"
        )
        if cluster.distro == "k3s":
            # The cluster's own parts skip the stand-in, which would only slow them.
            rule = f"ip daddr {cluster.control_host.ip()} dnat to {BEHIND_SUPERVISOR}"
            self.sandbox.shell(f"echo 1 | {there} tee /proc/sys/net/ipv4/conf/all/route_localnet")
            self.sandbox.shell(
                f"{there} nft -f -",
                f"table ip lab {{ chain in {{ type nat hook prerouting priority 0; {rule}; }}; }}",
            )

    def start(self, wait=True):
        cluster = self.cluster
        hosts = [*self.host.addresses, *cluster.vip_host.addresses, cluster.control_host.ip()]
        hosts += ["127.0.0.1", "::1", "localhost", BEHIND_SUPERVISOR, "10.43.0.1", "fd43::1"]
        hosts += [*SERVICE_NAMES, "kubernetes.default.svc.cluster.local"]
        serving = cluster.server_ca.issue(self.name, hosts=hosts)
        command = [cluster.bin / "kube-apiserver", *self._flags(serving)]
        self.sandbox.spawn(self._apiserver, self.name, *command)
        if self.supervisor_port:
            settings = write_json(self.folder / "supervisor.json", self._settings(serving))
            command = [sys.executable, "-m", "tests.lab.supervisor", settings]
            self.sandbox.spawn(self._supervisor, self.name, *command)
        if wait:
            self.wait_until_ready()

    def wait_until_ready(self):
        def ready():
            self.request("GET", "/readyz")
            return not self.supervisor_port or self.sessions() is not None

        self.sandbox.wait_for(ready, f"{self.name} to be ready", *self.daemons)
        self._set_up(True)

    def stop(self):
        """Shut down cleanly: the server takes itself out of `default/kubernetes`."""
        self._set_up(False)
        self.sandbox.end(self._apiserver, number=signal.SIGTERM)
        self.sandbox.end(*self.daemons)

    def kill(self):
        """SIGKILL: the address stays in `default/kubernetes` until its lease runs out."""
        self.sandbox.end(*self.daemons)
        self._set_up(False)

    def restart(self):
        self.kill()
        self.start()

    @contextmanager
    def frozen(self):
        """SIGSTOP: connections are accepted and stay open, and nothing answers."""
        for name in self.daemons:
            self.sandbox.send(name, signal.SIGSTOP)
        self._set_up(False)
        try:
            yield
        finally:
            for name in self.daemons:
                self.sandbox.send(name, signal.SIGCONT)
            self._set_up(self._apiserver in self.sandbox.running())

    def remove(self, clean=True):
        """Take the machine away for good: nothing answers at its address any more."""
        self.stop() if clean else self.kill()
        self.cluster.network.remove(self.host)
        (self.folder / "removed").touch()

    def _set_up(self, up):
        marker = self.folder / "up"
        marker.touch() if up else marker.unlink(missing_ok=True)
        self.cluster.fail_over()

    def _settings(self, serving):
        cluster = self.cluster
        return {
            "distro": cluster.distro,
            "listen": [self.ip, cluster.vip, "127.0.0.1"],
            "port": self.supervisor_port,
            "apiserver": BEHIND_SUPERVISOR,
            "loopback": "::1" if cluster.family == 6 else "127.0.0.1",
            "egress": cluster.options.egress,
            "real_nodes": [node.name for node in cluster.nodes],
            "password": cluster.join_password,
            "pki": cluster.folder / "pki",
            "known_authorities": [each.cert for each in cluster.lab.authorities],
            "cert": serving.cert,
            "key": serving.key,
            "sessions": self.folder / "sessions.sock",
        }

    def _flags(self, serving):
        cluster = self.cluster
        client = cluster.client_ca.issue("system:apiserver", ["system:masters"])
        proxy = cluster.request_header_ca.issue("system:auth-proxy")
        everywhere = "::" if cluster.family == 6 else "0.0.0.0"
        chosen = flags(
            advertise_address=self.ip,
            bind_address=BEHIND_SUPERVISOR if cluster.distro == "k3s" else everywhere,
            secure_port=API_PORT,
            tls_cert_file=serving.cert,
            tls_private_key_file=serving.key,
            etcd_servers=cluster.etcd_url,
            service_cluster_ip_range=cluster.ranges(SERVICES),
            client_ca_file=cluster.client_ca.cert,
            anonymous_auth=cluster.distro == "kubernetes",
            authorization_mode="Node,RBAC",
            enable_admission_plugins="NodeRestriction",
            enable_bootstrap_token_auth=True,
            allow_privileged=True,
            service_account_issuer="https://kubernetes.default.svc.cluster.local",
            service_account_key_file=cluster.token_key,
            service_account_signing_key_file=cluster.token_key,
            kubelet_certificate_authority=cluster.server_ca.cert,
            kubelet_client_certificate=client.cert,
            kubelet_client_key=client.key,
            kubelet_preferred_address_types="InternalIP,ExternalIP,Hostname",
            enable_aggregator_routing=True,
            proxy_client_cert_file=proxy.cert,
            proxy_client_key_file=proxy.key,
            requestheader_client_ca_file=cluster.request_header_ca.cert,
            requestheader_allowed_names="system:auth-proxy",
            requestheader_username_headers="X-Remote-User",
            requestheader_group_headers="X-Remote-Group",
            requestheader_extra_headers_prefix="X-Remote-Extra-",
            shutdown_send_retry_after=True,  # Or open watches hold a shutdown up for a minute.
            profiling=False,
        )
        if self.supervisor_port:
            chosen += flags(version=exact_version(cluster.bin) + VERSION_SUFFIXES[cluster.distro])
        if self.supervisor_port and cluster.options.egress:
            chosen += flags(egress_selector_config_file=self._egress_file(client))
        if cluster.pod_security:
            chosen += flags(admission_control_config_file=self._admission_file())
        if cluster.options.audit:
            chosen += flags(
                audit_policy_file=self._audit_file(), audit_log_path=self.folder / "audit.log"
            )
        return chosen

    def _egress_file(self, client):
        tls = {"caBundle": self.cluster.server_ca.cert}
        tls |= {"clientCert": client.cert, "clientKey": client.key}
        tcp = {"url": f"https://127.0.0.1:{self.supervisor_port}", "tlsConfig": tls}
        connection = {"proxyProtocol": "HTTPConnect", "transport": {"tcp": tcp}}
        return self._file(
            "apiserver.k8s.io/v1beta1",
            "EgressSelectorConfiguration",
            egressSelections=[{"name": "cluster", "connection": connection}],
        )

    def _admission_file(self):
        configuration = {
            "apiVersion": "pod-security.admission.config.k8s.io/v1",
            "kind": "PodSecurityConfiguration",
            "defaults": {"enforce": self.cluster.pod_security},
            "exemptions": {"namespaces": ["kube-system"]},
        }
        plugins = [{"name": "PodSecurity", "configuration": configuration}]
        return self._file("apiserver.config.k8s.io/v1", "AdmissionConfiguration", plugins=plugins)

    def _audit_file(self):
        rules = [{"level": "None", "users": ["system:apiserver"]}, {"level": "Metadata"}]
        return self._file("audit.k8s.io/v1", "Policy", omitStages=["RequestReceived"], rules=rules)

    def _file(self, api_version, kind, **fields):
        content = {"apiVersion": api_version, "kind": kind, **fields}
        return write_json(self.folder / f"{kind}.json", content)
