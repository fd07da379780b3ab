"""Every flag has a limit, and what is past it is refused in a few words."""

import contextlib

import click
import pytest
from click.testing import CliRunner
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.generated import reference
from vk.cli import limits as flag_limits
from vk.cli import vk
from vk.errors import VkError
from vk.inputs import limits
from vk.kube import quantity
from vk.peering import placement

HUGE = "9" * 100_000
PARAMETERS = {
    f"{' '.join(words)} {flag_limits.name_of(each)}": (words, each)
    for words, each in reference.parameters()
}
WITH_VALUES = [name for name, (_, each) in PARAMETERS.items() if not getattr(each, "is_flag", 0)]


@pytest.fixture(autouse=True)
def no_command_runs(monkeypatch):
    def invoke(command, context):
        if not isinstance(command, click.Group):
            raise AssertionError("the flags were accepted")

    monkeypatch.setattr(click.Command, "invoke", invoke)


def refusal(*arguments):
    """What the user is told."""
    result = CliRunner().invoke(vk, arguments)
    if isinstance(result.exception, VkError):
        return str(result.exception)
    assert result.exit_code == 2, result.exception
    return result.output


def arguments_with(name, values):
    """A command line on which that parameter has these values."""
    words, parameter = PARAMETERS[name]
    if isinstance(parameter, click.Option):
        return [*words, *(f"{flag_limits.name_of(parameter)}={each}" for each in values)]
    positional = [p for w, p in PARAMETERS.values() if w == words and isinstance(p, click.Argument)]
    return [*words, *(values[0] if each is parameter else "edge" for each in positional)]


def test_every_flag_has_a_limit():
    lacking = [name for name, (_, each) in PARAMETERS.items() if flag_limits.limit_of(each) is None]
    assert not lacking, "add it to OTHERS in vk/cli/limits.py"
    assert flag_limits.OTHERS.keys() <= {flag_limits.name_of(p) for _, p in PARAMETERS.values()}


def test_a_new_flag_has_no_limit_until_one_is_declared():
    for kind in (str, int, float, click.IntRange(0), click.Path()):
        assert flag_limits.limit_of(click.Option(["--new"], type=kind)) is None


@pytest.mark.parametrize("name", WITH_VALUES)
def test_a_huge_value_is_refused_with_the_flag_and_its_limit(name):
    parameter = PARAMETERS[name][1]
    said = refusal(*arguments_with(name, [HUGE]))
    assert flag_limits.name_of(parameter).strip("[]") in said
    assert limits.describe(flag_limits.limit_of(parameter)) in said or "at most" in said
    assert len(said) < 600


@pytest.mark.parametrize("name", [n for n in WITH_VALUES if PARAMETERS[n][1].multiple])
def test_a_flag_cannot_be_repeated_without_end(name):
    limit = flag_limits.limit_of(PARAMETERS[name][1])
    most = limit.get("maxItems") or limit["maxProperties"]
    said = refusal(*arguments_with(name, [f"n{number}" for number in range(most + 1)]))
    assert f"{name.split()[-1]} is past its limit: at most {most:,} " in said


@pytest.mark.parametrize(
    ("arguments", "says"),
    [
        ([HUGE], "No such command"),
        ([f"--{HUGE}"], "No such option"),
        (["run", "edge", f"--{HUGE}"], "No such option"),
        (["run", "edge", *map(str, range(10_000))], "unexpected extra arguments"),
        (["run", "edge", "--port=1e400"], "from 0 to 65,535"),
        (["run", "edge", "--port=" + "9" * 4000], "0<=x<=65535"),
        (["run", "edge", "--linger=nan"], "from 0 to 300"),
        (["run", "edge", "--cpu=1e999999999"], "--cpu is past its limit: an amount from 0"),
        (["run", "edge", "--cpu=1e-999999999"], "not a valid amount for --cpu"),
        (["run", "edge", "--memory=inf"], "not a valid amount for --memory"),
        (["run", "edge", "--resource=pods=1G"], "--resource.pods is past its limit"),
        (["run", "edge", f"--node-label=a={HUGE}"], "--node-label.a is past its limit: at most 63"),
        (["run", "edge", "--remote-toleration=" + "a," * 101], "at most 100 items"),
        (["run", "edge", "--state-secret=a/\udcff"], "--state-secret is not UTF-8"),
        (["liqo", "run", *[f"-l{'a' * 4000}"] * 100], "168 KiB in all"),
    ],
    ids=lambda given: ascii(given)[:40],
)
def test_other_absurd_command_lines_get_a_short_refusal(arguments, says):
    said = refusal(*arguments)
    assert says in said
    assert len(said) < 2500


def test_a_thousand_namespaces_with_the_longest_names_are_accepted():
    flags = [f"--offload={number:063}={number:063}" for number in range(limits.MAX_NAMESPACES)]
    assert str(CliRunner().invoke(vk, ["run", "edge", *flags]).exception).endswith("accepted")


@pytest.mark.parametrize("parse", [placement.parse_selector, placement.parse_tolerations])
def test_a_pods_annotation_is_limited_and_never_quoted_whole(parse):
    assert len(parse([",".join(f"k{n}=v" for n in range(100))], "the annotation")) == 100
    with pytest.raises(VkError, match="the annotation is past its limit: at most 100 items"):
        parse([",".join(f"k{n}=v" for n in range(101))], "the annotation")
    with pytest.raises(VkError, match=r"^.{,200} in the annotation is not .{,200}$"):
        parse([HUGE], "the annotation")


@settings(derandomize=True, max_examples=500, deadline=None)
@given(
    st.builds(
        "{}{}{}{}".format,
        st.sampled_from(["", "+", "0"]),
        st.sampled_from("159"),
        st.integers(0, 19).map("9".__mul__),
        st.sampled_from(["", ".", ".99"]),
    ),
    st.sampled_from(
        ["", *"numkMGTPE", *(f"{e}{n}" for e in ("e", "E+") for n in (*range(21), 99))]
    ),
    st.sampled_from([(limits.COUNT, 10**9), (limits.AMOUNT, 10**18)]),
)
def test_counting_digits_limits_an_amount_as_arithmetic_would(number, suffix, limit):
    accepted = False
    with contextlib.suppress(VkError):
        limits.check(limit[0], number + suffix, "it")
        accepted = True
    assert accepted == (quantity.parse(number + suffix) < limit[1])
