"""A kubeconfig with which a pod in one cluster uses a ServiceAccount of the other."""

import base64
import contextlib
import json

import yaml

from vk.errors import VkError
from vk.install import waiting
from vk.install.addresses import ApiEndpoint
from vk.install.helm import one_context
from vk.kube.resources import SECRETS, Json
from vk.peering.layout import PeeringSide

TOKEN_WAIT = 60.0


async def kubeconfig(side: PeeringSide, token_secret: str, endpoint: ApiEndpoint) -> str:
    return as_kubeconfig(endpoint, await token(side, token_secret), side.release_namespace)


async def token(side: PeeringSide, token_secret: str) -> str:
    """Waits for the cluster to fill that Secret in. Raises VkError."""
    place = (side.release_namespace, token_secret)
    data: Json = {}

    async def missing() -> set[str]:
        secret = await side.api.get(SECRETS.at(*place))
        data.update(secret.get("data") or {})
        return {"token"} - data.keys()

    if await waiting.until_none(missing, TOKEN_WAIT):
        other_way = ", or use --run-on provider, which needs none" * side.is_provider
        raise VkError(
            f"the {side.api.role} puts no token in the Secret {'/'.join(place)}. "
            f"Check that its controller-manager runs{other_way}."
        )
    return base64.b64decode(data["token"]).decode()


def as_kubeconfig(endpoint: ApiEndpoint, token: str, namespace: str) -> str:
    """`namespace` is the release's, which is how the pod finds the gateway there."""
    ca = base64.b64encode(endpoint.ca).decode() if endpoint.ca else None
    cluster = {
        "server": endpoint.server,
        "certificate-authority-data": ca,
        "tls-server-name": endpoint.tls_name,
        "proxy-url": endpoint.proxy_url,
    }
    return json.dumps(one_context(cluster, {"token": token}, namespace))


async def store(consumer: PeeringSide, kubeconfig: str) -> None:
    """Give vk in the consumer its kubeconfig for the provider."""
    secret = consumer.secret(consumer.kubeconfig_secret)
    secret["data"] = {"kubeconfig": base64.b64encode(kubeconfig.encode()).decode()}
    await consumer.api.apply(SECRETS.of(secret), secret)


async def stored(
    consumer: PeeringSide, namespace: str | None = None
) -> tuple[ApiEndpoint, str] | None:
    """The endpoint and the token in vk's kubeconfig for the provider, if they can be read.

    `namespace` is the release's, if Helm alone made it. Nothing else of that kubeconfig is used:
    whoever can write the Secret must not make this machine read a file or run a plugin.
    """
    home = namespace or consumer.release_namespace
    secret = await consumer.api.find(SECRETS.at(home, consumer.kubeconfig_secret))
    with contextlib.suppress(ValueError, TypeError, LookupError, AttributeError, yaml.YAMLError):
        file = yaml.safe_load(base64.b64decode((secret or {})["data"]["kubeconfig"]))
        (cluster,), (user,) = [c["cluster"] for c in file["clusters"]], file["users"]
        ca = base64.b64decode(cluster.get("certificate-authority-data") or "") or None
        where = cluster["server"], ca, cluster.get("tls-server-name"), cluster.get("proxy-url")
        return ApiEndpoint(*where), user["user"]["token"]
    return None
