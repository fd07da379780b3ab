"""Finds out which cluster can dial the other's API server.

The admin's machine may reach both clusters while their pods reach neither, so a pod has to try.
The pod that tries vk's image does it, and so an ordinary peering takes no longer.
"""

import dataclasses

import msgspec

from vk.errors import VkError
from vk.identity import authorities
from vk.inputs.limits import MAX_TRIED_CA
from vk.install import addresses, release
from vk.install.addresses import ApiEndpoint
from vk.install.plan import Plan
from vk.install.release import Target
from vk.install.waiting import Say
from vk.kube import parallel
from vk.kube.dial import split_url
from vk.kube.resources import Json
from vk.link.routes import has_ip_address


async def settle(plan: Plan, say: Say) -> Plan:
    """Try the image in each cluster, and return the plan with a direction that works.

    Raises VkError if there is none. Call this before either release is changed.
    """
    consumer, *others = plan.targets
    if others and not consumer.old and "dialFrom" not in consumer.values:
        return await _choose(plan, say)
    if others and changes_route(consumer.old, consumer.values):
        await _try_new_route(plan, say)
    await release.try_images(plan.targets, say)
    return plan


def changes_route(old: Json, new: Json) -> bool:
    """True if the `new` values make the other cluster dial, or give another address to dial."""
    if not old:
        return False
    dials = new.get("dialFrom", "consumer")
    address = "server" if dials == "provider" else "remoteServer"
    turns_round = dials != old.get("dialFrom", old.get("runOn", "consumer"))
    return turns_round or old.get(address) not in (None, new.get(address))


async def _try_new_route(plan: Plan, say: Say) -> None:
    """Raise VkError if the route does not work. The node would turn NotReady, and lose its pods."""
    consumer, provider = plan.targets
    if plan.options.dial_from == "provider":
        problem = await _why_unreachable(provider, await _consumer_endpoint(plan), say)
        flag = "--server"
    else:
        problem, flag = await _why_unreachable(consumer, plan.to_provider, say), "--remote-server"
    if problem:
        raise VkError(
            f"{problem}, so the peering must go on dialling as before. "
            f"Open a way, or give another address with {flag}."
        )


async def _choose(plan: Plan, say: Say) -> Plan:
    """Return the plan with the consumer dialling if it can, and else with the provider dialling."""
    consumer, provider = plan.targets

    async def first_try(target: Target) -> str | None:
        """Try the target's images and, in the consumer, return why it cannot dial the provider."""
        if target is provider:
            await release.try_images([provider], say)
            return None
        if not plan.to_provider:
            await release.try_images([consumer], say)
            return plan.why_no_address
        return await _why_unreachable(consumer, plan.to_provider, say)

    if not (outward := (await parallel.each(first_try, plan.targets))[0]):
        say("The consumer dials the provider (--dial-from consumer)")
        return _with_values(plan, dialFrom="consumer")
    try:
        endpoint = await _consumer_endpoint(plan)
    except VkError as error:
        inward: str | None = str(error).rstrip(".")
    else:
        inward = await _why_unreachable(provider, endpoint, say)
    if inward:
        raise VkError(
            f"neither cluster can reach the other's API server.\n  - {outward}.\n  - {inward}.\n"
            "Open a way, or give another address with --remote-server or --server."
        )
    if plan.flags.given.get("remote_server") and not plan.options.server:
        raise VkError(
            f"{outward}. Correct --remote-server, or leave it out to let the provider dial."
        )
    say(f"{outward[0].upper()}{outward[1:]}")
    say(f"The provider dials the consumer at {endpoint.server} (--dial-from provider)")
    return dataclasses.replace(
        _with_values(plan, dialFrom="provider", server=endpoint.server, remoteServer=None),
        options=msgspec.structs.replace(plan.options, dial_from="provider", server=endpoint.server),
        to_consumer=await addresses.for_own_pods(plan.consumer.api),
        to_provider=None,
    )


async def _consumer_endpoint(plan: Plan) -> ApiEndpoint:
    """Return the consumer's API server as the provider's agent would dial it."""
    admin = plan.consumer.api
    server = (await addresses.for_other_cluster(admin, plan.options.server, "--server")).server
    name = split_url((await addresses.for_own_pods(admin)).server)[0]
    ca = await authorities.server_ca(admin)
    return ApiEndpoint(server, ca, name if has_ip_address(server) else None)


async def _why_unreachable(target: Target, endpoint: ApiEndpoint | None, say: Say) -> str | None:
    """Try `endpoint` from a pod in the target's cluster, and return what went wrong, or None."""
    # A proxy's address may hold a password, and whoever has set one up has made a way.
    if not endpoint or endpoint.proxy_url or len(endpoint.ca or b"") > MAX_TRIED_CA:
        await release.try_images([target], say)
        return None
    arguments = ["reach", endpoint.server, f"--ca={(endpoint.ca or b'').decode()}"]
    arguments += [f"--tls-name={endpoint.tls_name}"] if endpoint.tls_name else []
    if not (cause := await release.run_trial(target, arguments, say)):
        return None
    role = target.release.api.role
    other = "consumer" if role == "provider" else "provider"
    return f"the {role}'s pods cannot reach the {other} at {endpoint.server}: {cause}"


def _with_values(plan: Plan, **values: str | None) -> Plan:
    """Return the plan with these values in both releases. None takes a value out."""

    def changed(target: Target) -> Target:
        """Return the target with `values` merged in. A value of None removes its key."""
        merged = (target.values | values).items()
        kept = {key: value for key, value in merged if value is not None or key not in values}
        return dataclasses.replace(target, values=kept)

    return dataclasses.replace(plan, targets=list(map(changed, plan.targets)))
