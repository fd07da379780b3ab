"""vk peer"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vk.cli import options, output
from vk.cli.terminal import Steps
from vk.errors import VkError, listed
from vk.peering import dynamic
from vk.peering.conditions import Type
from vk.peering.placement import Place

if TYPE_CHECKING:
    from vk.install.changes import Flags
    from vk.install.kubeconfigs import Kubeconfigs
    from vk.install.plan import Plan
    from vk.peering.conditions import Condition

MAX_PLANS = 10  # Each new plan means that another admin's command has got ahead.


def _refuse_run_on(context: click.Context, _: click.Parameter, value: str | None) -> None:
    if value is not None and not context.resilient_parsing:
        from vk.install.values import RUN_ON_IS_GONE

        raise VkError(f"--run-on {RUN_ON_IS_GONE}")


@click.command()
@options.name
@options.both_clusters
@click.option(
    "--invitation",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="The file from `vk invite`, instead of a kubeconfig for the provider. Name the "
    "namespaces with --offload, or agree to its list on a terminal.",
)
@click.option(
    "--request",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="For a private provider that somebody else runs: install the consumer's side alone, and "
    "write the file that its admin gives to `vk invite --request`.",
)
@click.option(
    "--reuse-values",
    "reuse",
    is_flag=True,
    help="Keep the options that are not given. A repeatable flag then adds to those in force.",
)
@options.offload
@click.option("--run-on", hidden=True, expose_value=False, callback=_refuse_run_on)
@options.image
@options.peering(for_run=False)
@options.chart_values
@click.option("--rotate-link-keys", is_flag=True, help="With --network, replace the link's keys.")
@click.option(
    "--allow-partial", is_flag=True, help="Succeed even if logs fail through some servers."
)
@click.option("--dry-run", is_flag=True, help="Check, print what would be applied, and stop.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before anything is removed.")
def peer(name: str, kubeconfigs: "Kubeconfigs", dry_run: bool, yes: bool, **typed: Any) -> None:
    """Make the provider the node NAME of the consumer, with helm.

    It needs an admin's kubeconfig for each cluster, and stores neither. With --invitation or
    --request it needs only the consumer's. It finds out which cluster can dial the other, and ends
    once a request has reached the node by the path that logs take.

    Run it again to finish an attempt that failed, or to change options: give all that should hold
    from then on, or --reuse-values and only what changes. It prints what it will change.

    \b
    Examples:
      vk peer edge --remote-kubeconfig provider.yaml --image registry.example/vk:1
      vk peer edge --remote-context cloud --offload default --offload ci=builds
      vk peer edge --reuse-values --network --dynamic-namespaces 20
      vk peer cloud --invitation acme.json --offload ci
      vk peer home --remote-kubeconfig home.yaml --dial-from provider
      vk peer home --request home.json --offload ci
    """
    import asyncio

    from vk.install import peer as command
    from vk.install.changes import Flags
    from vk.install.plan import planned

    flags = Flags(name=name, can_ask=sys.stdin.isatty() and not yes, **typed)
    hint = "" if flags.reuse else "--reuse-values would keep what is not given"

    async def render() -> str:
        with Steps() as say:
            async with planned(flags, kubeconfigs, say) as plan:
                say.show(plan.changes, ask=False, hint=hint)
                return await command.render(plan)

    if dry_run:
        click.echo(asyncio.run(render()), nl=False)
        return
    plan, unmet = asyncio.run(change(flags, kubeconfigs, ask=not yes, hint=hint))
    click.echo(output.pastable(summary(name, plan.consumer.namespaces, plan.options.place, unmet)))
    if plan.options.dynamic_namespaces:
        label = f"kubectl label namespace NS {dynamic.label(name)}=always"
        click.echo(f"To offload a namespace by its label, run `{label}`.")


async def change(
    flags: "Flags", kubeconfigs: "Kubeconfigs", *, ask: bool, hint: str = ""
) -> "tuple[Plan, list[Condition]]":
    """Plan, ask and apply. Returns the plan, and the failing conditions that are only warnings.

    If another command gets ahead, a run with --reuse-values plans again on top of that change.
    Any other run is refused, as it would undo the change.
    """
    from vk.install import peer as command
    from vk.install.plan import planned
    from vk.install.release import Changed

    plans_left = MAX_PLANS if flags.reuse else 1
    with Steps() as say:
        while True:
            try:
                async with planned(flags, kubeconfigs, say) as plan:
                    say.show(plan.changes, ask=ask, hint=hint)
                    if plan.needs_consent:
                        _confirm_namespaces(say, plan.consumer.namespaces)
                    return plan, await command.apply(plan, say)
            except Changed:
                if not (plans_left := plans_left - 1):
                    raise
                say("Another command has changed the peering, so this one plans again")


def summary(
    name: str, namespaces: Collection[str], places: Mapping[str, str], unmet: "list[Condition]"
) -> str:
    """Return the command's last words: whether the node works, and how pods get there."""
    from vk.diagnose import conditions
    from vk.install.release import keeps_pods_off

    if waits := [each for each in unmet if each.type == Type.API_LINK]:
        return conditions.text(waits[0])
    how = {
        Place.MANUAL: f"opt in with `runtimeClassName: {name}`",
        Place.OVERFLOW: "go to it once the real nodes are full",
        Place.ALWAYS: "go to it from now on",
    }
    groups = {
        mode: [ns for ns in namespaces if places.get(ns, Place.MANUAL) == mode] for mode in how
    }
    usage = "; ".join(f"in {listed(each)} {how[mode]}" for mode, each in groups.items() if each)
    usage = usage or "go to it from the namespaces that have its label"
    obstacles = [output.plain(conditions.text(each)) for each in unmet if keeps_pods_off(each)]
    if not obstacles:
        logs = "but logs do not always reach it" if unmet else "and logs reach it"
        return f"The node {name} is Ready, {logs}. Pods {usage}."
    lines = [f"The peering {name} is installed, but pods cannot be scheduled to its node yet:"]
    lines += [f"  - {each}" for each in obstacles]
    return "\n".join([*lines, f"After that, pods {usage}."])


def _confirm_namespaces(say: Steps, namespaces: Collection[str]) -> None:
    lines = "".join(f"  {each}\n" for each in namespaces)  # All of them, however many.
    say(
        f"\nThe invitation proposes these namespaces of yours:\n{lines}"
        "The provider's admins can read the Secrets and tokens of any pod in them that comes to "
        "the node.\nTo offload only some, answer no and name each with --offload.\n"
    )
    say.ask("Offload all of them?")
