"""The command line: one file a command, which parses, calls and prints.

Commands import the rest of vk only when they run, so that `--help` stays quick.
"""

import sys

import click

from vk import __version__
from vk.cli import output
from vk.cli.doctor import doctor
from vk.cli.enrol import enrol
from vk.cli.gateway import gateway
from vk.cli.invitations import invitations
from vk.cli.invite import invite
from vk.cli.liqo import liqo
from vk.cli.offload import offload
from vk.cli.peer import peer
from vk.cli.revoke import revoke
from vk.cli.run import run
from vk.cli.status import status
from vk.cli.unpeer import unpeer
from vk.cli.webhook import webhook
from vk.errors import VkError

__all__ = ["main"]


@click.group(context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(__version__, message="vk %(version)s")
def vk() -> None:
    """Make another Kubernetes cluster (the provider) a node of yours (the consumer).

    \b
    Examples:
      vk peer edge --remote-kubeconfig provider.yaml --image registry.example/vk:1
      vk run edge --remote-kubeconfig provider.yaml
    """


for command in (
    peer,
    offload,
    unpeer,
    status,
    doctor,
    invite,
    invitations,
    revoke,
    liqo,
    run,
    enrol,
    gateway,
    webhook,
):
    vk.add_command(command)


def main() -> None:
    cluster_flags: dict[str, str] = {}
    try:
        vk(obj=cluster_flags)
    except* VkError as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        click.echo(output.pastable(f"error: {error}", cluster_flags), err=True)
    sys.exit(1)  # click exits by itself on every other path.
