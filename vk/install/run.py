"""`vk run`: find the clusters, the keys and a port, set the peering up, and start the daemon."""

import contextlib
import hashlib
import socket
from collections.abc import Sequence
from pathlib import Path

from vk.agent import namespaces
from vk.daemon import node as daemon
from vk.errors import VkError
from vk.identity import state
from vk.identity.folders import default_folder, fingerprint
from vk.identity.store import Folder, SecretStore, Store
from vk.install import preflight, run_setup
from vk.install.kubeconfigs import Kubeconfigs
from vk.kube import kubeconfig
from vk.kube.api import Api
from vk.kube.credentials import ClusterAccess
from vk.peering.conditions import Conditions
from vk.peering.config import Options
from vk.peering.live import LiveOptions
from vk.peering.names import KUBELET_PORT, Peering, parse_offload
from vk.peering.placement import Place
from vk.peering.remote import Fixed
from vk.runtime import process, serving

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

    With `state_secret`, the peering must be set up already, and its keys in that Secret.
    """
    _refuse_what_needs_the_chart(options)
    process.tune_allocator()
    mapped = parse_offload(name, offload)
    consumer = await _find_consumer(name, state_dir, kubeconfigs.file, kubeconfigs.context)
    provider = kubeconfigs.provider()
    if kubeconfig.on_server():
        kubeconfigs.require_one_named()
    async with contextlib.AsyncExitStack() as stack:
        listener = stack.enter_context(_listen(name, bind, port))
        monitor = serving.listen(bind, metrics_port, "--metrics-port") if metrics_port else None
        store: Store
        if state_secret:
            api = await stack.enter_async_context(Api(_required(consumer)))
            store = SecretStore(api, *state_secret)
        else:
            store = Folder(state_dir or default_folder(name, _required(consumer)))
        mapped = mapped or await _default_namespaces(name, store, consumer)
        if state_secret:
            preflight.refuse_keys(mapped, in_consumer=state_secret[:1])
        else:
            request = run_setup.RunRequest(name, mapped, options, kubeconfigs.ambiguity())
            async with Api(provider) as remote:
                await run_setup.prepare(request, store, consumer, remote)
        live, conditions = LiveOptions(options, mapped), Conditions()

        async def keep_namespaces(remote: Api, peering: Peering) -> None:
            await namespaces.keep(remote, peering, live, conditions)

        source = Fixed(provider, name, (await state.wait_for(store, name)).record.consumer_id)
        await daemon.run(
            name,
            live,
            store,
            source,
            listener,
            monitor,
            conditions=conditions,
            also=keep_namespaces,
        )


def _refuse_what_needs_the_chart(options: Options) -> None:
    needs = {
        "--network needs a gateway in each cluster": options.network,
        "--place needs an admission webhook": options.placed(Place.ALWAYS, Place.OVERFLOW),
        "--dynamic-namespaces needs an agent in the provider": options.dynamic_namespaces,
        "--guest needs an invitation's credentials": options.guest,
        "--remote-server is for vk's pods": options.remote_server,
        "--dial-from provider needs an agent there": options.dial_from == "provider",
    }
    if need := next((text for text, given in needs.items() if given), None):
        raise VkError(f"{need}, which `vk run` does not install. Use `vk peer` instead.")


def _required(consumer: ClusterAccess | VkError) -> ClusterAccess:
    """Return the credentials that `_find_consumer` found, or raise its error."""
    if isinstance(consumer, VkError):
        raise consumer
    return consumer


async def _default_namespaces(
    name: str, store: Store, consumer: ClusterAccess | VkError
) -> dict[str, str]:
    """Return the context's namespace or, with no kubeconfig, those of the node's enrolment."""
    if isinstance(consumer, ClusterAccess):
        return parse_offload(name, [consumer.namespace])
    record = await state.load_record(store, name)
    return (record and record.terms.get("namespaces")) or parse_offload(name, ["default"])


def spare_ports(name: str) -> list[int]:
    """Return the ports to try when the kubelet's usual one is not free.

    They are the same at every start, since the name of the Lease's holder includes the port.
    """
    start = int.from_bytes(hashlib.sha256(name.encode()).digest()[:4])
    return [SPARE_PORTS[(start + step) % len(SPARE_PORTS)] for step in range(PORTS_TRIED)]


def _listen(name: str, address: str | None, given: int | None) -> socket.socket:
    """Open the kubelet API's socket, on the `given` port or else a free one. Raises VkError."""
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
    """Return the credentials of the default kubeconfig that this node was enrolled from, if any.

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
    """Return the admin's credentials for the consumer, or the error that says there are none.

    The error is not raised, since a node that is enrolled can do without them.
    """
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
