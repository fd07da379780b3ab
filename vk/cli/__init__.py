"""The command line: one file a command, which parses, calls and prints.

A command's file is imported only when it is named, and imports the rest of vk only when it runs, so
that `--help` stays quick.
"""

import contextlib
import importlib
import os
import sys
from collections.abc import Iterator
from typing import Any

import click

from vk import __version__
from vk.cli import output
from vk.errors import VkError, brief, first_in

__all__ = ["complete_for_kubectl", "main"]

# Each command's line in `vk --help`. Those with none are run only by the charts.
SUMMARIES = {
    "completion": "Print the script for a shell's completion.",
    "doctor": "Find what breaks logs, exec or scheduling.",
    "enrol": "Give a node keys, or repair them.",
    "handover": None,
    "invitations": "As the provider's admin, list who uses the cluster.",
    "invite": "As the provider's admin, invite a consumer.",
    "liqo": "Make logs and exec work on Liqo's nodes.",
    "offload": "Add or remove one namespace of a peering.",
    "peer": "Install a virtual node, or change its options.",
    "reach": None,
    "revoke": "As the provider's admin, end an invitation or a peering.",
    "router": None,
    "run": "Run the virtual node in the foreground.",
    "status": "Show each peering and its tunnels.",
    "unpeer": "Remove a peering from both clusters.",
    "version": "Show the version of this program and of each peering.",
}


class _LazyGroup(click.Group):
    """Lists placeholders, and replaces the one that is named with `vk.cli.NAME.NAME`."""

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        """Import the named command, and check its arguments against their limits."""
        name, command, rest = super().resolve_command(ctx, args)
        if name:
            command = getattr(importlib.import_module(f"vk.cli.{name}"), name)
        if command and not ctx.resilient_parsing:
            from vk.cli import limits

            limits.check(command, rest)
        return name, command, rest

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        """Parse as click does, but with brief usage errors."""
        with _brief_usage_errors():
            return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        """Run the command as click does, but with brief usage errors."""
        with _brief_usage_errors():
            return super().invoke(ctx)


@contextlib.contextmanager
def _brief_usage_errors() -> Iterator[None]:
    """Shorten click's usage errors, which quote an unknown flag or a bad value in full."""
    try:
        yield
    except click.exceptions.NoArgsIsHelpError:
        raise
    except click.UsageError as error:
        raise click.UsageError(brief(error.format_message()), error.ctx) from None


@click.group(
    cls=_LazyGroup,
    commands=[
        click.Command(name, short_help=line, hidden=not line) for name, line in SUMMARIES.items()
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, message="vk %(version)s")
def vk() -> None:
    """Make another Kubernetes cluster (the provider) a node of yours (the consumer).

    \b
    Examples:
      vk peer edge --remote-kubeconfig provider.yaml --image registry.example/vk:1
      vk run edge --remote-kubeconfig provider.yaml
    """


def main() -> None:
    """Run the command line. On a VkError, print the error and exit with status 1."""
    shell, _, request = os.environ.get("_VK_COMPLETE", "").partition("_")
    if request == "complete":
        from vk.cli import completion

        if shell in completion.SHELLS:
            completion.answer_shell(vk, shell)
    cluster_flags: dict[str, str] = {}
    try:
        vk(obj=cluster_flags)
    except* VkError as group:
        click.echo(output.pastable(f"error: {first_in(group)}", cluster_flags), err=True)
    sys.exit(1)  # click exits by itself on every other path.


def complete_for_kubectl() -> None:
    """Be `kubectl_complete-vk`, the program that kubectl asks to complete `kubectl vk`."""
    from vk.cli import completion

    completion.answer_kubectl(vk, sys.argv[1:])
