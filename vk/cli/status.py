"""vk status"""

from typing import Any

import click

from vk.cli import options
from vk.cli import output as outputs


@click.command(short_help="Show each peering and its tunnels.")
@click.argument("name", required=False)
@options.consumer
@outputs.option
def status(name: str | None, kubeconfig: str | None, context: str | None, output: str) -> None:
    """Show each peering and Liqo node, or only NAME: readiness, the tunnel to each server, the
    provider, pods, held pods by reason, certificates, and what would keep pods off.

    It needs only the consumer. To test the path of logs and exec, run `vk doctor`.

    \b
    Examples:
      vk status
      vk status edge -o json
    """
    import asyncio

    from vk.diagnose import survey
    from vk.diagnose.status import describe
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    async def work() -> dict[str, Any]:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            return describe(await survey.take(api, name))

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output)
    elif found["peerings"]:
        _show(found["peerings"])
    else:
        click.echo(outputs.NONE)


def _show(peerings: list[dict[str, Any]]) -> None:
    heads = ("NAME", "KIND", "STATUS", "TUNNELS", "PROVIDER", "PODS", "CERTIFICATE UNTIL")
    outputs.table([heads, *map(_row, peerings)])
    tunnels = [(p["name"], t["server"], _state(t)) for p in peerings for t in p["tunnels"]]
    if tunnels:
        click.echo()
        outputs.table([("NAME", "SERVER", "TUNNEL"), *tunnels])
    if held := [(p["name"], why, str(n)) for p in peerings for why, n in p["held"].items()]:
        click.echo()
        outputs.table([("NAME", "HELD FOR", "PODS"), *held])
    if problems := [f"{p['name']}: {problem}" for p in peerings for problem in p["problems"]]:
        click.echo("\n".join(["", *map(outputs.plain, problems), "`vk doctor` gives the remedy."]))


def _row(peering: dict[str, Any]) -> tuple[str, ...]:
    tunnels = peering["tunnels"]
    return (
        peering["name"],
        peering["kind"],
        "Ready" if peering["ready"] else "NotReady",
        f"{sum(each['connected'] for each in tunnels)}/{len(tunnels)}" if tunnels else "-",
        {True: "reachable", False: "unreachable", None: "-"}[peering["providerReachable"]],
        "{running}/{total}".format_map(peering["pods"]),
        min(filter(None, peering["certificates"].values()), default="-"),
    )


def _state(tunnel: dict[str, Any]) -> str:
    if not tunnel["connected"]:
        return f"down: {tunnel['error']}"
    return f"up, via {tunnel['via']}" if tunnel["via"] else "up"
