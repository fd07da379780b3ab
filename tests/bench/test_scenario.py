import json
import math
import subprocess
import sys
from functools import partial

import pytest

from tests.bench.scenario import OTHER, Row, interleave
from tests.lab import host, release
from tests.lab.options import ROOT


def test_contenders_warm_up_and_then_take_turns_at_going_first():
    calls = []

    def measure(name):
        calls.append(name)
        return {"turn": len(calls)}

    rounds = interleave(2, {name: partial(measure, name) for name in ("vk", "other")})
    row = rounds.row("work", "turn", "")
    assert (row.ours, row.beside, row.baseline) == ([3, 6], "other", [4, 5])


def test_a_target_bounds_the_median_ratio_or_without_a_baseline_the_figure():
    assert Row("work", "s", [2, 2, 90], "other", [1, 1, 1], at_most=2).met is True
    assert Row("work", "s", [2, 2, 90], "other", [4, 4, 4], at_least=1).met is False
    assert Row("work", "MiB", [80, 95, 95], at_most=90).met is False
    assert Row("work", "MiB", [80]).met is None
    assert Row("work", "s", [3], "other", [9], at_most=2, absolute=True).met is False


def test_a_target_on_what_vk_adds_bounds_the_difference():
    assert Row("work", "ms", [110], "other", [10], adds=True, at_most=100).met is True
    assert Row("work", "ms", [1101], "other", [1000], adds=True, at_most=100).met is False


@pytest.mark.parametrize(("ours", "ratio", "met"), [(0, 1, True), (0.6, math.inf, False)])
def test_beside_a_figure_of_zero_only_zero_is_no_worse(ours, ratio, met):
    row = Row("work", "s", [ours], "other", [0], at_most=1, other=[0])
    assert (row.compared, row.met) == ([ratio], met)
    assert (row.cost_ratios, row.met_against) == ([ratio], met)


@pytest.mark.soak
def test_every_scenario_runs_and_writes_its_figures(tmp_path):
    if reason := host.obstacle():
        pytest.skip(reason)
    figures = tmp_path / "figures.json"
    options = ["--rounds=1", "--scale=0.02", "--pods", "2", "4", "8", f"--json={figures}"]
    options.append(f"--against={release.COMMIT}")
    subprocess.run([sys.executable, "-m", "tests.bench", *options], cwd=ROOT, check=True)
    rows = {row["work"]: row for row in json.loads(figures.read_text())["rows"]}
    assert all(row["ours"] for row in rows.values())
    assert rows["8 pods, writes to pods in a restart"]["ours"] == [0]


def test_another_commit_is_compared_by_cost_and_is_not_the_baseline():
    figures = {"vk": 2, OTHER: 4, "direct": 1}
    rounds = interleave(1, {name: partial(dict, figure=value) for name, value in figures.items()})
    time, rate = (rounds.row("work", "figure", unit, of_other=0.5) for unit in ("s", "MiB/s"))
    assert (time.beside, time.compared) == ("direct", [2])
    assert (time.cost_ratios, time.met_against) == ([0.5], True)
    assert (rate.cost_ratios, rate.met_against) == ([2], False)
