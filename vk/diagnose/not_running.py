"""Finds out why vk or the hook is not running, from its stored keys and its pods."""

import contextlib
from collections.abc import Sequence
from pathlib import Path

from vk.diagnose.findings import Result, Verdict
from vk.diagnose.probe import TIMEOUT
from vk.errors import NOT_REACHED
from vk.identity import authorities, state
from vk.identity.folders import default_folder
from vk.identity.state import Repairable, repair_hint
from vk.identity.store import Folder, SecretStore, Store
from vk.kube.api import Api
from vk.kube.dial import join_host
from vk.kube.errors import KubeError
from vk.kube.resources import PODS, SECRETS, SERVICES, Json, timestamp
from vk.kube.status import condition, deleting
from vk.logs import unresolved_errors
from vk.peering.layout import full_name
from vk.peering.names import CONSUMER_LABEL, PEERING_LABEL
from vk.supervisors import discovery

LOG_LINES = 5
LOG_BYTES = 16 << 10
# A container that waits for one of these reasons is better explained by its log.
STARTING = ("ContainerCreating", "PodInitializing", "CrashLoopBackOff")


def selector_of(name: str) -> str:
    """Return the label selector for vk's own objects in the consumer.

    It leaves out the gateway's, and those that the cluster holds as a provider.
    """
    helpers = "app.kubernetes.io/component!=gateway"
    return f"{PEERING_LABEL}={name},!{CONSUMER_LABEL},{helpers}"


async def check_keys(api: Api, name: str, folder: Path | None) -> Verdict | None:
    """Check the node's stored client certificate. None if the keys cannot be found.

    The keys are only inspected, never used to connect.
    """
    store = Folder(folder) if folder else await _find_store(api, name)
    repair = repair_hint(name, store)
    try:
        stored = await state.load(store, name)
    except Repairable as error:
        return Verdict(Result.BROKEN, str(error).removesuffix(f". {repair}"), repair)
    if stored is None:
        return None
    if not stored.client.is_from(await authorities.client_ca(api)):
        return Verdict(
            Result.BROKEN,
            f"the consumer rejects the certificate in {store.where}: its client CA did not sign it",
            repair,
        )
    return Verdict(Result.OK, f"valid until {timestamp(stored.client.expires)}, in {store.where}")


async def _find_store(api: Api, name: str) -> Store:
    """Return the Secret that holds the node's keys, or else `vk run`'s default folder."""
    with contextlib.suppress(KubeError):  # Not everybody may list Secrets.
        for secret in await api.items(SECRETS.at(), {"labelSelector": selector_of(name)}):
            if state.RECORD in (secret.get("data") or {}):
                return SecretStore(api, secret["metadata"]["namespace"], secret["metadata"]["name"])
    return Folder(default_folder(name, api.access))


async def check_pods(api: Api, selector: str, virtual_node: str) -> Verdict | None:
    """Explain why the newest pod that matches `selector` is not working. None if there is none."""
    pods = [
        pod
        for pod in await api.items(PODS.at(), {"labelSelector": selector})
        if pod["status"].get("phase") != "Succeeded"
        and pod["spec"].get("nodeName") != virtual_node
        and not deleting(pod)
    ]
    return await explain_pods(api, pods) if pods else None


async def explain_pods(api: Api, pods: Sequence[Json]) -> Verdict:
    """Explain why the newest of these pods is not working."""
    pod = max(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])
    if verdict := cannot_start(pod):
        return verdict
    log, service = b"", None
    with contextlib.suppress(KubeError):
        found = await api.get(SERVICES.at(discovery.NAMESPACE, discovery.NAME))
        service = join_host(found["spec"]["clusterIP"], found["spec"]["ports"][0]["port"])
        params = {"tailLines": str(LOG_LINES), "limitBytes": str(LOG_BYTES)}
        params["container"] = pod["spec"]["containers"][0]["name"]
        log = await api.read("GET", PODS.of(pod, "log"), params=params, timeout=TIMEOUT)
    return explain_log(pod, log.decode(errors="replace").strip(), service)


def cannot_start(pod: Json) -> Verdict | None:
    """Return a verdict if the pod has no node or a container cannot start, or else None."""
    what, described = _name(pod), f"See `{_kubectl('describe pod', pod)}`."
    if (scheduled := condition(pod, "PodScheduled")).get("status") == "False":
        return Verdict(Result.BROKEN, f"{what} has no node: {scheduled.get('message')}", described)
    for container in pod["status"].get("containerStatuses") or []:
        waiting = container["state"].get("waiting")
        if waiting and waiting.get("reason") not in STARTING:
            pull = "Image" in waiting.get("reason", "")
            return Verdict(
                Result.BROKEN,
                f"{what} cannot start: {waiting.get('reason')}: {waiting.get('message')}",
                "Push vk's image where the nodes can pull it, and name it with --image."
                if pull
                else described,
            )
    return None


def explain_log(pod: Json, log: str, service: str | None) -> Verdict:
    """Explain from its log why a started pod is not working.

    `service` is the HOST:PORT of the `kubernetes` Service.
    """
    if any(
        code.cluster == "consumer"
        and code.reason in NOT_REACHED
        and code.server == f"https://{service}"
        for _, code in unresolved_errors(log)
    ):
        node = pod["spec"].get("nodeName")
        return Verdict(
            Result.BROKEN,
            f"{_name(pod)} cannot reach the `kubernetes` Service at {service}",
            f"Check kube-proxy on the node {node}, and that no host firewall (ufw, firewalld, "
            "iptables rules of your own) or NetworkPolicy drops traffic from pods to the servers.",
        )
    said = f"last logged: {log.splitlines()[-1]}" if log else "has logged nothing that can be read"
    return Verdict(
        Result.BROKEN,
        f"{_name(pod)} is {pod['status'].get('phase')} but not at work, and {said}",
        f"Read more with `{_kubectl('logs', pod)}`.",
    )


def _name(pod: Json) -> str:
    """Return "the pod NAMESPACE/NAME", for a message."""
    return f"the pod {full_name(pod)}"


def _kubectl(verb: str, pod: Json) -> str:
    """Return the text of a kubectl command that applies `verb` to the pod."""
    return f"kubectl -n {pod['metadata']['namespace']} {verb} {pod['metadata']['name']}"
