"""A real node: containerd, kubelet, kube-proxy and CoreDNS in namespaces of their own."""

import ipaddress
import shlex
import subprocess
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path

from tests.lab import busybox, cgroups, host, tools
from tests.lab.manifests import condition
from tests.lab.network import NFT_FAMILY, Host
from tests.lab.options import LabError
from tests.lab.pki import write_json

DNS_IP = "10.43.0.10"
# On nftables, kube-proxy drops what is sent to an address of its range that no Service has.
DNS_IPS = {"iptables": DNS_IP, "nftables": "169.254.20.10"}
NODE_PREFIX = {4: 24, 6: 64}
ROUTED_PROVIDER_OFFSET = 128  # Its nodes take their pods' ranges from the upper half.
EVERYWHERE = {4: "0.0.0.0/0", 6: "::/0"}

CONTAINERD = """
version = 2
root = "{disk}/containerd"
state = "/run/containerd"
disabled_plugins = ["io.containerd.internal.v1.opt"]
[grpc]
address = "{socket}"
[plugins."io.containerd.grpc.v1.cri"]
sandbox_image = "{sandbox_image}"
restrict_oom_score_adj = true
disable_apparmor = true
[plugins."io.containerd.grpc.v1.cri".cni]
bin_dir = "{cni}"
conf_dir = "{folder}/cni"
"""

COREFILE = """
.:53 {{
    bind {ip}
    errors
    kubernetes cluster.local in-addr.arpa ip6.arpa {{
        kubeconfig {kubeconfig} default
        pods insecure
        ttl 1
    }}
}}
"""


def _node_range(cluster_range, place):
    whole = ipaddress.ip_network(cluster_range)
    return str(list(whole.subnets(new_prefix=NODE_PREFIX[whole.version]))[place])


