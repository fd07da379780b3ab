"""Printing for commands that only read."""

import json
from collections.abc import Sequence
from typing import Any

import click

NONE = "There are no peerings and no Liqo nodes. `vk peer NAME` makes one."

option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "yaml"]),
    default="table",
    help="Default: table.",
)


def document(value: dict[str, Any], style: str) -> None:
    import yaml

    text = (
        json.dumps(value, indent=2) if style == "json" else yaml.safe_dump(value, sort_keys=False)
    )
    click.echo(text.rstrip("\n"))


def plain(text: str) -> str:
    """Much of it was written by another machine, which must not steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def table(rows: Sequence[Sequence[str]]) -> None:
    """As kubectl prints one: never cut or wrapped, so that grep and awk work."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(plain("   ".join(map(str.ljust, row, widths))).rstrip())
