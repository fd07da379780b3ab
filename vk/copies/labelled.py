"""Whether a namespace that a label offloads may get a new pod or claim in the provider."""

from vk.copies.marks import Held
from vk.copies.view import View
from vk.kube.resources import NAMESPACES, Json
from vk.peering import dynamic
from vk.peering.layout import full_name, labels_of
from vk.peering.names import Peering

WAITING = "NamespaceWaiting"


async def obstacle(view: View, name: str) -> Held | None:
    """Return why nothing new may be copied from the consumer's namespace, or None.

    The namespace is read live. It may just have been made again, and a cache would then send its
    pods to the earlier namespace's counterpart.
    """
    if not view.live.options.dynamic_namespaces or name in view.live.named:
        return None
    found = await view.consumer.find(NAMESPACES.named(name))
    return judge(found or {"metadata": {"name": name}}, view.peering)


def judge(namespace: Json, peering: Peering) -> Held | None:
    """Return why a namespace that the options do not name takes no new pod, or None if it does."""
    name, label = full_name(namespace), dynamic.label(peering.name)
    subject = f"The namespace {name} is not offloaded to {peering.name}"
    final = name not in peering.namespaces  # Its pods are queued again when that changes.
    if label not in labels_of(namespace):
        message = f"{subject}. Run `kubectl label namespace {name} {label}=manual`."
        return Held("NamespaceNotOffloaded", message, final=final)
    if why := dynamic.refusal(namespace, peering.name):
        message = f"{subject}, despite the label {label}: {why}."
        return Held("NamespaceNotOffloaded", message, final=final)
    counterpart = dynamic.counterpart_name(peering, name, namespace["metadata"]["uid"])
    if peering.namespaces.get(name) == counterpart:
        return None
    return Held(
        WAITING,
        f"The namespace {name} waits for its place in the provider. `kubectl events -n {name}` or "
        f"`vk status {peering.name}` says why.",
    )
