"""Reads the rights and objects that the charts declare, for the code that needs them too."""

import json
from collections.abc import Iterable, Sequence
from pathlib import Path
from string import Template
from typing import Any

from vk.errors import VkError
from vk.kube.resources import Json
from vk.peering.layout import CHART
from vk.peering.names import PEERING_LABEL

# In a StorageClass's parameters: the provider's class for its claims.
REMOTE_CLASS_PARAMETER = "vk/remote-storage-class"


def chart_folder(name: str) -> Path:
    """Return the folder of a chart: inside the package once installed, beside it in a checkout."""
    package = Path(__file__).resolve().parents[1]
    for folder in (package / "charts" / name, package.parent / "charts" / name):
        if (folder / "Chart.yaml").exists():
            return folder
    raise VkError(f"this installation of vk lacks the chart {name}. Install vk again.")


def documents(chart: str, file: str, **placeholders: str) -> list[Any]:
    """Parse a chart's data file, with each `${KEY}` replaced by that placeholder."""
    import yaml  # Only here, as most processes need just this module's names.

    loader = getattr(yaml, "CSafeLoader", yaml.SafeLoader)  # Ten times as fast, where it is built.
    text = Template((chart_folder(chart) / file).read_text("utf-8")).safe_substitute(placeholders)
    return list(yaml.load_all(text, loader))


def role_name(name: str) -> str:
    """Return the name of the peering's main role, with which those of its other roles begin.

    A peering's name cannot contain a colon, so `vk:NAME:SUFFIX` never clashes with another's role.
    """
    return f"vk:{name}"


def consumer_file(file: str, name: str, namespaces: Iterable[str] = ()) -> list[Json]:
    """Return the objects of one file in the chart's folder consumer/, for the peering `name`."""
    offloaded = json.dumps(sorted(namespaces), separators=(",", ":"))
    objects = documents(
        CHART,
        f"consumer/{file}.yaml",
        NAME=name,
        HOME=f"vk-{name}",
        NAMESPACES=offloaded,
        DYNAMIC="false",
    )
    for each in objects:
        each["metadata"]["labels"] = {PEERING_LABEL: name}
    return objects


def consumer_objects(
    name: str,
    namespaces: Iterable[str],
    *,
    approve_serving: bool,
    volumes: bool,
    remote_classes: Sequence[str] = (),
    routed: bool = False,
) -> list[Json]:
    """Return the RuntimeClass, roles, bindings, policies and StorageClasses that a node needs."""
    files = ["runtime-class", "node", "autonomy"]
    files += ["serving"] * approve_serving + ["volumes"] * volumes + ["routed"] * routed
    offloaded = list(namespaces)
    objects = [each for file in files for each in consumer_file(file, name, offloaded)]
    return objects + (storage_classes(name, remote_classes) if volumes else [])


def storage_classes(name: str, remote_classes: Sequence[str]) -> list[Json]:
    """Return the class NAME, and a class NAME-CLASS for each remote class but the first."""
    (first,) = consumer_file("storage-class", name)
    further = [
        first
        | {
            "metadata": first["metadata"] | {"name": f"{name}-{each}"},
            "parameters": {REMOTE_CLASS_PARAMETER: each},
        }
        for each in remote_classes[1:]
    ]
    return [first, *further]


def provider_rules(*groups: str) -> list[Json]:
    """Return the RBAC rules of these groups in the chart's rights/provider.yaml."""
    (declared,) = documents(CHART, "rights/provider.yaml")
    return [rule for group in groups for rule in declared[group]]


def hook_rules(home: str) -> list[tuple[str | None, list[Json]]]:
    """Return the Liqo hook's rules by namespace, where None is the whole cluster.

    `home` is the namespace of the hook's release.
    """
    (roles,) = documents("vk-liqo", "rights.yaml", HOME=home)
    return [(each.get("namespace"), each["rules"]) for each in roles]
