"""vk agent"""

import click

from vk.cli import options


@click.command()
@options.name
def agent(name: str) -> None:
    """Run the provider's agent of the peering NAME. The chart does this.

    \b
    Example:
      vk agent edge
    """
    import asyncio

    from vk.runtime import footprint

    footprint.import_aiohttp()
    from vk.daemon import agent as process

    asyncio.run(process.run(name))