class Node:
    def __init__(self, cluster, index):
        self.cluster = cluster
        self.sandbox = cluster.sandbox
        stem = f"node-{index + 1}" if index else "node"
        self.name = f"{cluster.name}-{stem}"
        self.host = Host(self.name, cluster.block, 2 + index)
        self.addresses = self.host.addresses
        self.ip = self.host.ip(cluster.family)
        distinct = cluster.options.routed and cluster.name == "provider"
        place = index + (ROUTED_PROVIDER_OFFSET if distinct else 0)
        self.pod_ranges = {
            family: _node_range(whole, place) for family, whole in cluster.pod_ranges.items()
        }
        self.folder = cluster.folder / stem
        self.socket = self.folder / "containerd.sock"
        self._dns = DNS_IPS[cluster.options.proxy_mode]
        self._disk = self.sandbox.folder / "data" / self.name

    def __repr__(self):
        return f"<Node {self.name} at {self.ip}>"

    def create(self):
        self._connect()
        self._configure_containerd()
        self._configure_kubelet()
        self._configure_services()
        self.start()

    def start(self):
        groups, mounts = cgroups.prepare(self.sandbox, self.name)
        (self.folder / "cgroups.sh").write_text(mounts)
        logs = self.sandbox.folder / "logs" / self.name
        arguments = [self.folder, self._disk, self.name, self.cluster.bin, tools.coredns(), logs]
        boot = shlex.join(map(str, ["bash", Path(__file__).with_suffix(".sh"), *arguments]))
        # Only the node's own processes join its cgroups, so that it can move them all.
        # The new /sys shows the node's network, and hides the machine's cgroups.
        script = "".join(f"echo 0 >{shlex.quote(str(group))}/cgroup.procs\n" for group in groups)
        script += f"umount -l /sys; mount -t sysfs sysfs /sys; exec unshare --cgroup {boot}"
        unshare = ["unshare", "--pid", "--fork", "--kill-child", "--mount-proc", "--uts", "--ipc"]
        self.sandbox.spawn(self.name, self.name, *unshare, "sh", "-ec", script)

    def join(self):
        """Start the kubelet, which would back off if it came before the apiserver."""
        draft = self.folder / "go.new"
        draft.write_text(",".join(map(self.host.ip, self.cluster.network.families)))
        draft.rename(self.folder / "go")

    def wait_until_ready(self, since=""):
        def ready():
            node = self.cluster.get("node", self.name)
            lease = self.cluster.get("lease", self.name, "kube-node-lease")
            fresh = lease["spec"]["renewTime"] > since
            return fresh and condition(node)["status"] == "True" and not node["spec"].get("taints")

        self.sandbox.wait_for(ready, f"{self.name} to be Ready", self.name, *self.cluster.daemons)

    def stop(self):
        """Pull the plug: every container dies, and the disk stays."""
        self.sandbox.end(self.name)

    def restart(self):
        self.stop()
        self._start_and_wait()

    @contextmanager
    def powered_off(self):
        """Stop the node in silence: no connection is closed, and nothing answers at its address."""
        self.cluster.network.plug(self.host, False)
        self.stop()
        # A pod's namespace outlives it while a socket lingers, and its route would then take the
        # traffic of the next pod with that address.
        self.sandbox.shell(f"""
            for link in $(ip -n {self.name} -brief link show | grep -o '^veth[0-9a-f]*'); do
                ip -n {self.name} link del $link || true
            done
        """)
        try:
            yield
        finally:
            self.cluster.network.plug(self.host, True)
            self._start_and_wait()

    def load_image(self, archive):
        """Import a tar in `docker save` or OCI form. It is unpacked when a pod first needs it."""
        self.sandbox.wait_for(self.socket.exists, f"containerd on {self.name}", self.name)
        self.ctr("images", "import", "--no-unpack", archive)

    def ctr(self, *arguments):
        command = [host.which("ctr"), "--address", self.socket, "--namespace", "k8s.io", *arguments]
        done = subprocess.run(command, capture_output=True, text=True, timeout=300)
        if done.returncode:
            raise LabError(f"ctr failed on {self.name}: {done.stderr}")
        return done.stdout

    def _start_and_wait(self):
        stopped = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
        self.start()
        self.wait_until_ready(stopped)

    def _connect(self):
        network = self.cluster.network
        network.add(self.host)
        network.route_through(self.host, self)
        rules = ""
        for other in self.cluster.nodes:
            if other is not self:
                network.route_pods(self.host, other)
                for family in network.families:  # Within a cluster, a pod keeps its address.
                    rules += f"{NFT_FAMILY[family]} daddr {other.pod_ranges[family]} return\n"
        for family in network.families:
            pods = self.cluster.pod_ranges[family]
            rules += f"{NFT_FAMILY[family]} saddr {pods} oifname eth0 masquerade\n"
        hook = "type nat hook postrouting priority 99;"
        self.sandbox.shell(
            f"ip -n {self.name} addr add {self._dns}/32 dev lo; ip netns exec {self.name} nft -f -",
            f"table inet lab {{ chain leaving {{ {hook}\n{rules}}}\n}}",
        )

    def _configure_containerd(self):
        families = sorted(self.cluster.network.families)
        addresses = {
            "type": "host-local",
            "ranges": [[{"subnet": self.pod_ranges[family]}] for family in families],
            "routes": [{"dst": EVERYWHERE[family]} for family in families],
        }
        # Routed: on a bridge, Services would need br_netfilter loaded into the machine's kernel.
        plugins = [{"type": "ptp", "ipam": addresses}]
        if self.cluster.options.host_ports:
            plugins.append({"type": "portmap", "capabilities": {"portMappings": True}})
        cni = {"cniVersion": "0.4.0", "name": "lab", "plugins": plugins}
        write_json(self.folder / "cni/lab.conflist", cni)
        (self.folder / "containerd.toml").write_text(
            CONTAINERD.format(
                disk=self._disk,
                socket=self.socket,
                sandbox_image=busybox.SANDBOX_IMAGE,
                cni=host.cni_folder(),
                folder=self.folder,
            )
        )

    def _configure_kubelet(self):
        cluster, user = self.cluster, f"system:node:{self.name}"
        serving = cluster.server_ca.issue(user, hosts=[self.name, *self.addresses])
        cluster.write_kubeconfig(self.folder / "kubelet.kubeconfig", user, ["system:nodes"])
        settings = {
            "apiVersion": "kubelet.config.k8s.io/v1beta1",
            "kind": "KubeletConfiguration",
            "containerRuntimeEndpoint": f"unix://{self.socket}",
            "authentication": {"x509": {"clientCAFile": cluster.client_ca.cert}},
            "tlsCertFile": serving.cert,
            "tlsPrivateKeyFile": serving.key,
            "clusterDNS": [self._dns],
            "clusterDomain": "cluster.local",
            "resolvConf": "",
            "cgroupDriver": "cgroupfs",
            "failSwapOn": False,
            "oomScoreAdj": 0,
            "volumePluginDir": "/var/lib/kubelet/volume-plugins",
            # The machine's memory and disk are not the node's to manage, and no image comes back.
            "evictionHard": {"nodefs.available": "0%", "imagefs.available": "0%"},
            "imageGCHighThresholdPercent": 100,
            "containerLogMaxSize": "1Gi",
            "maxPods": 250,
        }
        write_json(self.folder / "kubelet.json", settings)

    def _configure_services(self):
        cluster = self.cluster
        kubeconfig = cluster.write_kubeconfig(self.folder / "kubeconfig", "lab:node-services")
        settings = {
            "apiVersion": "kubeproxy.config.k8s.io/v1alpha1",
            "kind": "KubeProxyConfiguration",
            "clientConnection": {"kubeconfig": kubeconfig},
            "clusterCIDR": cluster.ranges(cluster.pod_ranges),
            "mode": cluster.options.proxy_mode,
            "oomScoreAdj": 0,
            # Zero leaves the machine's own settings alone.
            "conntrack": {
                "maxPerCore": 0,
                "tcpEstablishedTimeout": "0s",
                "tcpCloseWaitTimeout": "0s",
            },
        }
        write_json(self.folder / "kube-proxy.json", settings)
        (self.folder / "Corefile").write_text(COREFILE.format(ip=self._dns, kubeconfig=kubeconfig))
