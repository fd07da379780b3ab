"""vk status"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from vk.cli import options
from vk.cli import output as outputs

if TYPE_CHECKING:
    from vk.diagnose.status import PeeringStatus
    from vk.peering.report import TunnelState


@click.command()
@click.argument("name", required=False)
@options.consumer
@outputs.option
def status(name: str | None, kubeconfig: str | None, context: str | None, output: str) -> None:
    """Show each peering and Liqo node, or only NAME: readiness, the tunnel to each server, the
    provider, namespaces, options, version, room, pods, held pods by reason, left-over claims,
    certificates, the link, and each condition that fails.

    It needs only the consumer. To test the path of logs and exec, run `vk doctor`.

    \b
    Examples:
      vk status
      vk status edge -o json
    """
    import asyncio

    from vk.diagnose.snapshot import take_snapshot
    from vk.diagnose.status import describe
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    async def work() -> list[PeeringStatus]:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            return describe(await take_snapshot(api, name))

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output)
    elif found:
        _show(found)
    else:
        click.echo(outputs.NO_PEERINGS)


def _show(peerings: list[PeeringStatus]) -> None:
    heads = ("NAME", "KIND", "STATUS", "TUNNELS", "PROVIDER", "PODS", "CERTIFICATE UNTIL")
    rows = [heads, *map(_row, peerings)]
    if any(each.network for each in peerings):
        links = [f"link {each.network.link}" if each.network else "-" for each in peerings]
        rows = [(*row, link) for row, link in zip(rows, ["NETWORK", *links], strict=True)]
    outputs.table(rows)
    if daemons := [each for each in peerings if each.version]:
        click.echo()
        outputs.table(
            [("NAME", "VERSION", "RUNS IN", "NAMESPACES", "OPTIONS"), *map(_setup, daemons)]
        )
    if room := [
        (p.name, k, r.offered, r.used, r.free) for p in peerings for k, r in p.capacity.items()
    ]:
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


def _setup(peering: PeeringStatus) -> tuple[str, ...]:
    """Return a peering's row of the table of versions, namespaces and options."""
    namespaces = ",".join(map("=".join, (peering.namespaces or {}).items()))
    flags = "unknown" if peering.options is None else " ".join(peering.options)
    return peering.name, peering.version or "-", peering.run_on or "-", namespaces, flags or "-"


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
