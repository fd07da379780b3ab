"""A guest and its provider's admin, each with a kubeconfig for only their own cluster."""

import base64
import json

import yaml

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import (
    PEER_SECONDS,
    Installed,
    acting_as,
    context_of,
    kubeconfig,
    secret_data,
)
from tests.lab import unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource
from tests.lab.pki import write_json
from vk.peering.layout import provider_release_namespace
from vk.peering.names import Peering, guest_id
from vk.peering.rights import chart_folder


class Invited(Installed):
    def __init__(self, lab, *flags):
        super().__init__(lab, *flags, **LIGHT)
        self.guest = unique("acme")
        self.remote_namespace = f"{self.namespace}-{self.guest}"
        self.labels = Peering("", "", {}, guest=self.guest).labels
        self.release = provider_release_namespace(self.guest, guest_id(self.guest))
        self.file = lab.folder / f"{self.guest}.invitation"
        self._kubeconfigs = {
            side: write_json(lab.folder / unique(side), kubeconfig(*context_of(lab, side)))
            for side in ("consumer", "provider")
        }

    def __exit__(self, *error):
        super().__exit__(*error)  # First, as a revoked guest would wait for its vk to answer.
        self.as_admin("revoke", self.guest, "--force", check=False)
        self.provider.delete("namespace", self.remote_namespace)

    def only(self, side):
        """The environment of somebody who has only that cluster's kubeconfig."""
        return {"KUBECONFIG": str(self._kubeconfigs[side])}

    def _vk(self, side, *words, **keywords):
        only = self.only(side)
        return self.lab.run(self.program, *words, env=only, timeout=PEER_SECONDS, **keywords)

    def as_admin(self, *words, **keywords):
        return self._vk("provider", *words, **keywords)

    def as_guest(self, *words, **keywords):
        return self._vk("consumer", *words, **keywords)

    def invite(self, *flags, **keywords):
        given = [f"--offload={self.namespace}", f"--image={self.image}", f"--values={self.values}"]
        return self.as_admin(
            "invite", self.guest, *given, f"--output={self.file}", *flags, **keywords
        )

    def peer(self, *flags, name=None, offload=None, **keywords):
        """With `offload=[]`, it names no namespace."""
        given = [f"--invitation={self.file}", f"--image={self.image}", f"--values={self.values}"]
        given += [
            f"--offload={each}" for each in ([self.namespace] if offload is None else offload)
        ]
        return self.as_guest("peer", name or self.name, *given, *self.flags, *flags, **keywords)

    def unpeer(self, *flags, **keywords):
        return self.as_guest("unpeer", self.name, *flags, **keywords)

    def listed(self):
        """What `vk invitations` says of each, by name."""
        found = json.loads(self.as_admin("invitations", "--output=json").stdout)["guests"]
        return {each["name"]: each for each in found}

    def its_token(self):
        return stored_token(self)

    def with_its_token(self):
        """The provider, through the credentials that the guest's vk holds."""
        return acting_as(self.provider, token=self.its_token())

    def with_its_account(self):
        """The provider, as the guest's account, which need not have accepted."""
        return acting_as(self.provider, token=self.provider.token(f"vk-{self.guest}", self.release))

    def with_the_file(self):
        return acting_as(self.provider, token=json.loads(self.file.read_text())["token"])


class ByHelm(Installed):
    """A peering that Helm alone installs, with the join Secret copied by hand."""

    def __init__(self, lab, **values):
        super().__init__(lab, **LIGHT | values)
        self.homes["provider"] = unique("there")
        self.join, self.accepted = f"vk-{self.name}-join", f"vk-{self.name}-accepted"

    def install(self, side, *flags):
        place = [f"--kube-context={side}", f"--namespace={self.homes[side]}", "--create-namespace"]
        given = f"side={side},image={self.image},offload={{{self.namespace}}}"
        if side == "provider":
            given += f",remoteServer={self.provider.servers[0].url}"
        chart = [self.name, chart_folder("vk"), f"--values={self.values}", f"--set={given}"]
        self.lab.run("helm", "upgrade", "--install", *chart, *place, "--wait", *flags, timeout=400)

    def offered(self):
        """The data of the provider's join Secret, once it has a token."""
        return wait_for(lambda: secret_data(self.provider, self.join, self.homes["provider"]))

    def copy(self, data):
        encoded = {key: base64.b64encode(value).decode() for key, value in data.items()}
        self.consumer.apply(resource("v1", "Secret", self.join, data=encoded), namespace=self.home)

    def credential(self, reason=""):
        """vk's condition about its credential, once it has that reason. A good one has none."""

        def reported():
            marks = self.consumer.get("node", self.name)["metadata"].get("annotations", {})
            conditions = json.loads(marks.get("vk/report", "{}")).get("conditions", ())
            found = [each for each in conditions if each["type"] == "CredentialValid"]
            assert [each.get("reason", "") for each in found] == [reason], found
            return found[0]

        return wait_for(reported)

    def rejects(self, token):
        request = acting_as(self.provider, token=token).request
        return "Unauthorized" in refusal_of(request, "GET", "/version")


def stored_token(edge):
    """The token that vk keeps for the provider."""
    stored = secret_data(edge.consumer, f"vk-{edge.name}-provider", edge.homes["consumer"])
    return yaml.safe_load(stored["kubeconfig"])["users"][0]["user"]["token"]


def request_token(cluster, account, namespace, secret=None, seconds=600):
    """A token of the account. It is bound to `secret`, which has a name and perhaps a UID."""
    spec = {"expirationSeconds": seconds}
    if secret:
        spec["boundObjectRef"] = {"apiVersion": "v1", "kind": "Secret", **secret}
    path = f"/api/v1/namespaces/{namespace}/serviceaccounts/{account}/token"
    return cluster.request("POST", path, {"spec": spec})["status"]["token"]


def refusal_of(call, *arguments):
    """The API server's refusal of a call, or "" if it succeeds."""
    try:
        call(*arguments)
    except ApiError as error:
        return str(error)
    return ""
