"""vk liqo"""

from pathlib import Path

import click

from vk.cli import options
from vk.cli.output import plain
from vk.errors import VkError
from vk.peering import config, names


def _selector(text: str, flag: str) -> str:
    """Return the label selector stripped of spaces. Raises VkError if it is empty."""
    if not text.strip():
        raise VkError(
            f"an empty {flag} would match every node. Write it like type=virtual-kubelet."
        )
    return text.strip()


hook_options = options.together(
    click.option(
        "-l",
        "--selector",
        "selectors",
        metavar="LABELS",
        multiple=True,
        callback=options.each(_selector),
        help="Serve the virtual nodes that match, but never a real agent's or vk's own. "
        f"Repeatable. Default: {names.LIQO_SELECTOR}.",
    ),
    options.declared("distro", "supervisors", "supervisor_tls_name"),
    click.option(
        "--certificate-lifetime",
        metavar="SECONDS",
        type=click.IntRange(config.MIN_LIFETIME, config.MAX_LIFETIME),
        help="How long each node's certificate lasts. Default: one day.",
    ),
)


@click.group()
def liqo() -> None:
    """Mend `proxy error ... code 502` from logs and exec on Liqo's nodes, on k3s and RKE2.

    A hook holds the tunnels that these distributions need and Liqo does not open. It changes
    nothing in Liqo, and may come before or after `liqoctl peer`.

    \b
    Example:
      vk liqo install --image registry.example/vk:0.1.0
    """


@liqo.command(short_help="Install or upgrade the hook.")
@options.consumer
@options.image
@hook_options
@options.chart_values
@click.option("--dry-run", is_flag=True, help="Print what would be applied, and change nothing.")
def install(
    kubeconfig: str | None,
    context: str | None,
    image: str | None,
    selectors: tuple[str, ...],
    distro: str | None,
    supervisors: tuple[str, ...],
    supervisor_tls_name: str | None,
    certificate_lifetime: int | None,
    files: tuple[Path, ...],
    dry_run: bool,
) -> None:
    """Install the hook in the consumer as the Helm release liqo-hook, and check each node.

    The hook may obtain any node's certificate: read docs/operate/security.md first.

    \b
    Examples:
      vk liqo install --image registry.example/vk:0.1.0
      vk liqo install --selector type=virtual-kubelet
    """
    import asyncio

    from vk.install import chart_values, hook, values
    from vk.kube import kubeconfig as kubeconfigs

    flags = {
        "image": image,
        "selectors": list(selectors),
        "distro": distro,
        "supervisors": list(supervisors),
        "supervisorTlsName": supervisor_tls_name,
        "certificateLifetime": certificate_lifetime,
    }
    chosen = values.combine(files, flags, chart_values.HOOK_CHART)
    access = kubeconfigs.load("consumer", kubeconfig, context)
    asyncio.run(hook.install(access, chosen, _say, dry_run=dry_run))


@liqo.command(short_help="Remove the hook.")
@options.consumer
def uninstall(kubeconfig: str | None, context: str | None) -> None:
    """Remove the hook and all that it made. Liqo's pods run on, and the 502 comes back.

    \b
    Example:
      vk liqo uninstall
    """
    import asyncio

    from vk.install import hook
    from vk.kube import kubeconfig as kubeconfigs

    asyncio.run(hook.uninstall(kubeconfigs.load("consumer", kubeconfig, context), _say))


@liqo.command(short_help="Run the hook in the foreground.")
@options.consumer
@hook_options
@options.metrics_port
@options.declared("log_format", "log_level")
def run(
    kubeconfig: str | None,
    context: str | None,
    selectors: tuple[str, ...],
    distro: str | None,
    supervisors: tuple[str, ...],
    supervisor_tls_name: str | None,
    certificate_lifetime: int | None,
    metrics_port: int,
    log_format: str,
    log_level: str,
) -> None:
    """Run the hook until stopped. This machine must reach the servers and the consumer's pods.

    \b
    Example, on a server:
      vk liqo run --kubeconfig /etc/rancher/k3s/k3s.yaml
    """
    import uvloop

    from vk import logs
    from vk.install import hook
    from vk.kube import kubeconfig as kubeconfigs
    from vk.liqo.hook import Settings

    logs.configure(log_format, log_level)
    access = kubeconfigs.load("consumer", kubeconfig, context)
    settings = Settings(
        selectors or [names.LIQO_SELECTOR],
        distro,
        supervisors,
        supervisor_tls_name,
        certificate_lifetime or names.HOOK_LIFETIME,
    )
    uvloop.run(hook.run(access, settings, metrics_port, _say))


def _say(line: str) -> None:
    click.echo(plain(line))
