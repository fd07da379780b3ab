"""vk doctor"""

from __future__ import annotations

import sys
from pathlib import Path
from typing import TYPE_CHECKING

import click

from vk.cli import options
from vk.cli import output as outputs
from vk.errors import VkError

if TYPE_CHECKING:
    from vk.diagnose.findings import Diagnosis, Finding, Hop
    from vk.install.kubeconfigs import Kubeconfigs

COLOURS = {"ok": "green", "broken": "red", "untried": "yellow", "warning": "yellow"}


@click.command()
@options.any_node
@options.both_clusters
@click.option(
    "--state-dir",
    metavar="DIR",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    help="Where `vk run` keeps NAME's keys, if not in the usual folder.",
)
@outputs.option
def doctor(
    name: str | None,
    kubeconfigs: Kubeconfigs,
    state_dir: Path | None,
    output: str,
) -> None:
    """Follow the path of a logs request to each peering and Liqo node, or only to NAME.

    With --network it also follows a connection in each direction. Given the provider too, it
    checks the namespaces, the release, vk's rights and its pods there.

    It names the first broken hop and each failing condition, such as a missing object, with its
    remedy, and then exits with 1. It also warns of harm to other controllers. It changes nothing,
    and says so when it could not try a hop.

    \b
    Examples:
      vk doctor
      vk doctor edge --remote-context cloud -o json
    """
    import asyncio

    from vk.diagnose.doctor import examine
    from vk.kube.api import Api

    if state_dir and not name:
        raise VkError("--state-dir holds the keys of one peering. Give its NAME too.")

    async def work() -> list[Diagnosis]:
        async with Api(kubeconfigs.consumer()) as api:
            if not kubeconfigs.names_provider:
                return await examine(api, name, state_dir)
            async with Api(kubeconfigs.provider()) as remote:
                return await examine(api, name, state_dir, remote)

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output)
    else:
        click.echo(outputs.pastable("\n\n".join(map(_text, found))) or outputs.NO_PEERINGS)
    if any(each.failed for each in found):
        sys.exit(1)


def _text(found: Diagnosis) -> str:
    """Format one node's diagnosis for the terminal: a heading, hops, problems and warnings."""
    lines = [click.style(f"{found.name} ({found.kind}): {found.summary}", bold=True)]
    for hop in found.hops:
        lines += _lines(hop.result, hop)
    for problem in found.problems:
        lines += _lines("broken", problem)
    for warning in found.warnings:
        lines += _lines("warning", warning)
    return "\n".join(lines)


def _lines(label: str, item: Hop | Finding) -> list[str]:
    coloured = click.style(f"{label:8}", fg=COLOURS[label])
    remedy = [f"  {'':8}{'remedy':13}{outputs.plain(item.remedy)}"] if item.remedy else []
    return [f"  {coloured}{item.name:13}{outputs.plain(item.detail)}", *remedy]
