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

COLOURS = {"ok": "green", "broken": "red", "untried": "yellow", "warning": "yellow"}


@click.command(short_help="Find what breaks logs, exec or scheduling.")
@click.argument("name", required=False)
@options.consumer
@click.option(
    "--state-dir",
    metavar="DIR",
    type=click.Path(path_type=Path, exists=True, file_okay=False),
    help="Where `vk run` keeps NAME's keys, if not in the usual folder.",
)
@outputs.option
def doctor(
    name: str | None,
    kubeconfig: str | None,
    context: str | None,
    state_dir: Path | None,
    output: str,
) -> None:
    """Follow the path of a logs request to each peering and Liqo node, or only to NAME.

    With --network it also follows a connection in each direction.

    It names the first broken hop and whatever keeps pods from running, each with its remedy,
    and then exits with 1. It also warns of harm to other controllers. It changes nothing, and
    says so when it could not try a hop.

    \b
    Examples:
      vk doctor
      vk doctor edge -o json
    """
    import asyncio

    from vk.diagnose.doctor import examine
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    if state_dir and not name:
        raise VkError("--state-dir holds the keys of one peering. Give its NAME too.")

    async def work() -> list[Diagnosis]:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            return await examine(api, name, state_dir)

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output)
    else:
        click.echo("\n\n".join(map(_text, found)) or outputs.NO_PEERINGS)
    if any(each.failed for each in found):
        sys.exit(1)


def _text(found: Diagnosis) -> str:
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
