"""vk run"""

import contextlib
from pathlib import Path

import click

from vk import names
from vk.cli import options
from vk.cli.workload_options import Workloads, workload_options
from vk.errors import VkError


@click.command(short_help="Run the virtual node in the foreground.")
@options.name
@options.consumer
@options.provider
@options.server
@options.offload
@options.state
@options.node
@click.option(
    "--service-ip",
    metavar="IP",
    callback=options.each(options.ip),
    help="The Node's address on k3s and RKE2 only: a ClusterIP that leads to vk.",
)
@click.option(
    "--bind",
    metavar="IP",
    callback=options.each(options.ip),
    help="Listen on this address only. Default: all.",
)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help=f"The kubelet API's port; 0 for any free one. Default: {names.KUBELET_PORT}, or another "
    "if that is a real kubelet's or in use.",
)
@options.supervisors
@workload_options
@options.approve_serving
@options.lifetime
@click.option(
    "--linger",
    metavar="SECONDS",
    type=click.IntRange(0, 300),
    default=0,
    help="When stopped, go on serving for this long while another replica takes over.",
)
@options.monitoring
def run(
    name: str,
    kubeconfig: str | None,
    context: str | None,
    remote_kubeconfig: str | None,
    remote_context: str | None,
    server: str | None,
    offload: tuple[str, ...],
    pod_security: str | None,
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    node_ip: str | None,
    node_labels: tuple[str, ...],
    service_ip: str | None,
    bind: str | None,
    port: int | None,
    distro: str | None,
    supervisors: tuple[str, ...],
    supervisor_tls_name: str | None,
    workloads: Workloads,
    approve_serving: bool,
    certificate_lifetime: int,
    linger: int,
    metrics_port: int,
    log_format: str,
    log_level: str,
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
    from vk.node import labels

    logs.configure(log_format, log_level)
    serving.tune_allocator()
    options.check_state(state_dir, state_secret)
    given = names.parse_offload(name, offload)
    chosen_labels = labels.parse(node_labels, "--node-label")

    def needed(consumer: ClusterAccess | VkError) -> ClusterAccess:
        if isinstance(consumer, VkError):
            raise consumer
        return consumer

    async def mapping(store: Store, consumer: ClusterAccess | VkError) -> dict[str, str]:
        if given or isinstance(consumer, ClusterAccess):
            return given or names.parse_offload(name, [needed(consumer).namespace])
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
                    Scope(namespaces, workloads.pods.autonomy, approve_serving),
                    pod_security,
                    server,
                    certificate_lifetime,
                    workloads.pods.placement,
                    bool(workloads.resources),
                    kubeconfigs.ambiguity(kubeconfig, context),
                )
                await standalone.prepare(wish, store, consumer, provider)
            settings = daemon.Settings(
                name=name,
                namespaces=namespaces,
                pods=workloads.pods,
                resources=workloads.resources,
                server=server,
                distro=distro,
                supervisors=supervisors,
                supervisor_tls_name=supervisor_tls_name,
                node_ip=node_ip,
                service_ip=service_ip,
                approve_serving=approve_serving,
                certificate_lifetime=certificate_lifetime,
                linger=linger,
                node_labels=chosen_labels,
            )
            await daemon.run(settings, store, provider, listener, monitor)
            if isinstance(store, SecretStore):
                await finalizers.strip_if_uninstalled(
                    name, store.last_seen, server, provider, namespaces.values()
                )

    uvloop.run(work())
