"""The names that a shell is offered for a flag or an argument: peerings, namespaces, contexts.

A user is waiting at a prompt, so a cluster that fails or is slow gives no names and no message.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING

import click
from click.shell_completion import CompletionItem

from vk.errors import PeeringRole, VkError, flag_prefix
from vk.peering.names import CONSUMER_LABEL, LIQO_SELECTOR, PEERING_LABEL

if TYPE_CHECKING:
    from vk.kube.resources import Json

DEADLINE = 1.5  # Seconds. A cloud's credential plugin alone takes about one.
_RUNTIME_CLASSES = {"/apis/node.k8s.io/v1/runtimeclasses": PEERING_LABEL}

Suggest = Callable[[click.Context, click.Parameter, str], list[str]]


def files(context: click.Context, _: click.Parameter, typed: str) -> list[CompletionItem]:
    """Leave it to the shell to suggest files."""
    return [CompletionItem(typed, type="file")]


def contexts(role: PeeringRole) -> Suggest:
    """Return a function that suggests the contexts of that cluster's kubeconfig."""

    def suggest(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
        from vk.kube import kubeconfig

        with contextlib.suppress(VkError):
            file = _given(context, role, "kubeconfig")
            return _matching(typed, kubeconfig.context_names(role, file))
        return []

    return suggest


def namespaces(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Suggest the consumer's namespaces."""
    return _matching(typed, map(_name, _list(context, "consumer", {"/api/v1/namespaces": ""})))


def peerings(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Suggest the consumer's peerings, each of which has a RuntimeClass of its name."""
    return _matching(typed, map(_name, _list(context, "consumer", _RUNTIME_CLASSES)))


def virtual_nodes(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Suggest the consumer's peerings and Liqo nodes."""
    selectors = _RUNTIME_CLASSES | {"/api/v1/nodes": LIQO_SELECTOR}
    return _matching(typed, map(_name, _list(context, "consumer", selectors)))


def guests(context: click.Context, _: click.Parameter, typed: str) -> list[str]:
    """Suggest the peerings that have rights in the provider."""
    roles = {"/apis/rbac.authorization.k8s.io/v1/clusterroles": f"{PEERING_LABEL},{CONSUMER_LABEL}"}
    found = _list(context, "provider", roles)
    return _matching(typed, (each["metadata"]["labels"][PEERING_LABEL] for each in found))


def _name(obj: Json) -> str:
    return str(obj["metadata"]["name"])


def _matching(typed: str, names: Iterable[str]) -> list[str]:
    return sorted({name for name in names if name.startswith(typed) and name.isprintable()})


def _given(context: click.Context, role: PeeringRole, flag: str) -> str | None:
    """Return the value of a cluster's flag. The shell has yet to expand its variables."""
    value = context.params.get(f"{flag_prefix(role)}{flag}".lstrip("-").replace("-", "_"))
    return os.path.expandvars(value) if value else None


def _list(context: click.Context, role: PeeringRole, selectors: dict[str, str]) -> list[Json]:
    """List each path with its label selector, and return what has arrived by the deadline."""
    import asyncio

    from vk.kube import kubeconfig
    from vk.kube.api import Api

    found: list[Json] = []

    async def read() -> None:
        flags = (_given(context, role, flag) for flag in ("kubeconfig", "context"))
        try:
            async with Api(kubeconfig.load(role, *flags)) as api, asyncio.timeout(DEADLINE):
                for path, selector in selectors.items():
                    found.extend(await api.items(path, {"labelSelector": selector}))
        finally:
            # Cancelling the task that runs a credential plugin ends the plugin.
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

    # `asyncio.run` would wait for a DNS lookup that is stuck in its thread.
    with contextlib.suppress(VkError, TimeoutError):
        asyncio.new_event_loop().run_until_complete(read())
    return found
