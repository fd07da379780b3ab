"""vk status"""

from __future__ import annotations

import shlex
import sys
import time
from dataclasses import dataclass
from typing import TYPE_CHECKING

import click

from vk.cli import options
from vk.cli import output as outputs
from vk.errors import VkError
from vk.kube.quantity import readable

if TYPE_CHECKING:
    from vk.diagnose.status import PeeringStatus
    from vk.kube.api import Api
    from vk.peering.report import TunnelState

WATCH_INTERVAL = 2.0
CLEAR_SCREEN = "\x1b[H\x1b[J"


@dataclass(frozen=True)
class _Seen:
    peerings: list[PeeringStatus]
    flags: dict[str, list[str] | None]  # By the peering's name.


@click.command()
@options.any_node
@options.consumer
@outputs.option
@click.option("--watch", "-w", is_flag=True, help="Show each change, until Ctrl-C.")
def status(
    name: str | None, kubeconfig: str | None, context: str | None, output: str, watch: bool
) -> None:
    """Show each peering and Liqo node, or only NAME: readiness, the tunnel to each server, the
    provider, namespaces, options, version, room, pods, held pods by reason, left-over claims,
    certificates, the link, and each condition that fails.

    It needs only the consumer. To test the path of logs and exec, run `vk doctor`.

    \b
    Examples:
      vk status
      vk status edge --watch
      vk status edge -o json
    """
    import asyncio

    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    async def work() -> None:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            if watch:
                await _watch(api, name, output)
            else:
                _print(await _read(api, name), output)

    try:
        asyncio.run(work())
    except KeyboardInterrupt:
        if not watch:
            raise


async def _read(api: Api, name: str | None) -> _Seen:
    from vk.diagnose.snapshot import take_snapshot
    from vk.diagnose.status import describe, flags

    snapshot = await take_snapshot(api, name)
    return _Seen(describe(snapshot), {each.name: flags(each) for each in snapshot.virtual_nodes})


async def _watch(api: Api, name: str | None, output: str) -> None:
    """Print the status whenever it changes, until cancelled. Only the first error is raised.

    A terminal's table is redrawn in place at each reading, under the time of that reading.
    """
    import asyncio

    redraw = output == "table" and sys.stdout.isatty()
    shown: _Seen | str | None = None
    while True:
        began = time.monotonic()
        try:
            seen: _Seen | str = await _read(api, name)
        except VkError as error:
            if shown is None:
                raise
            seen = outputs.pastable(outputs.plain(f"error: {error}"))
        if redraw:
            click.echo(f"{CLEAR_SCREEN}As of {time.strftime('%X')}. Ctrl-C ends this.\n")
        if redraw or seen != shown:
            if isinstance(seen, str):
                click.echo(seen, err=True)
            else:
                if shown and not redraw and output != "json":
                    click.echo("---")
                _print(seen, output)
        shown = seen
        # A reading lists the nodes' pods, so a large consumer gets as long a rest as it worked.
        await asyncio.sleep(max(WATCH_INTERVAL, time.monotonic() - began))


def _print(seen: _Seen, output: str) -> None:
    if output != "table":
        outputs.document(seen.peerings, output)
    elif seen.peerings:
        _show(seen.peerings, seen.flags)
    else:
        click.echo(outputs.NO_PEERINGS)


