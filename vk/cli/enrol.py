"""vk enrol"""

from pathlib import Path

import click

from vk.cli import options
from vk.errors import VkError


@click.command(short_help="Give a node keys, or repair them.")
@options.name
@options.consumer
@options.provider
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
    remote_kubeconfig: str | None,
    remote_context: str | None,
    server: str | None,
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    certificate_lifetime: int,
    drop_binding: str | None,
) -> None:
    """Give the node NAME its keys, or replace damaged or expired ones.

    It needs an admin's kubeconfig for the consumer. Keys that still work are kept, and a
    running vk picks up new ones by itself. `vk run` and `vk peer` enrol a new node themselves.
    With --remote-kubeconfig or --remote-context, the --state-secret is in the provider.

    \b
    Examples:
      vk enrol edge --state-dir /var/lib/vk
      vk enrol edge --state-secret vk-edge/vk-edge-keys
    """
    import asyncio
    import contextlib
    import signal

    from vk.identity.folders import default_folder
    from vk.identity.store import Folder, SecretStore, Store
    from vk.install import checks
    from vk.install import enrol as enrolment
    from vk.kube import cluster
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api
    from vk.kube.resources import CLUSTER_ROLE_BINDINGS, RUNTIME_CLASSES, timestamp
    from vk.layout import Side

    options.check_state(state_dir, state_secret)
    in_provider = bool(remote_kubeconfig or remote_context)
    if in_provider and not state_secret:
        raise VkError("the provider can hold keys only in a Secret. Name it with --state-secret.")
    access = kubeconfigs.load("consumer", kubeconfig, context)
    in_pod = access.context is None

    async def work() -> None:
        async with contextlib.AsyncExitStack() as stack:
            keeper = admin = await stack.enter_async_context(Api(access))
            if drop_binding:
                stack.push_async_callback(admin.delete, CLUSTER_ROLE_BINDINGS.named(drop_binding))
                # A Job's deadline ends it with SIGTERM, which asyncio's Ctrl-C then unwinds.
                signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
            await cluster.reach(admin)
            await checks.rights(admin, enrolment.RULES)
            doubt = kubeconfigs.ambiguity(kubeconfig, context)
            if doubt and not await admin.find(RUNTIME_CLASSES.named(name)):
                raise VkError(doubt)
            if in_provider:
                provider = kubeconfigs.load("provider", remote_kubeconfig, remote_context)
                keeper = await stack.enter_async_context(Api(provider))
                await cluster.reach(keeper)
            store: Store
            route = None
            if state_secret:
                side = Side(keeper, name, await cluster.cluster_id(admin))
                store = SecretStore(keeper, *state_secret, side.labels)
                if not in_pod:
                    route = await enrolment.route_for_pods(
                        admin, store, name, server, in_provider=in_provider
                    )
            else:
                store = Folder(state_dir or default_folder(name, access))
            state = await enrolment.enrol(
                admin, store, name, server=server, lifetime=certificate_lifetime, route=route
            )
        click.echo(f"{name} is enrolled until {timestamp(state.client.expires)}, in {store.where}.")

    asyncio.run(work())
