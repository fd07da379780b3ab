"""vk enrol"""

import signal
from pathlib import Path

import click

from vk.cli import options


@click.command()
@options.name
@options.consumer
@options.declared("server")
@options.state
@options.declared("certificate_lifetime")
@click.option(
    "--drop-binding",
    metavar="NAME",
    help="Delete this ClusterRoleBinding at the end, even after a failure. For the chart's Job.",
)
def enrol(
    name: str,
    kubeconfig: str | None,
    context: str | None,
    server: str | None,
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    certificate_lifetime: int,
    drop_binding: str | None,
) -> None:
    """Give the node NAME its keys, or replace damaged or expired ones.

    It needs an admin's kubeconfig for the consumer. Keys that still work are kept, and a
    running vk picks up new ones by itself. `vk run` and `vk peer` enrol a new node themselves.

    \b
    Examples:
      vk enrol edge --state-dir /var/lib/vk
      vk enrol edge --state-secret vk-edge/vk-edge-keys
    """
    import asyncio

    from vk.install import enrol as command
    from vk.install.kubeconfigs import Kubeconfigs
    from vk.kube.resources import timestamp

    options.check_state(state_dir, state_secret)
    if drop_binding:
        # A Job's deadline sends SIGTERM. Treat it as Ctrl-C, so that the binding is still deleted.
        signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    keys, place = asyncio.run(
        command.run(
            name,
            Kubeconfigs(kubeconfig, context),
            server=server,
            lifetime=certificate_lifetime,
            state_dir=state_dir,
            state_secret=state_secret,
            drop_binding=drop_binding,
        )
    )
    click.echo(f"{name} is enrolled until {timestamp(keys.client.expires)}, in {place}.")
