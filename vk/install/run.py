"""`vk run`: find the clusters, the keys and a port, set the peering up, and start the daemon."""

import contextlib
import dataclasses
import hashlib
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from vk.daemon import node as daemon
from vk.errors import VkError
from vk.identity import state
from vk.identity.folders import default_folder, fingerprint
from vk.identity.store import Folder, SecretStore, Store
from vk.install import finalizers, preflight, run_setup
from vk.install.kubeconfigs import Kubeconfigs
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.backoff import Backoff
from vk.kube.credentials import ClusterAccess
from vk.kube.errors import KubeError
from vk.kube.resources import SERVICES
from vk.logs import FaultLog
from vk.peering.config import Options
from vk.peering.names import KUBELET_PORT, parse_offload
from vk.peering.placement import Place
from vk.runtime import serving

log = logging.getLogger(__name__)

AGENT_FOLDER = Path("/etc/rancher/node")  # Where a k3s or RKE2 node keeps its password.
SPARE_PORTS = range(20250, 30000)  # Below the NodePorts, and the ports of outgoing connections.
PORTS_TRIED = 8


async def run(
    name: str,
    kubeconfigs: Kubeconfigs,
    options: Options,
    *,
    offload: Sequence[str],
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    bind: str | None,
    port: int | None,
    metrics_port: int,
) -> None:
    """Serve until stopped. Raises VkError.

    With `state_secret`, as in the chart's pods, the peering must already be set up.
    """
    if not state_secret:
        _refuse_what_needs_the_chart(options)
    serving.tune_allocator()
    mapped = parse_offload(name, offload)
    consumer = await _find_consumer(name, state_dir, kubeconfigs.file, kubeconfigs.context)
    provider = kubeconfigs.provider()
    if kubeconfig.on_server():
        kubeconfigs.require_one_named()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(name, bind, port))
        monitor = serving.listen(bind, metrics_port, "--metrics-port") if metrics_port else None
        # Shared, so that the daemon starts on the connections that the checks have opened.
        remote = await stack.enter_async_context(Api(provider))
        store: Store
        if state_secret:
            # In a pod of the provider, both clusters default to that pod's own account.
            in_provider = provider.context is None and _required(consumer).context is None
            api = Api(provider if in_provider else _required(consumer))
            store = SecretStore(await stack.enter_async_context(api), *state_secret)
            mapped = mapped or await _default_namespaces(name, store, consumer)
            if in_provider:
                preflight.refuse_keys(mapped, in_provider=state_secret[:1])
            else:
                preflight.refuse_keys(mapped, in_consumer=state_secret[:1])
                if options.network and not options.service_ip:
                    address = await _own_service_ip(api, state_secret[0], name)
                    options = dataclasses.replace(options, service_ip=address)
        else:
            store = Folder(state_dir or default_folder(name, _required(consumer)))
            mapped = mapped or await _default_namespaces(name, store, consumer)
            request = run_setup.RunRequest(name, mapped, options, kubeconfigs.ambiguity())
            await run_setup.prepare(request, store, consumer, remote)
        await daemon.run(name, mapped, options, store, remote, listener, monitor)
        if isinstance(store, SecretStore):
            await finalizers.strip_if_uninstalled(name, store.last_seen, options, provider, mapped)


def _refuse_what_needs_the_chart(options: Options) -> None:
    needs = {
        "--network needs a gateway in each cluster": options.network,
        "--place needs an admission webhook": options.placed(Place.ALWAYS, Place.OVERFLOW),
        "--guest needs an invitation's credentials": options.guest,
    }
    if need := next((text for text, given in needs.items() if given), None):
        raise VkError(f"{need}, which `vk run` does not install. Use `vk peer` instead.")


async def _own_service_ip(consumer: Api, namespace: str, name: str) -> str:
    """With --network, the chart cannot pass it in the environment."""
    faults, backoff = FaultLog(log), Backoff()
    while True:
        try:
            service = await consumer.get(SERVICES.at(namespace, f"vk-{name}"))
            return str(service["spec"]["clusterIP"])
        except KubeError as error:
            faults.report(str(error), error.code)
        await backoff.wait()


def _required(consumer: ClusterAccess | VkError) -> ClusterAccess:
    if isinstance(consumer, VkError):
        raise consumer
    return consumer


async def _default_namespaces(
    name: str, store: Store, consumer: ClusterAccess | VkError
) -> dict[str, str]:
    """The context's namespace or, with no kubeconfig, those that the node was enrolled with."""
    if isinstance(consumer, ClusterAccess):
        return parse_offload(name, [consumer.namespace])
    record = await state.load_record(store, name)
    return (record and record.terms.get("namespaces")) or parse_offload(name, ["default"])


def spare_ports(name: str) -> list[int]:
    """These must be the same at every start, since the Lease's holder includes the port."""
    start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
    return [SPARE_PORTS[(start + step) % len(SPARE_PORTS)] for step in range(PORTS_TRIED)]


def _listen(name: str, address: str | None, given: int | None) -> socket.socket:
    """The kubelet API's socket. Raises VkError."""
    if given is not None:
        return serving.listen(address, given, "--port")
    # On a real node, leave the usual port free even if its kubelet is restarting right now.
    usual = [] if AGENT_FOLDER.exists() else [KUBELET_PORT]
    for port in (*usual, *spare_ports(name)):
        with contextlib.suppress(VkError):
            return serving.listen(address, port, "--port")
    return serving.listen(address, 0, "--bind")


async def _enrolled_from(
    name: str, folder: Path | None, context: str | None
) -> ClusterAccess | None:
    """The default kubeconfig from which this node was enrolled, if any.

    kubectl may prefer another by now, but a restart has to return to the cluster with its pods.
    """
    for file in kubeconfig.default_files("consumer"):
        with contextlib.suppress(VkError):
            access = kubeconfig.load("consumer", file, context)
            record = await state.load_record(Folder(folder or default_folder(name, access)), name)
            if record and record.terms.get("consumer") == fingerprint(access):
                return access
    return None


async def _find_consumer(
    name: str, folder: Path | None, file: str | None, context: str | None
) -> ClusterAccess | VkError:
    """The admin's credentials. If there are none, the error: an enrolled node can do without."""
    by_default = not file and kubeconfig.on_server()
    if by_default and (access := await _enrolled_from(name, folder, context)):
        return access
    try:
        access = kubeconfig.load("consumer", file, context)
    except kubeconfig.NoKubeconfig as error:
        return error
    if by_default and folder and await state.load_record(Folder(folder), name):
        with contextlib.suppress(VkError):
            return kubeconfig.load("consumer", kubeconfig.HOME_FILE, context)
        # The node was enrolled with some other kubeconfig, so this one may be the wrong cluster.
        return kubeconfig.NoKubeconfig("no --kubeconfig for the consumer. Give an admin's.")
    return access
