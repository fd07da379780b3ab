"""vk version"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from vk import __version__
from vk.cli import options
from vk.cli import output as outputs

if TYPE_CHECKING:
    from vk.diagnose.versions import Versions


@click.command()
@options.any_node
@options.consumer
@click.option("--client", is_flag=True, help="Only this program's version. Ask no cluster.")
@outputs.option
def version(
    name: str | None, kubeconfig: str | None, context: str | None, client: bool, output: str
) -> None:
    """Show the version of this program, and of vk on each side of each peering, or only of NAME.

    It needs only the consumer, to which the provider's agent reports its version.

    \b
    Examples:
      vk version
      vk version edge -o json
    """
    if output == "table":
        click.echo(f"vk {__version__}")  # First, as the consumer may not answer.
    found = [] if client else _read(name, kubeconfig, context)
    if output != "table":
        outputs.document(found, output, client=__version__)
    elif found:
        click.echo()
        outputs.table([("NAME", "KIND", "CONSUMER", "PROVIDER"), *map(_row, found)])


def _read(name: str | None, kubeconfig: str | None, context: str | None) -> list[Versions]:
    """Read each peering's versions. A missing kubeconfig means none, unless a flag is set."""
    import asyncio

    from vk.diagnose.snapshot import take_snapshot
    from vk.diagnose.versions import describe
    from vk.kube import kubeconfig as kubeconfigs
    from vk.kube.api import Api

    async def work() -> list[Versions]:
        async with Api(kubeconfigs.load("consumer", kubeconfig, context)) as api:
            return describe(await take_snapshot(api, name))

    try:
        return asyncio.run(work())
    except kubeconfigs.NoKubeconfig:
        if name or kubeconfig or context:
            raise
        return []


def _row(found: Versions) -> tuple[str, ...]:
    note = "" if found.running else " (not running)"
    return found.name, found.kind, (found.consumer or "-") + note, found.provider or "-"
