"""vk gateway"""

from typing import TYPE_CHECKING, Any

import click

from vk.cli import options
from vk.peering import config, names

if TYPE_CHECKING:
    from vk.errors import PeeringRole


@click.command()
@options.name
@click.option("--side", type=click.Choice(["consumer", "provider"]), required=True)
@click.option("--consumer-id", default="", metavar="UID", help="Needed in the provider.")
@click.option("--remote-kubeconfig", metavar="FILE", help="Dial through this API server.")
@options.offload
@options.declared(
    "expose", "link_address", "guest", "routed_pod_network", "log_format", "log_level"
)
def gateway(
    name: str,
    side: "PeeringRole",
    consumer_id: str,
    remote_kubeconfig: str | None,
    offload: tuple[str, ...],
    **given: Any,
) -> None:
    """Run one replica of a gateway. The chart does this for `vk peer --network`.

    With --remote-kubeconfig or --link-address it dials the other gateway. Otherwise it listens.

    \b
    Example:
      vk gateway edge --side consumer --offload shop --link-address 203.0.113.9:8443
    """
    import uvloop

    from vk import logs
    from vk.daemon import gateway as process

    chosen = config.Options(network=True, **given)
    logs.configure(chosen.log_format, chosen.log_level)
    peering = names.Peering(
        name, consumer_id, names.parse_offload(name, offload), guest=chosen.guest
    )
    uvloop.run(process.run(peering, chosen, side, remote_kubeconfig))
