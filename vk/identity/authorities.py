"""The consumer's two CA bundles, as its API publishes them."""

from vk.identity.certificate import check_bundle
from vk.kube.api import Api
from vk.kube.errors import KubeError
from vk.kube.resources import CONFIG_MAPS

NAMESPACE = "kube-system"
ROOT = "kube-root-ca.crt"
AUTHENTICATION = "extension-apiserver-authentication"


async def server_ca(api: Api) -> bytes:
    """Fetch the CAs that sign the serving certificates of API servers, supervisors and kubelets."""
    return await _bundle(api, ROOT, "ca.crt")


async def client_ca(api: Api) -> bytes:
    """Fetch the CAs that sign the client certificates of nodes, and of the API server itself."""
    return await _bundle(api, AUTHENTICATION, "client-ca-file")


async def _bundle(api: Api, name: str, key: str) -> bytes:
    """Read the CA bundle under `key` of a consumer's ConfigMap. Raises KubeError if invalid."""
    config_map = await api.get(CONFIG_MAPS.at(NAMESPACE, name))
    try:
        return check_bundle(config_map["data"][key].encode())
    except (KeyError, ValueError):
        raise KubeError(
            f"the consumer's ConfigMap {NAMESPACE}/{name} has no CA under {key}. "
            "vk needs a cluster that accepts client certificates."
        ) from None
