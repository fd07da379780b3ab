"""vk run"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from vk.cli import options
from vk.peering import config, names
from vk.peering.option_parsers import parse_ip

if TYPE_CHECKING:
    from vk.install.kubeconfigs import Kubeconfigs


@click.command()
@options.name
@options.both_clusters
@options.offload
@options.peering(for_run=True)
@options.state
@click.option(
    "--bind",
    metavar="IP",
    callback=options.each(parse_ip),
    help="Listen on this address only. Default: all.",
)
@click.option(
    "--port",
    metavar="N",
    type=click.IntRange(0, 65535),
    help=f"The kubelet API's port; 0 for any free one. Default: {names.KUBELET_PORT}, or another "
    "if that is a real kubelet's or in use.",
)
@options.metrics_port
def run(
    name: str,
    kubeconfigs: "Kubeconfigs",
    offload: tuple[str, ...],
    given: dict[str, Any],
    state_dir: Path | None,
    state_secret: tuple[str, str] | None,
    bind: str | None,
    port: int | None,
    metrics_port: int,
) -> None:
    """Run the virtual node NAME until stopped. Its pods keep running when it stops.

    The first run needs an admin's kubeconfig for each cluster, and enrols the node. From then
    on vk talks to the consumer as that node only. Pods opt in with `runtimeClassName: NAME`.

    \b
    Examples:
      vk run edge --remote-kubeconfig provider.yaml
      vk run edge --remote-context cloud --offload default --offload ci=builds
    """
    from vk.runtime import footprint

    with footprint.quick_imports():
        import uvloop

        from vk import logs
        from vk.install import run as command

    chosen = config.Options(**given)
    logs.configure(chosen.log_format, chosen.log_level)
    options.check_state(state_dir, state_secret)
    uvloop.run(
        command.run(
            name,
            kubeconfigs,
            chosen,
            offload=offload,
            state_dir=state_dir,
            state_secret=state_secret,
            bind=bind,
            port=port,
            metrics_port=metrics_port,
        )
    )
