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

    with footprint.quick_imports():
        from vk.daemon import agent as process

    asyncio.run(process.run(name))
