"""vk unpeer"""

import contextlib

import click

from vk.cli import options
from vk.errors import VkError

TIMEOUT = 300


@click.command(short_help="Remove a peering from both clusters.")
@options.name
@options.consumer
@options.provider
@click.option("--drain", is_flag=True, help="Evict the node's pods, within their budgets.")
@click.option(
    "--force", is_flag=True, help="Delete the node's pods, and go on if the provider is gone."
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
    "--timeout",
    metavar="SECONDS",
    type=click.IntRange(1, 86400),
    default=TIMEOUT,
    help=f"How long to wait for evictions, and for pods to stop. Default: {TIMEOUT}.",
)
def unpeer(
    name: str,
    kubeconfig: str | None,
    context: str | None,
    remote_kubeconfig: str | None,
    remote_context: str | None,
    drain: bool,
    force: bool,
    provider_only: bool,
    consumer_id: str | None,
    timeout: int,
) -> None:
    """Remove the node NAME, and all that its peering made in either cluster.

    While the node has pods, it names them and changes nothing. A provider namespace stays if it
    was there before, or holds something of somebody else's, such as a volume.

    \b
    Examples:
      vk unpeer edge --remote-kubeconfig provider.yaml
      vk unpeer edge --remote-context cloud --drain
      vk unpeer edge --remote-context cloud --force --provider-only
    """
    import asyncio

    from vk.install import unpeer as removal
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    if drain and force:
        raise VkError("--drain and --force exclude each other. Give one.")
    if provider_only and not force:
        raise VkError(
            "--provider-only deletes running pods, and cannot list them first. Add --force."
        )
    if provider_only and (kubeconfig or context):
        raise VkError(
            "--provider-only uses no consumer. "
            "Choose the provider with --remote-kubeconfig or --remote-context."
        )
    if consumer_id and not provider_only:
        raise VkError("--consumer-id has a use only with --provider-only. Leave it out.")
    wish = removal.Wish(name, drain, force, timeout)

    async def from_provider() -> list[str]:
        async with Api(kubeconfigs.load("provider", remote_kubeconfig, remote_context)) as remote:
            return await removal.remove_from_provider(wish, remote, consumer_id, options.say)

    async def from_both() -> list[str]:
        try:
            consumer = kubeconfigs.load("consumer", kubeconfig, context)
        except VkError as error:
            raise VkError(f"{error} {removal.CONSUMER_GONE}") from None
        async with contextlib.AsyncExitStack() as stack:
            admin = await stack.enter_async_context(Api(consumer))
            remote: Api | VkError
            try:
                provider = kubeconfigs.load("provider", remote_kubeconfig, remote_context)
                remote = await stack.enter_async_context(Api(provider))
            except VkError as error:
                remote = error  # Its kubeconfig may have gone with it.
            return await removal.remove(wish, admin, remote, options.say)

    for note in asyncio.run(from_provider() if provider_only else from_both()):
        click.echo(f"{note}.")
    click.echo(f"The peering {name} is removed{' from the provider' if provider_only else ''}.")
