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
    timeout: int,
) -> None:
    """Remove the node NAME, and all that its peering made in either cluster.

    While the node has pods, it names them and changes nothing. A provider namespace stays if it
    was there before, or holds something of somebody else's, such as a volume.

    \b
    Examples:
      vk unpeer edge --remote-kubeconfig provider.yaml
      vk unpeer edge --remote-context cloud --drain
    """
    import asyncio

    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api
    from vk.peering import unpeer as removal

    if drain and force:
        raise VkError("--drain and --force exclude each other. Give one.")
    consumer = kubeconfigs.load("consumer", kubeconfig, context)

    async def work() -> list[str]:
        async with contextlib.AsyncExitStack() as stack:
            admin = await stack.enter_async_context(Api(consumer))
            remote: Api | VkError
            try:
                provider = kubeconfigs.load("provider", remote_kubeconfig, remote_context)
                remote = await stack.enter_async_context(Api(provider))
            except VkError as error:
                remote = error  # Its kubeconfig may have gone with it.
            wish = removal.Wish(name, drain, force, timeout)
            return await removal.remove(wish, admin, remote, options.say)

    for note in asyncio.run(work()):
        click.echo(f"{note}.")
    click.echo(f"The peering {name} is removed.")
