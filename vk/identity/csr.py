"""Getting certificates from the CSR API."""

import asyncio
import base64
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from vk.errors import VkError
from vk.identity.certificate import Certificate, new_request
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.errors import ApiError
from vk.kube.resources import CSRS, Json
from vk.peering.names import CERTIFICATE_LIFETIME

CLIENT_SIGNER = "kubernetes.io/kube-apiserver-client-kubelet"
SERVING_SIGNER = "kubernetes.io/kubelet-serving"
WAIT = 60.0  # A controller-manager signs in well under a second, once it holds its own lease.


@dataclass(frozen=True)
class Request:
    """The certificate to ask for: a serving certificate with `hosts`, a client one without."""

    node: str
    hosts: Sequence[str] = ()
    approve: bool = False  # vk approves the CSR itself, instead of waiting for the cluster to.
    lifetime: int = CERTIFICATE_LIFETIME
    labels: Mapping[str, str] = field(default_factory=dict)
    wait: float = WAIT

    @property
    def kind(self) -> str:
        return "serving" if self.hosts else "client"


async def obtain(api: Api, request: Request) -> Certificate:
    """Generate a key, submit a CSR for it, and wait for the certificate.

    Raises VkError if the CSR is refused, or is not signed within `request.wait`.
    """
    key, signing_request = new_request(request.node, request.hosts)
    csr = await api.create(
        CSRS.at(),
        CSRS.new(
            {"generateName": f"vk-{request.node}-{request.kind}-", "labels": dict(request.labels)},
            spec={
                "request": base64.b64encode(signing_request).decode(),
                "signerName": SERVING_SIGNER if request.hosts else CLIENT_SIGNER,
                "usages": ["digital signature", "server auth" if request.hosts else "client auth"],
                "expirationSeconds": request.lifetime,
            },
        ),
    )
    name = csr["metadata"]["name"]
    deadline = asyncio.get_running_loop().time() + request.wait
    backoff = Backoff(0.03)
    while not (chain := csr.get("status", {}).get("certificate")):
        conditions = {c["type"]: c for c in csr.get("status", {}).get("conditions") or []}
        if refusal := conditions.get("Denied") or conditions.get("Failed"):
            raise VkError(
                f"the certificate request {name} was refused: "
                f"{refusal.get('message') or refusal.get('reason')}. "
                "Ask whoever runs the cluster's CSR approver to allow this node."
            )
        if asyncio.get_running_loop().time() > deadline:
            raise VkError(
                f"the certificate request {name} is approved, but nothing signed it. Check that "
                "the controller-manager runs with the signer " + csr["spec"]["signerName"] + "."
                if "Approved" in conditions
                else f"nothing approved the certificate request {name}. "
                "Approve the next one with `kubectl certificate approve`."
            )
        if request.approve and "Approved" not in conditions:
            await _approve(api, csr)
        await backoff.wait()
        csr = await api.get(CSRS.named(name))
    try:
        return Certificate(base64.b64decode(chain).rstrip() + b"\n" + key)
    except ValueError:
        raise VkError(f"the signer answered {name} with a certificate for another key.") from None


async def _approve(api: Api, csr: Json) -> None:
    approval = {"type": "Approved", "status": "True", "reason": "ApprovedByVk"}
    try:
        await api.replace(CSRS.of(csr, "approval"), {**csr, "status": {"conditions": [approval]}})
    except ApiError as error:
        if error.status != 409:  # A conflict means that the cluster's own approver came first.
            raise
