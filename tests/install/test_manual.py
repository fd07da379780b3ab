"""The manual describes the chart as it is."""

import re

import yaml

from tests.install.rendering import CHART
from tests.lab.options import ROOT


def paths(values, prefix=""):
    """The dotted name of each value. Those under `resources` are Kubernetes' own."""
    for key, value in values.items():
        if value and isinstance(value, dict) and key != "resources":
            yield from paths(value, f"{prefix}{key}.")
        else:
            yield prefix + key


def documented():
    """The names in the first column of the table of values. `.b` after `a.c` stands for `a.b`."""
    section = (ROOT / "docs/peering.md").read_text().partition("## Chart values")[2]
    for cell in re.findall(r"^\| (`.*?) \|", section.partition("\n## ")[0], re.MULTILINE):
        first, *others = re.findall(r"`(.*?)`", cell)
        yield first
        for name in others:
            yield first.rpartition(".")[0] + name if name.startswith(".") else name


def test_the_manual_lists_exactly_the_charts_values():
    """A guest's terms have one row, since `vk invite` sets them and they have their own page."""
    in_chart = paths(yaml.safe_load((CHART / "values.yaml").read_text()))
    listed, existing = (
        {re.sub(r"^invitation\..*", "invitation", name) for name in names}
        for names in (documented(), in_chart)
    )
    assert listed == existing
