"""Somebody's own two clusters in place of the lab's."""

import json
import os
import shutil
import tempfile
from pathlib import Path

from tests.lab.api import Api
from tests.lab.options import LabError, Options
from tests.lab.pki import write_json
from tests.lab.workstation import Workstation

VARIABLES = {"consumer": "CONSUMER_KUBECONFIG", "provider": "PROVIDER_KUBECONFIG"}


def requested():
    return any(os.environ.get(variable) for variable in VARIABLES.values())


def skip(name):
    if name.startswith("_"):
        raise AttributeError(name)
    import pytest  # `make demo` does without it.

    pytest.skip(f"needs `{name}`, which only the lab has")


class OwnCluster(Api):
    def __getattr__(self, name):
        skip(name)


class OwnClusters(Workstation):
    """Offers what `Lab` does, and skips a test that reaches for the lab's controls."""

    def __getattr__(self, name):
        skip(name)

    def inside(self, host=None):
        return skip(f"the host {host}") if host else super().inside()

    def start(self):
        self.folder = Path(tempfile.mkdtemp(prefix="vk-tests-"))
        (self.folder / "logs").mkdir()
        self.kubeconfig = self.folder / "kubeconfig"
        self.install_commands(Options.choose().kube)
        merged = {"apiVersion": "v1", "kind": "Config", "current-context": "consumer"}
        for name, variable in VARIABLES.items():
            view = self._current_context(variable)
            parts = {"cluster": view["clusters"][0]["cluster"], "user": view["users"][0]["user"]}
            for part, content in (parts | {"context": {"cluster": name, "user": name}}).items():
                merged.setdefault(f"{part}s", []).append({"name": name, part: content})
        write_json(self.kubeconfig, merged)
        self.consumer = OwnCluster(self, self.kubeconfig, "consumer")
        self.provider = OwnCluster(self, self.kubeconfig, "provider")
        return self

    def stop(self):
        shutil.rmtree(self.folder)

    def _current_context(self, variable):
        path = Path(os.environ.get(variable, "")).expanduser().absolute()
        if not path.is_file():
            self.stop()
            raise LabError(f"{variable} must name a kubeconfig file, and {path} is none.")
        view = ["config", "view", "--minify", "--flatten", "--output=json"]
        return json.loads(self.run("kubectl", f"--kubeconfig={path}", *view).stdout)
