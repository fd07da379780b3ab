"""vk peer"""

import signal
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vk import config
from vk.cli import options, output
from vk.errors import VkError, listed

if TYPE_CHECKING:
    from vk.install.kubeconfigs import Kubeconfigs

TRUST = """\
With --run-on provider, the provider's admins can read this node's key. It is as good as
any real node's in the consumer:
  - It reads the Secrets and uses the ServiceAccounts of every pod that is bound to the node.
  - On k3s it leads to every pod's spec. On RKE2 it leads to cluster-admin.
  - It gets serving certificates for any address in the consumer.
  - It cannot be revoked, so a copy of it outlives `vk unpeer`.
Go on only if you would let those admins add a server of their own to the consumer."""


@click.command(short_help="Install a virtual node, or change its options.")
@options.name
@options.both_clusters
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
    callback=options.each(config.parse_url),
    help="Where vk reaches the provider's API, if not at the kubeconfig's address.",
)
@options.peering(for_run=False)
@options.chart_values
@click.option("--rotate-link-keys", is_flag=True, help="With --network, replace the link's keys.")
@click.option("--allow-partial", is_flag=True, help="Succeed even if some servers have no tunnel.")
@click.option("--dry-run", is_flag=True, help="Check, print what would be applied, and stop.")
@click.option("--yes", "-y", is_flag=True, help="Agree to the trust that --run-on provider gives.")
def peer(
    name: str,
    kubeconfigs: "Kubeconfigs",
    offload: tuple[str, ...],
    run_on: str | None,
    image: str | None,
    remote_server: str | None,
    given: dict[str, Any],
    files: tuple[Path, ...],
    rotate_link_keys: bool,
    allow_partial: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Make the provider the node NAME of the consumer, with helm.

    It needs an admin's kubeconfig for each cluster, and stores neither. It ends once a request
    has reached the node by the path that logs take. Run it again to finish an attempt that
    failed, or to change options: give all that should hold from then on.

    \b
    Examples:
      vk peer edge --remote-kubeconfig provider.yaml --image registry.example/vk:1
      vk peer edge --remote-context cloud --offload default --offload ci=builds
      vk peer home --remote-kubeconfig home.yaml --run-on provider --server https://203.0.113.7:6443
    """
    import asyncio

    from vk.install import peer as command

    async def work() -> None:
        async with command.planned(
            name,
            kubeconfigs,
            options.say,
            offload=offload,
            given=given,
            image=image,
            files=files,
            run_on=run_on,
            remote_server=remote_server,
            rotate_link_keys=rotate_link_keys,
            allow_partial=allow_partial,
        ) as plan:
            if dry_run:
                click.echo(await command.render(plan), nl=False)
                return
            if plan.moves_keys_to_provider:
                _confirm(yes)
            obstacles = await command.apply(plan, options.say)
        click.echo(summary(name, listed(plan.request.namespaces), obstacles))

    asyncio.run(work())


def summary(name: str, namespaces: str, obstacles: list[str]) -> str:
    opt_in = f"in {namespaces} opt in with `runtimeClassName: {name}`."
    if not obstacles:
        return f"The node {name} is Ready, and logs reach it. Pods {opt_in}"
    lines = [f"The peering {name} is installed, but pods cannot be scheduled to its node yet:"]
    lines += [f"  - {output.plain(each)}" for each in obstacles]
    return "\n".join([*lines, f"After that, pods {opt_in}"])


def _confirm(yes: bool) -> None:
    options.say(f"\n{TRUST}\n")
    if yes:
        return
    if not sys.stdin.isatty():
        raise VkError("--run-on provider needs your consent, and there is no terminal. Give --yes.")
    # asyncio's handler would hold a Ctrl-C back until the question is answered.
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        click.confirm("Give the provider this trust?", abort=True, err=True)
    finally:
        signal.signal(signal.SIGINT, previous)
