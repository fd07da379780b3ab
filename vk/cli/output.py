"""Printing for commands that only read."""

import json
from collections.abc import Sequence

import click

NO_PEERINGS = "There are no peerings and no Liqo nodes. `vk peer NAME` makes one."

option = click.option(
    "-o",
    "--output",
    type=click.Choice(["table", "json", "yaml"]),
    default="table",
    help="Default: table.",
)


def document(peerings: Sequence[object], style: str) -> None:
    """Prints dataclasses as JSON or YAML."""
    import yaml

    from vk.typed_json import to_json

    value = {"peerings": [to_json(each) for each in peerings]}
    text = (
        json.dumps(value, indent=2) if style == "json" else yaml.safe_dump(value, sort_keys=False)
    )
    click.echo(text.rstrip("\n"))


def plain(text: str) -> str:
    """Replaces control characters, so that text from another machine cannot steer the terminal."""
    return "".join(c if c.isprintable() else " " for c in text)


def table(rows: Sequence[Sequence[str]]) -> None:
    """Prints a table as kubectl does: never cut or wrapped, so that grep and awk work."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        click.echo(plain("   ".join(map(str.ljust, row, widths))).rstrip())
