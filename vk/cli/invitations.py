"""vk invitations"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from vk.cli import options
from vk.cli import output as outputs

if TYPE_CHECKING:
    from vk.install.guests import Guest


@click.command()
@options.provider
@outputs.option
def invitations(remote_kubeconfig: str | None, remote_context: str | None, output: str) -> None:
    """List each guest, and each peering made without an invitation, with what it runs and uses.

    It needs only the provider. JSON and YAML also name the pods and the claims.

    \b
    Examples:
      vk invitations
      vk invitations --remote-context cloud -o json
    """
    import asyncio

    from vk.install import guests
    from vk.kube import kubeconfig
    from vk.kube.api import Api

    async def work() -> list[Guest]:
        async with Api(kubeconfig.load("provider", remote_kubeconfig, remote_context)) as api:
            return [guest for _, guest in await guests.find(api)]

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output, "guests")
    elif found:
        heads = ("NAME", "STATE", "EXPIRES", "NAMESPACES", "PODS", "CLAIMS", "REQUESTS", "QUOTA")
        outputs.table([heads, *map(_row, found)])
    else:
        click.echo("There are no guests and no peerings. `vk invite` makes an invitation.")


def _row(guest: Guest) -> tuple[str, ...]:
    from vk.install import guest_quota
    from vk.kube.quantity import readable

    requests = [
        f"{name}={readable(name, amount)}"
        for name, amount in guest.requests.items()
        if name != "pods"
    ]
    usual = guest_quota.defaults().items()
    quotas = (
        ",".join("=".join(limit) for limit in each.items() if limit not in usual)
        for each in guest.quota.values()
    )
    return (
        guest.name,
        guest.state,
        guest.expires or "-",
        ",".join(guest.namespaces) or "-",
        str(len(guest.pods)),
        str(len(guest.claims)),
        ",".join(requests) or "-",
        ";".join(dict.fromkeys(filter(None, quotas))) or "-",
    )
