"""vk revoke"""

import click

from vk.cli import options
from vk.cli.terminal import Steps
from vk.errors import VkError


@click.command()
@options.guest
@options.provider
@click.option("--force", is_flag=True, help="Delete its pods too.")
@click.option("--consumer-id", metavar="UID", help="Whose peering, if several have this name.")
def revoke(
    guest: str,
    remote_kubeconfig: str | None,
    remote_context: str | None,
    consumer_id: str | None,
    force: bool,
) -> None:
    """Withdraw GUEST's credentials, and remove what it has in the provider but its volumes.

    It needs only the provider. While the guest has pods, it names them and changes nothing.

    \b
    Examples:
      vk revoke acme
      vk revoke acme --remote-context cloud --force
    """
    import asyncio

    from vk.install import revoke as command
    from vk.kube import kubeconfig

    access = kubeconfig.load("provider", remote_kubeconfig, remote_context)
    with Steps() as say:
        outcome = asyncio.run(
            command.revoke(guest, access, say, consumer_id=consumer_id, force=force)
        )
    for note in outcome.notes:
        click.echo(f"{note}.")
    if outcome.may_still_run:
        raise VkError(f"{guest} is revoked, but {outcome.may_still_run}")
    click.echo(f"{guest} is revoked.")
