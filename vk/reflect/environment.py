"""The KUBERNETES_* variables, which must name the consumer's API and not the provider's.

A kubelet gives them the lowest precedence. vk can only add them to `env`, which has the highest,
so it leaves out those that the container sets in any other way.
"""

from collections.abc import Iterable, Iterator, Mapping

from vk.copies.references import CONFIG_MAP, SECRET, containers
from vk.kube.dial import join_host
from vk.kube.resources import Json

_VALUES = {
    "KUBERNETES_SERVICE_HOST": "{host}",
    "KUBERNETES_SERVICE_PORT": "{port}",
    "KUBERNETES_SERVICE_PORT_HTTPS": "{port}",
    "KUBERNETES_PORT": "tcp://{address}",
    "KUBERNETES_PORT_443_TCP": "tcp://{address}",
    "KUBERNETES_PORT_443_TCP_ADDR": "{host}",
    "KUBERNETES_PORT_443_TCP_PORT": "{port}",
}
_SOURCES = {"configMapRef": CONFIG_MAP, "secretRef": SECRET}


def with_api_variables(own: list[Json], host: str, port: int) -> list[Json]:
    """Return a container's `own` variables, preceded by KUBERNETES_* for `host` and `port`.

    vk's variables come first, so that the container's own can expand them, and then replace them.
    """
    taken = {variable["name"] for variable in own}
    texts = " ".join(variable.get("value", "") for variable in own)
    address = join_host(host, port)
    added = [
        {"name": name, "value": value.format(host=host, port=port, address=address)}
        for name, value in _VALUES.items()
        if name not in taken or f"$({name})" in texts
    ]
    return added + own


def point_at(spec: Json, copied: Json, host: str, port: int) -> None:
    """Change vk's variables in `copied`, the copy of `spec`, to name `host` and `port`."""
    values = {each["name"]: each["value"] for each in with_api_variables([], host, port)}
    for container, added in _added(spec, copied):
        for variable in container["env"][:added]:
            variable["value"] = values[variable["name"]]


def _added(spec: Json, copied: Json) -> Iterator[tuple[Json, int]]:
    """Yield the pod's containers in `copied`, each with how many leading variables vk added."""
    own = {container["name"]: len(container.get("env") or []) for container in containers(spec)}
    copies = (each for each in containers(copied) if each["name"] in own)
    return ((each, len(each["env"]) - own[each["name"]]) for each in copies)


def api_keys(keys: Iterable[str]) -> frozenset[str]:
    """Return the ConfigMap or Secret keys that, with some prefix, name one of vk's variables."""
    return frozenset(key for key in keys if any(name.endswith(key) for name in _VALUES))


def drop_overridden_by_env_from(
    spec: Json, copied: Json, keys: Mapping[tuple[str, str], frozenset[str]]
) -> None:
    """Remove from `copied` each of vk's variables that the container's `envFrom` also sets.

    `keys` has the `api_keys` of each source, by its kind and its name in the provider.
    """
    for container, added in _added(spec, copied):
        given = {
            source.get("prefix", "") + key
            for source in container.get("envFrom") or []
            for field, kind in _SOURCES.items()
            for key in keys.get((kind, source.get(field, {}).get("name", "")), ())
        }
        container["env"][:added] = [v for v in container["env"][:added] if v["name"] not in given]