def _show(peerings: list[PeeringStatus], flags: dict[str, list[str] | None]) -> None:
    heads = ("NAME", "KIND", "STATUS", "TUNNELS", "PROVIDER", "PODS", "CERTIFICATE UNTIL")
    rows = [heads, *map(_row, peerings)]
    if any(each.network for each in peerings):
        links = [f"link {each.network.link}" if each.network else "-" for each in peerings]
        rows = [(*row, link) for row, link in zip(rows, ["NETWORK", *links], strict=True)]
    outputs.table(rows)
    if daemons := [_setup(each, flags[each.name]) for each in peerings if each.version]:
        click.echo()
        outputs.table([("NAME", "VERSION", "RUNS IN", "NAMESPACES", "OPTIONS"), *daemons])
    if room := [row for p in peerings for row in _capacity(p)]:
        click.echo()
        outputs.table([("NAME", "RESOURCE", "OFFERED", "USED", "FREE"), *room])
    if tunnels := [(p.name, t.server, _state(t)) for p in peerings for t in p.tunnels]:
        click.echo()
        outputs.table([("NAME", "SERVER", "TUNNEL"), *tunnels])
    if labelled := [row for p in peerings for row in _labelled(p)]:
        click.echo()
        outputs.table([("NAME", "LABELLED NAMESPACE", "IN THE PROVIDER", "STATE"), *labelled])
    if held := [(p.name, why, str(n)) for p in peerings for why, n in p.held.items()]:
        click.echo()
        outputs.table([("NAME", "HELD FOR", "PODS"), *held])
    if left := [row for p in peerings for row in _left_over(p)]:
        click.echo()
        outputs.table([("NAME", "CLAIM LEFT OVER IN THE PROVIDER", "REASON"), *left])
    if problems := [f"{p.name}: {problem}" for p in peerings for problem in p.problems]:
        lines = ["", *map(outputs.plain, problems), "`vk doctor` gives the remedy."]
        click.echo(outputs.pastable("\n".join(lines)))


def _row(peering: PeeringStatus) -> tuple[str, ...]:
    tunnels, certificates = peering.tunnels, peering.certificates
    return (
        peering.name,
        peering.kind,
        "Ready" if peering.ready else "NotReady",
        f"{sum(each.connected for each in tunnels)}/{len(tunnels)}" if tunnels else "-",
        {True: "reachable", False: "unreachable", None: "-"}[peering.provider_reachable],
        f"{peering.pods.running}/{peering.pods.total}",
        min(filter(None, (certificates.client, certificates.serving)), default="-"),
    )


def _setup(peering: PeeringStatus, flags: list[str] | None) -> tuple[str, ...]:
    """Return a peering's row of the table of versions, namespaces and options."""
    namespaces = ",".join(map("=".join, (peering.namespaces or {}).items()))
    quoted = "unknown" if flags is None else shlex.join(flags)
    return peering.name, peering.version or "-", peering.run_on or "-", namespaces, quoted or "-"


def _capacity(peering: PeeringStatus) -> list[tuple[str, ...]]:
    """Return a table row for each of the node's resources."""
    return [
        (peering.name, name, *(readable(name, n) for n in (each.offered, each.used, each.free)))
        for name, each in peering.capacity.items()
    ]


def _labelled(peering: PeeringStatus) -> list[tuple[str, str, str, str]]:
    """Return a table row for each namespace that a label offloads, or has offloaded."""
    if not (labelled := peering.labelled):
        return []
    rows = []
    for each in labelled.namespaces:
        state = "Waiting" if each.is_served and not each.ready else str(each.state)
        note = f": {each.note}" if each.note else ""
        rows.append((peering.name, each.namespace, each.name, state + note))
    if more := labelled.total - len(rows):
        rows.append((peering.name, f"and {more} more", "-", "-"))
    return rows


def _left_over(peering: PeeringStatus) -> list[tuple[str, str, str]]:
    """Return a table row for each PersistentVolumeClaim left over in the provider."""
    if not (volumes := peering.volumes):
        return []
    rows = [(peering.name, each.claim, str(each.reason)) for each in volumes.left_over]
    if more := volumes.left_over_total - len(rows):
        rows.append((peering.name, f"and {more} more", "-"))
    return rows


def _state(tunnel: TunnelState) -> str:
    """Describe a tunnel as up, or as down with its error."""
    if not tunnel.connected:
        return f"down: {tunnel.error}"
    return f"up, via {tunnel.via}" if tunnel.via else "up"
