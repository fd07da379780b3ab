"""vk unpeer"""

from typing import TYPE_CHECKING

import click

from vk.cli import options, output
from vk.cli.terminal import Steps
from vk.errors import VkError

if TYPE_CHECKING:
    from vk.install.kubeconfigs import Kubeconfigs

TIMEOUT = 300
MAY_STILL_RUN = 3  # The exit status. 1 is for a failure, and 2 for a mistake in the command.


@click.command()
@options.name
@options.both_clusters
@click.option("--drain", is_flag=True, help="Evict the node's pods, within their budgets.")
@click.option(
    "--force",
    is_flag=True,
    help="Stop and delete the node's pods, and go on if the provider is gone. The exit status is "
    f"{MAY_STILL_RUN} if they may still run there.",
)
@click.option(
    "--provider-only",
    is_flag=True,
    help="With --force: the consumer is gone for good, so delete its pods and rights in the "
    "provider without it.",
)
@click.option(
    "--consumer-id",
    metavar="UID",
    help="With --provider-only: whose peering, if several consumers use this name.",
)
@click.option(
    "--delete-volumes",
    is_flag=True,
    help="Also delete the peering's volume claims in both clusters, with their data.",
)
@click.option(
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86400),
    default=TIMEOUT,
    help=f"How long to wait for evictions, and for pods to stop. Default: {TIMEOUT}.",
)
def unpeer(
    name: str,
    kubeconfigs: "Kubeconfigs",
    drain: bool,
    force: bool,
    provider_only: bool,
    consumer_id: str | None,
    delete_volumes: bool,
    timeout: int,
) -> None:
    """Remove the node NAME, and all that its peering made in either cluster.

    While the node has pods, it names them and changes nothing. A provider namespace stays if it
    was there before, or holds something of somebody else's. Volumes stay too, with their data
    and their namespace, unless --delete-volumes is given.

    \b
    Examples:
      vk unpeer edge --remote-kubeconfig provider.yaml
      vk unpeer edge --remote-context cloud --drain
      vk unpeer edge --remote-context cloud --force --provider-only
    """
    import asyncio

    from vk.install import revoke
    from vk.install import unpeer as command

    if drain and force:
        raise VkError("--drain and --force exclude each other. Give one.")
    if provider_only and not force:
        raise VkError(
            "--provider-only deletes running pods, and cannot list them first. Add --force."
        )
    if provider_only and kubeconfigs.names_consumer:
        raise VkError(
            "--provider-only uses no consumer. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )
    if consumer_id and not provider_only:
        raise VkError("--consumer-id has a use only with --provider-only. Leave it out.")
    with Steps() as say:
        if provider_only:
            work = revoke.revoke(
                name,
                kubeconfigs.provider(),
                say,
                consumer_id=consumer_id,
                force=True,
                grace=timeout,
                delete_volumes=delete_volumes,
            )
        else:
            request = command.UnpeerRequest(name, drain, force, timeout, delete_volumes)
            work = command.remove(request, kubeconfigs, say)
        outcome = asyncio.run(work)
    for note in outcome.notes:
        click.echo(output.pastable(f"{note}."))
    if outcome.may_still_run:
        click.echo(f"error: the peering {name} is removed, but {outcome.may_still_run}", err=True)
        raise SystemExit(MAY_STILL_RUN)
    click.echo(f"The peering {name} is removed{' from the provider' if provider_only else ''}.")
