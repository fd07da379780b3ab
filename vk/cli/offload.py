"""vk offload"""

from typing import TYPE_CHECKING

import click

from vk.cli import options, output, suggestions
from vk.cli.peer import change, summary
from vk.errors import VkError
from vk.peering import names
from vk.peering.placement import Place, parse_places

if TYPE_CHECKING:
    from vk.install.kubeconfigs import Kubeconfigs


@click.command()
@options.name
@click.argument("namespace", metavar="NS[=REMOTE]", shell_complete=suggestions.namespaces)
@options.both_clusters
@click.option(
    "--place",
    type=click.Choice([each.value for each in Place]),
    help="Which new pods go to the node: those that ask for it, also those that no real node has "
    "room for, or all. Default: as before, or manual.",
)
@click.option("--remove", is_flag=True, help="Stop offloading the namespace.")
@click.option("--yes", "-y", is_flag=True, help="Do not ask before anything is removed.")
def offload(
    name: str,
    namespace: str,
    kubeconfigs: "Kubeconfigs",
    place: str | None,
    remove: bool,
    yes: bool,
) -> None:
    """Let the pods of the namespace NS use the node NAME. Every other option stays as it is.

    They run in the provider's namespace REMOTE, or else NS-NAME. The provider is the one that
    `vk peer` was last given on this machine, unless another is named.

    \b
    Examples:
      vk offload edge ops
      vk offload edge ci=builds --place always
      vk offload edge ops --remove
    """
    import asyncio

    from vk.install.changes import Flags

    if remove and place:
        raise VkError("--place has no use with --remove. Leave one out.")
    local = names.check_label(namespace.partition("=")[0], "namespace")
    flags = Flags(
        name=name,
        offload=() if remove else [namespace],
        remove=[local] if remove else (),
        given={"place": parse_places([f"{local}={place}"], "--place")} if place else {},
        reuse=True,
        allow_partial=True,  # A missing tunnel is no fault of this change.
    )

    ask = not yes and (remove or "=" in namespace)
    plan, unmet = asyncio.run(change(flags, kubeconfigs, ask=ask))
    if remove:
        click.echo(f"The namespace {local} is not offloaded to {name}.")
    else:
        click.echo(output.pastable(summary(name, [local], plan.options.place, unmet)))
