"""Fixtures that give any test the lab, and the rules about skipping. See docs/lab.md."""

import os
from contextlib import ExitStack

import pytest

from tests.lab import Lab, Peering, host, own, tools, unique
from tests.lab.lab import FOLDER_VARIABLE
from tests.lab.workstation import Workstation

LOG_LINES = 60
# Workers take files in this order, so that no long file starts when the others are nearly done.
# Only one of the first three needs the image, since any other would wait idle for its build.
STARTING_ORDER = (
    "tests/e2e/peering/test_in_consumer.py",
    "tests/e2e/test_main_job.py",
    "tests/e2e/faults/",
    "tests/e2e/peering/",
    "tests/e2e/network/",
    "tests/e2e/invitations/",
    "tests/e2e/liqo/",
    "tests/e2e/doctor/",
    "tests/e2e/workloads/",
    "tests/interop/",
    "tests/e2e/",
    "",
)


def pytest_addoption(parser):
    parser.addoption(
        "--no-fetch", action="store_true", help="skip tests that would download or build a tool"
    )


def pytest_configure(config):
    if config.getoption("no_fetch"):
        tools.before_fetch = lambda name: pytest.skip(f"needs {name}, which `make test` fetches")


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config, items):
    if hasattr(config, "workerinput"):
        items.sort(key=lambda item: [item.nodeid.startswith(s) for s in STARTING_ORDER].index(True))


@pytest.fixture(scope="session")
def new_lab():
    """`with new_lab(servers=3) as lab:` boots a lab with those options, or skips if none can be."""

    def new(**options):
        if own.requested():
            pytest.skip("needs a lab of its own")
        if reason := host.obstacle():
            pytest.skip(reason)
        return Lab(**options)

    return new


@pytest.fixture(scope="session")
def lab(new_lab):
    """The lab that this process's tests share. A test must leave it working."""
    if (folder := os.environ.get(FOLDER_VARIABLE)) and not own.requested():
        yield Lab.attach(folder)
        return
    shared = (own.OwnClusters() if own.requested() else new_lab()).start()
    yield shared
    shared.stop()


@pytest.fixture(autouse=True)
def _on_the_workstation(request):
    """A test that uses `lab` runs on its workstation, with the environment that RUN has."""
    if "lab" not in request.fixturenames:
        yield
        return
    lab = request.getfixturevalue("lab")
    wanted = lab.environment()
    with lab.inside(), pytest.MonkeyPatch.context() as patch:
        for name in os.environ.keys() - wanted.keys():
            patch.delenv(name)
        for name, value in wanted.items() - os.environ.items():
            patch.setenv(name, value)
        yield


@pytest.fixture
def consumer(lab):
    return lab.consumer


@pytest.fixture
def provider(lab):
    return lab.provider


@pytest.fixture
def namespace(consumer):
    """A new namespace on the consumer."""
    name = consumer.create_namespace(unique("test"))
    yield name
    consumer.delete("namespace", name)


@pytest.fixture
def peer(lab):
    """`peer("--flag", ...)` starts a Peering that ends with the test."""
    with ExitStack() as stack:
        yield lambda *flags, **keywords: stack.enter_context(Peering(lab, *flags, **keywords))


@pytest.fixture(scope="module")
def peering(lab):
    """A running Peering that the tests of one file share."""
    with Peering(lab) as shared:
        yield shared


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    report = yield
    must_run = os.environ.get("CI") and not item.config.getoption("no_fetch")
    if report.skipped and must_run and not hasattr(report, "wasxfail"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips. {report.longrepr[2]}"
    elif report.failed:
        labs = [each for each in item.funcargs.values() if isinstance(each, Workstation)]
        for log in {log for lab in labs for log in lab.folder.glob("logs/*.log")}:
            # Of vk's and the supervisors' logs, those that grew while the test ran.
            ours = log.stem.startswith("vk-") or log.stem.endswith("-supervisor")
            if ours and log.stat().st_mtime >= call.start - 1:
                lines = log.read_text(errors="replace").splitlines()[-LOG_LINES:]
                report.sections.append((f"end of {log.name}", "\n".join(lines)))
    return report


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and os.environ.get("CI"):
        report.outcome, report.longrepr = "failed", f"CI allows no skips. {report.longrepr[2]}"
    return report


def pytest_terminal_summary(terminalreporter):
    reasons = [report.longrepr[2] for report in terminalreporter.stats.get("skipped", [])]
    if reasons:
        terminalreporter.section(f"{len(reasons)} TESTS DID NOT RUN", "!", red=True, bold=True)
        for reason in sorted(set(reasons)):
            terminalreporter.line(f"{reasons.count(reason):5} {reason}", red=True)
