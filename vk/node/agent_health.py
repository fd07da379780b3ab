"""Turns the state of the provider's agent into vk's condition AgentReady."""

import asyncio
from collections.abc import Mapping

import msgspec

from vk.errors import brief, listed
from vk.kube.api import Api
from vk.kube.cache import Cache
from vk.kube.resources import CONFIG_MAPS, Json, Resource
from vk.peering import layout
from vk.peering.conditions import Condition, Conditions, Type
from vk.peering.names import Peering
from vk.peering.report import AgentReport

REPORT_KEY = "report"
INTERVAL = 0.5  # The mapped namespaces change in place, with no event.
MAX_VERSION = 64  # Characters. The provider writes the text, and it goes on the Node.
_DEPLOYMENTS = Resource("apps/v1", "Deployment", "deployments")


def report_in(config_map: Json | None) -> AgentReport | None:
    """Return the report in the agent's ConfigMap, or None if that is missing or damaged."""
    try:
        return msgspec.json.decode((config_map or {})["data"][REPORT_KEY], type=AgentReport)
    except (KeyError, msgspec.DecodeError, RecursionError):
        return None


def judge(
    agent: str,
    deployment: Json | None,
    report: AgentReport | None,
    mapped: Mapping[str, str],
    *,
    network: bool = False,
) -> Condition:
    """Return AgentReady. `agent` is the NAMESPACE/NAME of the agent's Deployment.

    `mapped` and `network` are what the consumer's release asks for.
    """
    home, _, name = agent.partition("/")
    if not (deployment or {}).get("status", {}).get("readyReplicas"):
        return Condition(
            Type.AGENT,
            False,
            "AgentAway",
            f"the provider's agent {agent} has no ready pod, so the mapped namespaces and the "
            "free capacity stay as they were",
            f"In the provider, see `kubectl -n {home} describe deployment {name}`."
            if deployment
            else "Its Deployment is missing. Run the command that installed the provider's "
            "release again: `vk peer`, `vk invite` or `helm upgrade`.",
            # It may be starting, unless it is missing or scaled to zero.
            progressing=bool(deployment and deployment["spec"].get("replicas")),
        )
    if report is None:
        message = f"the provider's agent {agent} has yet to report"
        remedy = f"In the provider, see `kubectl -n {home} logs deployment/{name}`."
        return Condition(Type.AGENT, False, "NoReport", message, remedy, progressing=True)
    if failing := [each for each in report.conditions if not each.ok]:
        first = min(failing, key=lambda each: each.progressing)
        # The provider wrote these texts, and they go on the Node, so their length is bounded.
        message = brief("; ".join(each.message for each in failing))
        return Condition(
            Type.AGENT,
            False,
            brief(first.reason),
            f"the provider's agent reports: {message}",
            brief(first.remedy),
            first.progressing,
        )
    granted = set(report.namespaces)
    if lacking := [
        f"{local}={remote}" for local, remote in mapped.items() if remote not in granted
    ]:
        return Condition(
            Type.AGENT,
            False,
            "NamespaceNotGranted",
            f"the consumer offloads {listed(lacking)}, which the provider has not granted",
            "Have the provider's admin add that to `vk invite --offload`, or to offload in the "
            "provider's release.",
        )
    if network and report.network is False:
        return Condition(
            Type.AGENT,
            False,
            "NetworkNotGranted",
            "the consumer's release has --network and the provider's does not, so new pods start "
            "without it",
            "Give both releases the same `network`: `vk peer` sets both, and `vk invite` the "
            "provider's. Then replace those pods.",
        )
    return Condition(Type.AGENT, True)


class AgentHealth:
    """Watches the agent's Deployment and report, and keeps AgentReady up to date."""

    def __init__(
        self, provider: Api, peering: Peering, conditions: Conditions, *, network: bool
    ) -> None:
        self.version = ""  # The agent's, from its latest report.
        self._network = network
        self._provider = provider
        self._peering = peering
        self._conditions = conditions

    async def run(self) -> None:
        """Keep AgentReady up to date until cancelled. Returns at once if there is no agent."""
        if not (home := self._peering.remote_namespace):
            return  # `vk run` has no agent.
        name, status = (
            f(self._peering.remote_name) for f in (layout.agent_name, layout.status_name)
        )
        deployments, reports = caches = [
            Cache(self._provider, kind, home, fields=f"metadata.name={each}", optional=True)
            for kind, each in ((_DEPLOYMENTS, name), (CONFIG_MAPS, status))
        ]
        async with asyncio.TaskGroup() as group:
            for cache in caches:
                group.create_task(cache.run())
            while True:
                # A provider that has yet to be upgraded has no agent, and forbids both watches.
                if any(cache.forbidden or not cache.synced.is_set() for cache in caches):
                    self._conditions.remove(Type.AGENT)
                else:
                    report = report_in(reports.get((home, status)))
                    self.version = report.version[:MAX_VERSION] if report else ""
                    seen = deployments.get((home, name)), report
                    agent, mapped = f"{home}/{name}", self._peering.namespaces
                    self._conditions.set(judge(agent, *seen, mapped, network=self._network))
                await asyncio.sleep(INTERVAL)
