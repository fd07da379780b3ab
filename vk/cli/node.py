"""vk node"""

import click

from vk.cli import options


@click.command()
@options.name
def node(name: str) -> None:
    """Run one replica of the virtual node NAME, with its release's options. The chart does this.

    \b
    Example:
      vk node edge
    """
    from vk.runtime import footprint

    with footprint.quick_imports():
        import uvloop

        from vk.daemon import installed

    uvloop.run(installed.run(name))
