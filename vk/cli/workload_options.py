"""The flags that shape the node's capacity and its pods, shared by `vk run` and `vk peer`."""

import functools
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import click

from vk.cli import options
from vk.errors import VkError

if TYPE_CHECKING:
    from vk.kube.resources import Json
    from vk.node.placement import Placement
    from vk.pods import PodOptions

_NAMED = ("cpu", "memory", "pods")  # The resources that have flags of their own.
_OPTIONS = [
    click.option("--cpu", metavar="CORES", help="CPU to offer.  [default: what is free]"),
    click.option("--memory", metavar="BYTES", help="Memory to offer, such as 16Gi."),
    click.option("--pods", metavar="N", help="Number of pods to offer."),
    click.option(
        "--resource",
        multiple=True,
        metavar="NAME=VALUE",
        help="Another resource to offer, such as nvidia.com/gpu=2. Repeatable.",
    ),
    click.option(
        "--remote-node-selector",
        multiple=True,
        metavar="KEY=VALUE",
        help="Use only the provider's nodes with this label. Repeatable.",
    ),
    click.option(
        "--remote-toleration",
        multiple=True,
        metavar="KEY[=VALUE][:EFFECT]",
        help="Also use the provider's nodes with this taint. Repeatable.",
    ),
    click.option(
        "--remote-runtime-class",
        metavar="NAME",
        help="The provider's RuntimeClass for pods that name none.",
    ),
    click.option(
        "--routed-pod-network",
        is_flag=True,
        help="The consumer can reach the provider's pod IPs, so report them.",
    ),
    click.option(
        "--pod-api-server",
        metavar="URL",
        help="The consumer's API server as offloaded pods reach it.  [default: as vk does]",
    ),
    click.option(
        "--autonomy",
        is_flag=True,
        help="Keep pods bound to the node through an outage of any length.",
    ),
]


@dataclass(frozen=True)
class Workloads:
    pods: "PodOptions"
    resources: Mapping[str, str]  # Replaces what the provider has free.


def workload_options(command: Callable[..., Any]) -> Callable[..., Any]:
    """Add the flags, and pass them to `command` checked, as `workloads`. Raises VkError."""

    @functools.wraps(command)
    def with_workloads(*args: Any, **flags: Any) -> Any:
        from vk.node import placement
        from vk.pods import PodOptions

        named = {name: flags.pop(name) for name in _NAMED}
        pods = PodOptions(
            autonomy=flags.pop("autonomy"),
            routed_pod_network=flags.pop("routed_pod_network"),
            pod_api_server=flags.pop("pod_api_server"),
            placement=placement.Placement(
                placement.parse_selector(
                    flags.pop("remote_node_selector"), "--remote-node-selector"
                ),
                placement.parse_tolerations(flags.pop("remote_toleration"), "--remote-toleration"),
                placement.parse_runtime_class(
                    flags.pop("remote_runtime_class"), "--remote-runtime-class"
                ),
            ),
        )
        workloads = Workloads(pods, _resources(named, flags.pop("resource")))
        return command(*args, workloads=workloads, **flags)

    for option in reversed(_OPTIONS):
        with_workloads = option(with_workloads)
    return with_workloads


def check_values(chosen: "Json") -> "Placement":
    """Hold chart values to the rules of the flags that they become. Raises VkError."""
    from vk.install import values
    from vk.node import labels, placement
    from vk.pods.options import host_and_port

    labels.parse(values.label_items(chosen, "nodeLabels"), "nodeLabels in --values")
    if address := values.at(chosen, "nodeIp", str):
        options.ip(address, "nodeIp")
    if address := values.at(chosen, "podApiServer", str):
        host_and_port(address)
    capacity = values.at(chosen, "capacity", dict)
    amounts = [f"{name}={amount}" for name, amount in capacity.items() if amount is not None]
    _resources(dict.fromkeys(_NAMED), amounts, "capacity")
    selector = values.label_items(chosen, "remote.nodeSelector")
    runtime_class = values.at(chosen, "remote.runtimeClass", str)
    return placement.Placement(
        placement.parse_selector(selector, "remote.nodeSelector of --values"),
        runtime_class=placement.parse_runtime_class(runtime_class, "remote.runtimeClass"),
    )


def _resources(
    named: Mapping[str, str | None], items: Iterable[str], source: str = "--resource"
) -> dict[str, str]:
    from vk.node.placement import QUALIFIED_NAME

    given = [(f"--{name}", name, value) for name, value in named.items() if value is not None]
    for item in items:
        name, equals, value = item.partition("=")
        known = name in (*named, "ephemeral-storage") or name.startswith("hugepages-")
        if not equals or not re.fullmatch(QUALIFIED_NAME, name) or not (known or "/" in name):
            raise VkError(
                f"{source} {item!r} does not name a resource and an amount. "
                "Write it like nvidia.com/gpu=2 or ephemeral-storage=50Gi."
            )
        given.append((f"{source} {name}", name, value))
    resources: dict[str, str] = {}
    for flag, name, value in given:
        _check_amount(flag, name, value)
        if resources.setdefault(name, value) != value:
            raise VkError(f"{name} is given as both {resources[name]} and {value}. Keep one.")
    return resources


def _check_amount(flag: str, name: str, text: str) -> None:
    from vk.node.quantity import LARGEST, MILLI, parse

    counted = name == "pods" or "/" in name
    example = "8 or 500m" if name == "cpu" else "8" if counted else "512Mi or 16Gi"
    try:
        amount = parse(text) * (MILLI if name == "cpu" else 1)
    except ValueError:
        amount = None
    # In bytes, a fraction from the suffix m is a slip for M.
    fraction = amount is not None and amount.denominator > 1 and (counted or text.endswith("m"))
    if amount is None or fraction or amount > LARGEST:
        raise VkError(f"{text!r} is not a valid amount for {flag}. Write it like {example}.")
