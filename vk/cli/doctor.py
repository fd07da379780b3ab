"""vk doctor"""

import sys
from pathlib import Path
from typing import Any

import click

from vk.cli import options
from vk.cli import output as outputs
from vk.errors import VkError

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

    async def work() -> dict[str, Any]:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            return await examine(api, name, state_dir)

    found = asyncio.run(work())
    if output != "table":
        outputs.document(found, output)
    else:
        click.echo("\n\n".join(map(_text, found["peerings"])) or outputs.NONE)
    if any(peering["brokenHop"] or peering["problems"] for peering in found["peerings"]):
        sys.exit(1)


def _text(peering: dict[str, Any]) -> str:
    hops = peering["hops"]
    if peering["brokenHop"]:
        summary = f"broken at the {peering['brokenHop']} hop"
    elif problems := dict.fromkeys(each["name"] for each in peering["problems"]):
        summary = f"pods may not run: {', '.join(problems)}"
    elif untried := [hop["name"] for hop in hops if hop["result"] == "untried"]:
        summary = f"no fault found, but not tried: {', '.join(untried)}"
    else:
        summary = "logs work"
    lines = [click.style(f"{peering['name']} ({peering['kind']}): {summary}", bold=True)]
    rows = [
        *hops,
        *({**each, "result": "broken"} for each in peering["problems"]),
        *({**each, "result": "warning"} for each in peering["warnings"]),
    ]
    for row in rows:
        result = click.style(f"{row['result']:8}", fg=COLOURS[row["result"]])
        lines.append(f"  {result}{row['name']:13}{outputs.plain(row['detail'])}")
        if row["remedy"]:
            lines.append(f"  {'':8}{'remedy':13}{outputs.plain(row['remedy'])}")
    return "\n".join(lines)
