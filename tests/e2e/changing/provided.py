"""A provider's release that Helm installs alone, with no consumer."""

import json
import re
from pathlib import Path

from tests.e2e.peering.support import PEER_SECONDS, acting_as
from tests.lab import image, tools, unique, wait_for
from tests.lab.manifests import resource
from tests.lab.pki import write_json
from vk.agent.rules import ENFORCE
from vk.peering.release import version_of

MAX_RESIDENT = 50 << 20


class Provided:
    """`with Provided(lab) as release: release.install()`. Its namespace `own` is mapped."""

    def __init__(self, lab, **values):
        self.lab, self.admin, self.name = lab, lab.provider, unique("acme")
        self.home, self.own, self.id = f"home-{self.name}", f"ci-{self.name}", "0123abcd"
        self.labels = {"vk/peering": self.name, "vk/consumer": self.id}
        self.limit, self.binding = f"vk-{self.name}", f"vk:{self.name}:mapped:for:{self.id}"
        self.values = {"side": "provider", "name": self.name, "consumerId": self.id}
        self.values |= {"image": image.load(lab), "remoteServer": self.admin.servers[0].url}
        self.values |= {"offload": ["ci"], "handover": False, **values}
        self._made = [self.home]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._helm("uninstall", "release", "--ignore-not-found")
        for each in self.admin.list("namespace", labels=f"vk/peering={self.name}"):
            self._made.append(each["metadata"]["name"])
        for name in self._made:
            self.admin.delete("namespace", name)

    def _helm(self, *arguments):
        place = ("--kube-context=provider", f"--namespace={self.home}")
        return self.lab.run(tools.helm(3), *arguments, *place, timeout=PEER_SECONDS)

    def install(self, **more):
        """Install or upgrade, with `more` values this once, and wait until the agent has them."""
        values = write_json(self.lab.folder / f"{self.name}.json", self.values | more)
        flags = ("--install", "--create-namespace", f"--values={values}")
        self._helm("upgrade", "release", "charts/vk", *flags)
        options = self.admin.get("configmap", f"vk-{self.name}-options", self.home)
        wait_for(lambda: self.report()["observed"] == version_of(options), timeout=PEER_SECONDS)
        return wait_for(lambda: not (found := self.condition())["progressing"] and found)

    def report(self):
        status = self.admin.get("configmap", f"vk-{self.name}-status", self.home)
        return json.loads(status["data"]["report"])

    def condition(self):
        return next(e for e in self.report()["conditions"] if e["type"] == "NamespacesReady")

    def agent(self):
        labels = "app.kubernetes.io/component=agent"
        (only,) = self.admin.list("pod", self.home, labels=labels)
        return only

    def memory(self, field="VmRSS"):
        """The agent's resident bytes now, or with VmHWM at their peak."""

        def is_agent(process):
            try:
                return process.joinpath("cmdline").read_text().endswith(f"\0agent\0{self.name}\0")
            except OSError:
                return False

        (process,) = filter(is_agent, Path("/proc").glob("[0-9]*"))
        size = int(re.search(rf"{field}:\s+(\d+)", process.joinpath("status").read_text())[1]) << 10
        print(f"the agent's {field} is {size / 2**20:.1f} MiB")
        return size

    def acting_as(self, account):
        return acting_as(self.admin, token=self.admin.token(account, self.home))

    def existing(self, prefix, level=None, **labels):
        """Make a namespace of the admin's own, and return its name."""
        made = resource("v1", "Namespace", unique(prefix))
        made["metadata"]["labels"] = labels | ({ENFORCE: level} if level else {})
        self._made.append(self.admin.create(made)["metadata"]["name"])
        return self._made[-1]

    def level(self, namespace=None):
        found = self.admin.get("namespace", namespace or self.own)
        return found["metadata"]["labels"].get(ENFORCE)

    def is_bound(self, namespace):
        return bool(self.admin.find("rolebinding", self.binding, namespace))
