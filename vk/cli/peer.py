"""vk peer"""

import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vk.cli import options, output
from vk.cli.terminal import Steps
from vk.errors import VkError, listed
from vk.peering.option_parsers import parse_url
from vk.peering.placement import Place

if TYPE_CHECKING:
    from vk.install.kubeconfigs import Kubeconfigs
    from vk.install.verify import Verified

TRUST = """\
With --run-on provider, the provider's admins can read this node's key. It is as good as
any real node's in the consumer:
  - It reads the Secrets and uses the ServiceAccounts of every pod that is bound to the node.
  - On k3s it leads to every pod's spec. On RKE2 it leads to cluster-admin.
  - It gets serving certificates for any address in the consumer.
  - It cannot be revoked, so a copy of it outlives `vk unpeer`.
Go on only if you would let those admins add a server of their own to the consumer."""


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
    "--reuse-values",
    "reuse",
    is_flag=True,
    help="Keep the options that are not given. A repeatable flag then adds to those in force.",
)
@options.offload
@click.option(
    "--run-on",
    type=click.Choice(["consumer", "provider"]),
    help="Where vk's pods run; `provider` suits one that the consumer cannot reach. "
    "Default: as before, or the consumer.",
)
@options.image
@click.option(
    "--remote-server",
    metavar="URL",
    callback=options.each(parse_url),
    help="Where vk reaches the provider's API, if not at the kubeconfig's address.",
)
@options.peering(for_run=False)
@options.chart_values
@click.option("--rotate-link-keys", is_flag=True, help="With --network, replace the link's keys.")
@click.option(
    "--allow-partial", is_flag=True, help="Succeed even if logs fail through some servers."
)
@click.option("--dry-run", is_flag=True, help="Check, print what would be applied, and stop.")
@click.option(
    "--yes", "-y", is_flag=True, help="Agree to removals, and to the trust of --run-on provider."
)
def peer(name: str, kubeconfigs: "Kubeconfigs", dry_run: bool, yes: bool, **typed: Any) -> None:
    """Make the provider the node NAME of the consumer, with helm.

    It needs an admin's kubeconfig for each cluster, and stores neither. With --invitation it needs
    only the consumer's. It ends once a request has reached the node by the path that logs take.

    Run it again to finish an attempt that failed, or to change options: give all that should hold
    from then on, or --reuse-values and only what changes. It prints what it will change.

    \b
    Examples:
      vk peer edge --remote-kubeconfig provider.yaml --image registry.example/vk:1
      vk peer edge --remote-context cloud --offload default --offload ci=builds
      vk peer edge --reuse-values --network
      vk peer cloud --invitation acme.json --offload ci
      vk peer home --remote-kubeconfig home.yaml --run-on provider --server https://203.0.113.7:6443
    """
    import asyncio

    from vk.install import peer as command
    from vk.install import planning
    from vk.install.request import Flags

    flags = Flags(name=name, can_ask=sys.stdin.isatty() and not yes, **typed)

    async def work() -> str:
        with Steps() as say:
            async with planning.planned(flags, kubeconfigs, say) as plan:
                hint = "" if flags.reuse else "--reuse-values would keep what is not given"
                say.show(plan.changes, ask=not (yes or dry_run), hint=hint)
                if dry_run:
                    return await command.render(plan)
                if plan.request.needs_consent:
                    _confirm_namespaces(say, plan.request.namespaces)
                if plan.moves_keys_to_provider:
                    _confirm_trust(say, yes)
                verified = await command.apply(plan, say)
        asked = plan.request
        return (
            output.pastable(summary(name, asked.namespaces, asked.options.place, verified)) + "\n"
        )

    click.echo(asyncio.run(work()), nl=False)


def summary(
    name: str, namespaces: Collection[str], places: Mapping[str, str], verified: "Verified"
) -> str:
    how = {
        Place.MANUAL: f"opt in with `runtimeClassName: {name}`",
        Place.OVERFLOW: "go to it once the real nodes are full",
        Place.ALWAYS: "go to it from now on",
    }
    groups = {
        mode: [ns for ns in namespaces if places.get(ns, Place.MANUAL) == mode] for mode in how
    }
    usage = "; ".join(f"in {listed(each)} {how[mode]}" for mode, each in groups.items() if each)
    if not verified.obstacles:
        logs = "and logs reach it" if verified.has_logs else "but logs do not reach it"
        return f"The node {name} is Ready, {logs}. Pods {usage}."
    lines = [f"The peering {name} is installed, but pods cannot be scheduled to its node yet:"]
    lines += [f"  - {output.plain(each)}" for each in verified.obstacles]
    return "\n".join([*lines, f"After that, pods {usage}."])


def _confirm_namespaces(say: Steps, namespaces: Collection[str]) -> None:
    lines = "".join(f"  {each}\n" for each in namespaces)  # All of them, however many.
    say(
        f"\nThe invitation proposes these namespaces of yours:\n{lines}"
        "The provider's admins can read the Secrets and tokens of any pod in them that comes to "
        "the node.\nTo offload only some, answer no and name each with --offload.\n"
    )
    say.ask("Offload all of them?")


def _confirm_trust(say: Steps, yes: bool) -> None:
    say(f"\n{TRUST}\n")
    if yes:
        return
    if not sys.stdin.isatty():
        raise VkError("--run-on provider needs your consent, and there is no terminal. Give --yes.")
    say.ask("Give the provider this trust?")
