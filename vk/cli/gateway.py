"""vk gateway"""

from typing import TYPE_CHECKING

import click

from vk.cli import options

if TYPE_CHECKING:
    from vk.errors import PeeringRole


@click.command()
@options.name
@click.option("--side", type=click.Choice(["consumer", "provider"]), required=True)
def gateway(name: str, side: "PeeringRole") -> None:
    """Run one replica of a gateway, with its release's options. The chart does this.

    \b
    Example:
      vk gateway edge --side consumer
    """
    from vk.runtime import footprint

    with footprint.quick_imports():
        import uvloop

        from vk.daemon import gateway as process

        process.import_side(side)

    uvloop.run(process.run(name, side))
