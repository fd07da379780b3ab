"""A kubeconfig with which a pod in one cluster uses a ServiceAccount of the other."""

import base64
import json

from vk.errors import VkError
from vk.install import waiting
from vk.install.addresses import ApiEndpoint
from vk.install.helm import one_context
from vk.kube.resources import SECRETS, Json
from vk.layout import PeeringSide

TOKEN_WAIT = 60.0


async def kubeconfig(side: PeeringSide, token_secret: str, endpoint: ApiEndpoint) -> str:
    """Its namespace is the release's, which is how the pod finds the gateway there."""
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
    ca = base64.b64encode(endpoint.ca).decode() if endpoint.ca else None
    cluster = {
        "server": endpoint.server,
        "certificate-authority-data": ca,
        "tls-server-name": endpoint.tls_name,
        "proxy-url": endpoint.proxy_url,
    }
    user = {"token": base64.b64decode(data["token"]).decode()}
    return json.dumps(one_context(cluster, user, side.release_namespace))
