"""A kubeconfig that holds one ServiceAccount token, as vk keeps it in a Secret."""

import base64
import json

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
    import yaml  # Only here, as a process that does not dial never reads one.

    try:
        file = yaml.load(data, yaml.BaseLoader)  # Every scalar stays text.
        cluster, user, context = (file[f"{k}s"][0][k] for k in ("cluster", "user", "context"))
        text = {
            key: value.strip()
            for key, value in (cluster | user | context).items()
            if isinstance(value, str) and value not in ("", "null", "~")
        }
        ca = base64.b64decode(text.get("certificate-authority-data", ""))
        server, token = text["server"], text["token"]
    except (ValueError, TypeError, LookupError, AttributeError, RecursionError, yaml.YAMLError):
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
        insecure=text.get("insecure-skip-tls-verify") == "true",
        proxy_url=proxy and check_proxy(proxy, "the kubeconfig's proxy-url"),
        namespace=namespace,
    )
