"""Prints a command's results as a table, JSON or YAML."""

import json
import re
import shlex
from collections.abc import Mapping, Sequence

import click

NO_PEERINGS = "There are no peerings and no Liqo nodes. `vk peer NAME` makes one."

# The commands, in backticks, that act on the consumer. Those named `changes` may need the provider.
_SUGGESTED = re.compile(
    r"`((?:(?P<changes>vk (?:peer|offload|unpeer) (?!NAME)[^-`])"
    r"|vk (?:status|doctor|enrol \w|liqo \w)"
    r"|kubectl (?:uncordon|taint|patch runtimeclass|get csr))[^`]*)`"
)

option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "yaml"]),
    default="table",
    help="Default: table.",
)


def pastable(text: str, given: Mapping[str, str] | None = None) -> str:
    """Add the flags that chose the clusters to each command that `text` suggests.

    `given` has those flags. By default, they are the running command's.
    """
    context = click.get_current_context(silent=True)
    flags = given if given is not None else (context and context.obj) or {}

    def complete(command: re.Match[str]) -> str:
        wanted = ("--kubeconfig", "--context")
        both = command["changes"] is not None
        added = [f" {k}={shlex.quote(v)}" for k, v in flags.items() if both or k in wanted]
        return f"`{command[1]}{''.join(added)}`"

    return _SUGGESTED.sub(complete, text)


def _all_pastable(value: object) -> object:
    if isinstance(value, dict):
        return {key: _all_pastable(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(_all_pastable, value))
    return pastable(value) if isinstance(value, str) else value


def document(items: Sequence[object], style: str, key: str = "peerings", **fields: str) -> None:
    """Print Structs as JSON or YAML, as a list under `key` that follows the other `fields`."""
    import msgspec
    import yaml

    value = {**fields, key: _all_pastable(msgspec.to_builtins(list(items)))}
    text = (
        json.dumps(value, indent=2) if style == "json" else yaml.safe_dump(value, sort_keys=False)
    )
    click.echo(text.rstrip("\n"))


def plain(text: str) -> str:
    """Replace control characters, so that text from another machine cannot steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def table(rows: Sequence[Sequence[str]]) -> None:
    """Print a table as kubectl does: never cut or wrapped, so that grep and awk work."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(plain("   ".join(map(str.ljust, row, widths))).rstrip())
