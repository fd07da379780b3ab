"""The ports and objects that lead to the other cluster's endpoints. Pure functions."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import NamedTuple

from vk.gateway import ports, problems, shares, slices
from vk.gateway.ports import PortTable
from vk.gateway.problems import Problem
from vk.gateway.slices import Layout, Remote
from vk.kube.cache import Key
from vk.kube.resources import Json

_NO_PORT = (
    "The namespace of this Service holds its share of the gateway's ports, so new endpoints wait. "
    f"A port is free again {ports.QUARANTINE // 60} minutes after its endpoint has gone."
)
_NO_ADDRESSES = (
    f"A gateway takes at most {shares.MAX_ADDRESSES} ClusterIPs, and has none left for the pods of "
    "this Service in the other cluster. The Service leads to them, but they have no names, and an "
    "ingress controller may reach only some. Have the controller dial the Service's ClusterIP."
)


class Plan(NamedTuple):
    table: PortTable
    objects: list[tuple[Key, Json]]  # Each with the consumer's Service that it is for.
    problems: list[Problem]


def plan(
    remotes: Sequence[Remote],
    layout: Layout,
    table: PortTable,
    in_slices: Collection[tuple[str, int]],
    now: int,
) -> Plan:
    """Give the remote endpoints ports, and make the slices and Services that lead to them.

    An object uses a new port only once `layout` has it, so that all replicas listen there first.
    """
    wanted: dict[Key, set[str]] = {}
    layout = dataclasses.replace(layout, crowded=_crowded(remotes, layout))
    objects = []
    found = [Problem(key, problems.TOO_LARGE, _NO_ADDRESSES) for key in sorted(layout.crowded)]
    for remote in remotes:
        key = remote.service.key
        try:
            made, wanted[key] = list(layout.objects([remote])), slices.targets([remote])
            objects += [(key, each) for each in made]
        except Exception as error:  # One Service must not cost the others their slices.
            found.append(problems.unexpected(key, error))
    table = ports.allocate(table, set().union(*wanted.values()), in_slices, now)
    waiting = (key for key, targets in wanted.items() if not table.ports.keys() >= targets)
    return Plan(
        table, objects, found + [Problem(key, problems.TOO_LARGE, _NO_PORT) for key in waiting]
    )


def _crowded(remotes: Sequence[Remote], layout: Layout) -> set[Key]:
    """Return the Services that have a ClusterIP, and for whose endpoints no addresses are left."""
    left, wanted = shares.MAX_ADDRESSES, {}
    for service, local in remotes:
        count = len(layout.with_stand_ins(service, local))
        if service.headless:
            left -= count
        elif not service.external_name:
            left -= local is None
            wanted[service.key] = count
    return shares.largest({key: count for key, count in wanted.items() if count}, left)
