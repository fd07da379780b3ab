from functools import partial

from tests.bench.scenario import Row, interleave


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
