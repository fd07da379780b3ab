"""vk run"""

import contextlib
from pathlib import Path
from typing import Any

import click

from vk import config, names
from vk.cli import options
from vk.errors import VkError


@click.command(short_help="Run the virtual node in the foreground.")
@options.name
@options.consumer
@options.provider
@options.offload
@options.peering(for_run=True)
@options.state
@click.option(
    "--bind",
    metavar="IP",
    callback=options.each(config.parse_ip),
    help="Listen on this address only. Default: all.",
)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help=f"The kubelet API's port; 0 for any free one. Default: {names.KUBELET_PORT}, or another "
    "if that is a real kubelet's or in use.",
)
@options.metrics_port
def run(
    name: str,
    kubeconfig: str | None,
    context: str | None,
    remote_kubeconfig: str | None,
    remote_context: str | None,
    offload: tuple[str, ...],
    given: dict[str, Any],
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    bind: str | None,
    port: int | None,
    metrics_port: int,
) -> None:
    """Run the virtual node NAME until stopped. Its pods keep running when it stops.

    The first run needs an admin's kubeconfig for each cluster, and enrols the node. From then
    on vk talks to the consumer as that node only. Pods opt in with `runtimeClassName: NAME`.

    \b
    Examples:
      vk run edge --remote-kubeconfig provider.yaml
      vk run edge --remote-context cloud --offload default --offload ci=builds
    """
    import uvloop

    from vk import daemon, logs, serving
    from vk.identity import state as states
    from vk.identity.folders import default_folder
    from vk.identity.store import Folder, SecretStore, Store
    from vk.install import finalizers, machine, preflight, standalone
    from vk.install.granting import Scope
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api
    from vk.kube.credentials import ClusterAccess

    chosen = config.Options(**given)
    logs.configure(chosen.log_format, chosen.log_level)
    serving.tune_allocator()
    options.check_state(state_dir, state_secret)
    mapped = names.parse_offload(name, offload)

    def needed(consumer: ClusterAccess | VkError) -> ClusterAccess:
        if isinstance(consumer, VkError):
            raise consumer
        return consumer

    async def mapping(store: Store, consumer: ClusterAccess | VkError) -> dict[str, str]:
        if mapped or isinstance(consumer, ClusterAccess):
            return mapped or names.parse_offload(name, [needed(consumer).namespace])
        record = await states.load_record(store, name)
        return (record and record.terms.get("namespaces")) or names.parse_offload(name, ["default"])

    async def work() -> None:
        consumer = await machine.find_consumer(name, state_dir, kubeconfig, context)
        provider = kubeconfigs.load("provider", remote_kubeconfig, remote_context)
        if kubeconfigs.on_server():
            options.refuse_unnamed_provider(kubeconfig, context, remote_kubeconfig, remote_context)
        async with contextlib.AsyncExitStack() as stack:
            listener = stack.enter_context(
                machine.listen(name, bind) if port is None else serving.listen(bind, port, "--port")
            )
            monitor = serving.listen(bind, metrics_port, "--metrics-port") if metrics_port else None
            store: Store
            if state_secret:
                # In a pod of the provider, both are that pod's own account.
                in_provider = provider.context is None and needed(consumer).context is None
                keeper = provider if in_provider else needed(consumer)
                store = SecretStore(await stack.enter_async_context(Api(keeper)), *state_secret)
                namespaces = await mapping(store, consumer)
                if in_provider:
                    preflight.refuse_keys(namespaces, in_provider=state_secret[:1])
                else:
                    preflight.refuse_keys(namespaces, in_consumer=state_secret[:1])
            else:
                store = Folder(state_dir or default_folder(name, needed(consumer)))
                namespaces = await mapping(store, consumer)
                wish = standalone.Wish(
                    name,
                    Scope(namespaces, chosen.autonomy, chosen.approve_serving),
                    chosen.pod_security,
                    chosen.server,
                    chosen.certificate_lifetime,
                    chosen.placement,
                    bool(chosen.capacity),
                    kubeconfigs.ambiguity(kubeconfig, context),
                )
                await standalone.prepare(wish, store, consumer, provider)
            await daemon.run(name, namespaces, chosen, store, provider, listener, monitor)
            if isinstance(store, SecretStore):
                await finalizers.strip_if_uninstalled(
                    name, store.last_seen, chosen.server, provider, namespaces.values()
                )

    uvloop.run(work())
