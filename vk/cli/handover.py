"""vk handover"""

import signal

import click

from vk.cli import options


@click.command()
@options.name
@click.option("--consumer-id", metavar="UID", help="Given in the provider, and only there.")
@options.offload
def handover(name: str, consumer_id: str | None, offload: tuple[str, ...]) -> None:
    """Keep Helm from deleting what an earlier chart made. The chart's Job does this.

    \b
    Example:
      vk handover edge --offload shop
    """
    import asyncio

    from vk.install import handover as command
    from vk.peering.names import parse_offload

    # A Job's deadline sends SIGTERM. Treat it as Ctrl-C, so that the Job still drops its rights.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    kept = asyncio.run(command.run_as_job(name, consumer_id, parse_offload(name, offload)))
    click.echo(f"Objects handed over: {kept}.")
