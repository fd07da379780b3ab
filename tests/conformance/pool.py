"""The namespaces that specs take. The suite deletes each after use, and it comes back here."""

from tests.lab.manifests import resource
from vk.peering.names import PEERING_LABEL


class Pool:
    """A file in `folder` stands for each free namespace. The suite takes one by removing it."""

    def __init__(self, consumer, folder, size):
        self.consumer, self.folder = consumer, folder
        self.names = [f"spec-{number}" for number in range(size)]
        self._grants = []
        folder.mkdir()
        self.refill()

    def remember_grants(self):
        """Note what the peering put in the namespaces, as a new `vk peer` would put it back."""
        for kind in ("Role", "RoleBinding"):
            for each in self.consumer.list(kind, labels=PEERING_LABEL):
                meta = {key: each["metadata"][key] for key in ("namespace", "name", "labels")}
                kind_of = {"apiVersion": "rbac.authorization.k8s.io/v1", "kind": kind}
                self._grants.append(each | kind_of | {"metadata": meta})

    def refill(self):
        present = {each["metadata"]["name"] for each in self.consumer.list("namespace")}
        for name in set(self.names) - present:
            self.consumer.create(resource("v1", "Namespace", name))
            for grant in self._grants:
                if grant["metadata"]["namespace"] == name:
                    self.consumer.create(grant)
            (self.folder / name).touch()
