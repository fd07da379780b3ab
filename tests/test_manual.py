"""The manual's links lead somewhere, and its reference agrees with the code."""

import ast
import importlib
import operator
import re

import pytest

from tests import manual
from tests.generated import reference
from tests.lab.options import ROOT
from vk.gateway import problems
from vk.pods import status

PAGES = [*ROOT.glob("*.md"), *manual.DOCS.rglob("*.md")]
SOURCES = (".ci", ".github", "charts", "image", "tests", "tunnel", "vk")
REASONS = manual.DOCS / "reference/reasons.md"
# The calls that give a held pod or an event its reason, with that argument's position.
REASON_ARGUMENT = {"Held": 0, "warn": 1, "_warn": 1}


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(), flags=re.DOTALL)


def anchors(page):
    """The anchors that GitHub gives the page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", each.lower()).replace(" ", "-") for each in headings}


def links(page):
    """Yield the file and the anchor of each relative link."""
    for link in re.findall(r"\]\(([^):\s]+)\)", prose(page)):
        file, _, anchor = link.partition("#")
        yield (page.parent / file).resolve() if file else page, anchor


def test_every_link_leads_to_a_file_and_a_heading():
    broken = [
        f"{page.relative_to(ROOT)}: {file.name}#{anchor}"
        for page in PAGES
        for file, anchor in links(page)
        if not file.exists() or (anchor and anchor not in anchors(file))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    assert set(manual.DOCS.rglob("*.md")) <= {file for file, _ in links(ROOT / "README.md")}


def test_every_page_that_a_file_mentions_exists():
    files = [*PAGES, ROOT / "Makefile", *(f for each in SOURCES for f in (ROOT / each).rglob("*"))]
    missing = [
        f"{file.relative_to(ROOT)}: {path}"
        for file in files
        if file.is_file() and file.suffix != ".pyc"
        for path in re.findall(r"\bdocs/[\w/-]+\.md", file.read_text(errors="replace"))
        if not (ROOT / path).exists()
    ]
    assert missing == []


def test_every_guide_has_a_test_that_runs_it():
    tested = re.findall(r'steps\("(.*?)"\)', (ROOT / "tests/e2e/test_guides.py").read_text())
    assert {page.stem for page in manual.DOCS.glob("guide/*.md")} == set(tested)


@pytest.mark.parametrize("page", reference.PAGES, ids=lambda page: page.stem)
def test_the_reference_is_up_to_date(page):
    assert page.read_text() == reference.wanted(page), "run `python -m tests.generated`"


def listed_reasons():
    """The names in the first column of the page's tables."""
    first_cells = re.findall(r"^\| (.*?) \|", REASONS.read_text(), re.MULTILINE)
    return set(re.findall(r"`(\w+)`", "".join(first_cells)))


def reasons_in(file):
    """Yield each reason that a module passes as a literal or as a named constant."""
    module = ".".join(file.relative_to(ROOT).with_suffix("").parts)
    for call in ast.walk(ast.parse(file.read_text())):
        name = ast.unparse(call.func).rpartition(".")[2] if isinstance(call, ast.Call) else None
        if name not in REASON_ARGUMENT or len(call.args) <= REASON_ARGUMENT[name]:
            continue
        argument = call.args[REASON_ARGUMENT[name]]
        if isinstance(argument, ast.Constant):
            yield argument.value
        elif re.fullmatch(r"(\w+\.)?[A-Z_]+", constant := ast.unparse(argument)):
            yield operator.attrgetter(constant)(importlib.import_module(module))


def test_the_reference_lists_each_reason_of_a_held_pod_or_an_event():
    files = [f for f in (ROOT / "vk").rglob("*.py") if re.search(r"(Held|warn)\(", f.read_text())]
    reasons = {reason for file in files for reason in reasons_in(file)}
    assert {"MissingConfig", "NetworkPolicyNotInForce", "LabelIgnored", "Evicted"} <= reasons
    # These reach `warn` through a variable.
    reasons |= {*status.DISRUPTIONS, "ClaimRelabelled"}
    reasons |= {v for k, v in vars(problems).items() if k.isupper() and str(v).isalpha()}
    assert sorted(reasons - listed_reasons()) == []


def test_each_reason_and_event_in_the_reference_is_one_that_vk_has():
    source = "".join(file.read_text() for file in (ROOT / "vk").rglob("*.py"))
    assert [each for each in listed_reasons() if f'"{each}"' not in source] == []
