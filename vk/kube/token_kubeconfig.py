"""A kubeconfig that holds one ServiceAccount token, as vk keeps it in a Secret."""

import base64
import contextlib
import json
from typing import Any

from vk.errors import PeeringRole, VkError
from vk.kube.credentials import ClusterAccess, Credential
from vk.kube.dial import check_proxy, check_url
from vk.kube.tls import check_name


def dump(access: ClusterAccess, token: str) -> bytes:
    """Return a kubeconfig with `token`, and with the address, CA and namespace of `access`."""
    cluster = {
        "server": access.server,
        "certificate-authority-data": access.ca and base64.b64encode(access.ca).decode(),
        "tls-server-name": access.tls_name,
        "proxy-url": access.proxy_url,
        "insecure-skip-tls-verify": access.insecure,
    }
    parts = {
        "cluster": {key: value for key, value in cluster.items() if value},
        "user": {"token": token},
        "context": {"cluster": "vk", "user": "vk", "namespace": access.namespace},
    }
    entries = {f"{kind}s": [{"name": "vk", kind: fields}] for kind, fields in parts.items()}
    head = {"apiVersion": "v1", "kind": "Config", "current-context": "vk"}
    return json.dumps(head | entries).encode()


def parse(role: PeeringRole, data: bytes) -> ClusterAccess:
    """Read a kubeconfig of one cluster, user and context. Raises VkError if it is unusable.

    Only the fields that `dump` writes are used: whoever can write the Secret must not make this
    process read a file or run a plugin.
    """
    try:
        file = _load(data)
        cluster, user, context = (file[f"{k}s"][0][k] for k in ("cluster", "user", "context"))
        fields = cluster | user | context
        text = {
            key: value.strip()
            for key, value in fields.items()
            if isinstance(value, str) and value not in ("", "null", "~")
        }
        ca = base64.b64decode(text.get("certificate-authority-data", ""))
        server, token = text["server"], text["token"]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError):
        raise VkError("the kubeconfig needs a cluster, a context and a user with a token") from None
    namespace = text.get("namespace", "default")
    if namespace in (".", ".."):  # Any other text is escaped when it goes into a path.
        raise VkError("the kubeconfig's namespace is not valid")
    tls_name, proxy = text.get("tls-server-name"), text.get("proxy-url")
    return ClusterAccess(
        role,
        check_url(server, "the kubeconfig's server"),
        Credential(token),
        ca=ca or None,
        tls_name=tls_name and check_name(tls_name, "the kubeconfig's tls-server-name"),
        insecure=fields.get("insecure-skip-tls-verify") in (True, "true"),
        proxy_url=proxy and check_proxy(proxy, "the kubeconfig's proxy-url"),
        namespace=namespace,
    )


def _load(data: bytes) -> Any:
    """Decode the JSON that `dump` writes, or else YAML. Numbers stay text. Raises ValueError."""
    with contextlib.suppress(ValueError):
        return json.loads(data, parse_int=str, parse_float=str)
    import yaml  # Only here, to save memory.

    try:
        return yaml.load(data, yaml.BaseLoader)
    except yaml.YAMLError:
        raise ValueError("not YAML") from None
