"""vk webhook"""

from pathlib import Path

import click

from vk.cli import options


@click.command()
@options.name
@click.option(
    "--keys",
    metavar="DIR",
    required=True,
    type=click.Path(path_type=Path),
    help="The folder with tls.crt and tls.key.",
)
@options.declared("log_format", "log_level")
def webhook(name: str, keys: Path, log_format: str, log_level: str) -> None:
    """Run one replica of the admission webhook. The chart does this for --place.

    \b
    Example:
      vk webhook edge --keys /etc/vk/webhook
    """
    import asyncio

    from vk import logs
    from vk.webhook import server

    logs.configure(log_format, log_level)
    asyncio.run(server.run(name, keys))
