"""vk router"""

from typing import TYPE_CHECKING

import click

from vk.cli import options

if TYPE_CHECKING:
    from vk.errors import PeeringRole


@click.command()
@options.name
@click.option("--side", type=click.Choice(["consumer", "provider"]), required=True)
@click.option("--namespace", required=True, help="The release's namespace.")
@click.option("--node", required=True, help="The name of this node.")
@click.option("--addresses", required=True, help="The node's addresses, with commas between.")
@options.declared("log_format")
@options.declared("log_level")
def router(
    name: str,
    side: "PeeringRole",
    namespace: str,
    node: str,
    addresses: str,
    log_format: str,
    log_level: str,
) -> None:
    """Lead this node's traffic for the other cluster's pod IPs to a gateway. The chart does this.

    \b
    Example:
      vk router edge --side consumer --namespace vk-edge --node worker-1 --addresses 192.0.2.7
    """
    import uvloop

    from vk import logs
    from vk.daemon import router as process

    logs.configure(log_format, log_level)
    uvloop.run(process.run(name, namespace, side, node, addresses))
