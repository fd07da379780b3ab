"""The lab as a whole: two clusters and a workstation on one closed network."""

import dataclasses
import importlib
import importlib.util
import json
import threading
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from itertools import permutations, product
from pathlib import Path

from tests.lab import busybox, host, netns, tools
from tests.lab.cluster import Cluster
from tests.lab.network import WORKSTATION, Network
from tests.lab.options import LabError, Options
from tests.lab.pki import Authority, write_json, write_kubeconfig
from tests.lab.sandbox import Sandbox
from tests.lab.workstation import Workstation

FOLDER_VARIABLE = "VK_LAB"
PROXY_VARIABLES = ("http_proxy", "https_proxy", "all_proxy", "no_proxy")


class Lab(Workstation):
    """`with Lab(servers=3) as lab:` boots one and puts the calling thread on its workstation."""

    workstation = WORKSTATION

    def __init__(self, **options):
        self.options = Options.choose(**options)

    def __enter__(self):
        with ExitStack() as stack:
            stack.callback(self.start().stop)
            stack.enter_context(self.inside())
            self._exit = stack.pop_all()
        return self

    def __exit__(self, *error):
        self._exit.close()

    @classmethod
    def attach(cls, folder):
        """Take control of a lab that another process started, and will stop."""
        try:
            lab = cls(**json.loads(Path(folder, "options.json").read_text()))
        except FileNotFoundError:
            raise LabError(f"no lab is running in {folder}. Unset {FOLDER_VARIABLE}.") from None
        lab._describe(Sandbox(folder))
        return lab

    def start(self):
        if reason := host.obstacle():
            raise LabError(reason)
        host.install_packages(*["ipset"] if self.options.policies else [])
        tools.fetch(self.options)
        images = [busybox.archive(), *filter(None, [_vk_image()])]
        self._describe(Sandbox.create())
        with ThreadPoolExecutor() as pool:
            try:
                self._prepare()
                boots = [
                    pool.submit(self.consumer.boot, self.options.servers, images),
                    pool.submit(self.provider.boot, 1, images),
                ]
                for boot in as_completed(boots):
                    boot.result()
                if self.options.routed:
                    self._route_pods()
            except BaseException:
                self.stop()  # Which also ends the other boot.
                raise
        return self

    def stop(self):
        self.sandbox.close()

    @contextmanager
    def inside(self, host=None):
        """Put the calling thread on the workstation, or on the lab's host of that name."""
        with netns.inside(self.sandbox.netns(host or WORKSTATION.name)):
            yield

    def environment(self):
        inherited = super().environment().items()
        kept = {name: value for name, value in inherited if name.lower() not in PROXY_VARIABLES}
        return kept | {
            FOLDER_VARIABLE: str(self.folder),
            netns.OUTSIDE_VARIABLE: self.sandbox.host_network,
        }

    def cut(self, source, target, *, port=None):
        """Silently drop traffic between two of: the workstation, a cluster, a server, a node.

        With `port`, only TCP between the source and that port of the target.
        """
        return self.network.cut(source, target, port)

    def firewall(self, source, target, *, port=None):
        """Drop new TCP connections from source to target. The other direction still works."""
        return self.network.cut(source, target, port, new_only=True)

    def load_image(self, archive):
        for cluster in (self.consumer, self.provider):
            cluster.load_image(archive)

    def write_kubeconfig(self):
        with self._writing:
            write_kubeconfig(self.kubeconfig, self.consumer.contexts() | self.provider.contexts())

    def _describe(self, sandbox):
        self.sandbox, self.folder = sandbox, sandbox.folder
        self.kubeconfig = self.folder / "kubeconfig"
        self._writing = threading.Lock()
        self.network = Network(sandbox, self.options.ipv6)
        self.workstation_ip = WORKSTATION.ip(self.network.families[0])
        self.consumer = Cluster(self, "consumer", 1)
        self.provider = Cluster(self, "provider", 2)
        self.stranger_ca = Authority.at(self.folder / "stranger/pki/ca")
        self.authorities = [self.stranger_ca]
        for cluster in (self.consumer, self.provider):
            self.authorities += [cluster.server_ca, cluster.client_ca, cluster.request_header_ca]

    def _prepare(self):
        self.sandbox.wait_until_open()
        write_json(self.folder / "options.json", dataclasses.asdict(self.options))
        self.install_commands(self.options.kube)
        self.network.create()
        self.stranger_ca.create()
        self.consumer.create_keys()
        self.provider.create_keys()

    def _route_pods(self):
        for here, there in permutations((self.consumer, self.provider)):
            for machine, node in product((*here.nodes, *here.servers), there.nodes):
                self.network.route_pods(machine.host, node)


def _vk_image():
    """The tar that `make image` left, if any."""
    name = "tests.lab.image"
    return importlib.import_module(name).archive() if importlib.util.find_spec(name) else None
