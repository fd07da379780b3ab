"""vk invite"""

import re
import shlex
from pathlib import Path
from typing import Any

import click

from vk.cli import options
from vk.cli.terminal import Steps
from vk.errors import VkError
from vk.inputs.limits import MAX_NAMESPACES
from vk.peering import config
from vk.peering.option_parsers import parse_url

_SECONDS = {"": 1, "s": 1, "m": 60, "h": 3600, "d": 86400}
MAX_DAYS = 30


def _duration(text: str, flag: str) -> int:
    """Convert a time such as 30m or 7d into seconds."""
    match = re.fullmatch(r"([0-9]{1,9})([smhd]?)", text)
    seconds = int(match[1]) * _SECONDS[match[2]] if match else 0
    if not 0 < seconds <= MAX_DAYS * _SECONDS["d"]:
        raise VkError(
            f"{flag} {text!r} is not a time of up to {MAX_DAYS}d. Write it like 30m or 7d."
        )
    return seconds


@click.command()
@options.guest
@options.provider
@click.option(
    "--offload",
    metavar="NS[=REMOTE]",
    multiple=True,
    help="Run the pods of the guest's namespace NS here, in REMOTE or else NS-GUEST. Repeatable.",
)
@click.option(
    "--dynamic-namespaces",
    metavar="N",
    type=click.IntRange(0, MAX_NAMESPACES),
    default=0,
    help="Also let the guest offload up to N namespaces by a label. Each gets the whole --quota.",
)
@click.option(
    "--quota",
    metavar="RESOURCE=VALUE",
    multiple=True,
    help="A limit of each namespace's ResourceQuota, such as cpu=4 or pods=20. Repeatable.",
)
@click.option(
    "--allow",
    metavar="KIND=VALUE",
    multiple=True,
    help="Grant what a guest lacks by default. The kinds are listed above. Repeatable.",
)
@click.option(
    "--deny-egress",
    metavar="CIDR",
    multiple=True,
    help="Close this range too, such as one that future nodes get addresses from. Repeatable.",
)
@options.declared("pod_security")
@click.option("--network", is_flag=True, help="Allow --network, and run its gateway here.")
@click.option(
    "--pod-ips",
    is_flag=True,
    help="Let the guest's pods dial pod IPs. Runs a router with NET_ADMIN on each node here.",
)
@click.option("--volumes", is_flag=True, help="Allow --volumes.")
@click.option(
    "--output",
    "-o",
    "file",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Where to write the invitation. Only you can read it.",
)
@click.option(
    "--request",
    "request_file",
    metavar="FILE",
    type=click.Path(path_type=Path, readable=False),
    help="Instead of writing an invitation, dial the guest that made this file with "
    "`vk peer --request`. That suits a provider that the guest cannot reach.",
)
@click.option(
    "--expires",
    "lifetime",
    metavar="TIME",
    default="3d",
    callback=options.each(_duration),
    help="How long it can be accepted, such as 30m or 12h. Default: 3d.",
)
@click.option(
    "--remote-server",
    metavar="URL",
    callback=options.each(parse_url),
    help="Where the guest reaches this cluster's API, if not at the kubeconfig's address.",
)
@click.option(
    "--reissue",
    is_flag=True,
    help="Withdraw the credentials of a guest that has accepted, so that it can accept again.",
)
@options.image
@options.chart_values
@click.option("--yes", "-y", is_flag=True, help="Do not ask before anything is removed.")
def invite(
    guest: str,
    remote_kubeconfig: str | None,
    remote_context: str | None,
    quota: tuple[str, ...],
    allow: tuple[str, ...],
    deny_egress: tuple[str, ...],
    dynamic_namespaces: int,
    pod_security: str | None,
    network: bool,
    pod_ips: bool,
    volumes: bool,
    file: Path | None,
    request_file: Path | None,
    yes: bool,
    **given: Any,
) -> None:
    """Make namespaces, quotas and a narrow account for GUEST, and a file that lets it peer once.

    It needs an admin's kubeconfig for the provider, and none for the consumer. Send the file as you
    would a password. Run it again to change the terms: give all that should hold from then on.

    \b
    What --allow can grant:
      toleration=KEY[=VALUE][:EFFECT]  Running on nodes with this taint
      priority-class=NAME, runtime-class=NAME, scheduler=NAME, finalizer=NAME
      storage-class=NAME               Claims of this class, and its free volumes
      volume=KIND                      Pods' volumes such as nfs, iscsi or csi
      egress=CIDR[:PORT]               Connecting to a private address
      namespace=NAME                   Connecting to this namespace's pods
      grace-period=SECONDS             Default: 3600
      ephemeral-storage=SIZE           For each container. Default: 20Gi

    \b
    Examples:
      vk invite acme --offload ci --quota cpu=8 --quota memory=32Gi --output acme.json
      vk invite ci --dynamic-namespaces 10 --quota cpu=4 --output ci.json
      vk invite lab --offload default=lab --volumes --expires 12h --output lab.json
      vk invite ml --offload ml --allow toleration=gpu --allow egress=10.8.0.5:443 -o ml.json
      vk invite acme --request acme.json --offload ci --quota cpu=8
    """
    import asyncio
    import contextlib
    import signal

    from vk.install import guest_quota, guest_terms, handout, invitation, invite_plan, join_request
    from vk.install import invite as command
    from vk.install.invitation import Issued
    from vk.kube import kubeconfig

    if not (given["offload"] or dynamic_namespaces):
        raise click.UsageError("Missing option '--offload' or '--dynamic-namespaces'.")
    request = invite_plan.InviteRequest(
        guest=guest,
        quota=guest_quota.parse_quota(quota),
        allow=guest_terms.parse_allow(allow),
        deny_egress=guest_terms.parse_deny_egress(deny_egress),
        options=config.Options(
            pod_security=pod_security,
            network=network,
            pod_ips=pod_ips,
            volumes=volumes,
            dynamic_namespaces=dynamic_namespaces,
        ),
        output=file,
        asked=join_request.read(request_file) if request_file else None,
        **given,
    )
    access = kubeconfig.load("provider", remote_kubeconfig, remote_context)

    async def work() -> Issued | None:
        if task := asyncio.current_task():  # Like Ctrl-C, so that the changes are undone.
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        writing = handout.writing(invitation.KIND, file, "--output") if file else None
        with writing or contextlib.nullcontext() as write, Steps() as say:
            async with invite_plan.planned(request, access, say) as plan:
                say.show(plan.changes, ask=not yes)
                return await command.apply(plan, write, say)

    try:
        issued = asyncio.run(work())
    except asyncio.CancelledError:
        raise click.Abort from None
    if dynamic_namespaces:
        total = guest_quota.total(request.quota, dynamic_namespaces)
        click.echo(f"With --dynamic-namespaces {dynamic_namespaces}, those allow in all: {total}")
    if not (issued and file):
        click.echo(f"The terms hold for {guest}, whose cluster this provider's agent dials.")
        return
    if issued.accepted:
        click.echo(
            f"The new terms hold for {guest}. It has accepted before, and needs no new file."
        )
        return
    expires = issued.invitation.expires
    click.echo(f"Send {file} to {guest}, as you would a password. Until {expires}, it can run:")
    flags = list(dict.fromkeys(f"--offload {e.partition('=')[0]}" for e in request.offload))
    flags += [f"--dynamic-namespaces {dynamic_namespaces}"] if dynamic_namespaces else []
    click.echo(f"  vk peer NAME --invitation {shlex.quote(file.name)} {' '.join(flags)}")
