"""The `scene` fixture, tests whose waits overlap, and the table of recovery times."""

from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.e2e.faults.scene import Scene
from tests.lab import Lab

AT_ONCE = 4  # Each is a vk process and a few pods.


@pytest.fixture(scope="module")
def _stage(lab):
    if not isinstance(lab, Lab):
        pytest.skip("needs the lab's fault controls")
    return lab


@pytest.fixture
def scene(request, _stage):
    with Scene(_stage, request.node.user_properties) as scene:
        yield scene


@pytest.fixture(scope="module")
def overlapping(request, _stage):
    """Runs a file's selected tests side by side. Each takes `scene`, and breaks only its own."""

    def play(item):
        parameters = item.callspec.params if hasattr(item, "callspec") else {}
        with _stage.inside(), Scene(_stage, item.user_properties) as scene:
            item.function(scene, **parameters)

    items = [item for item in request.session.items if item.path == request.path]
    pool = ThreadPoolExecutor(AT_ONCE)
    yield {item: pool.submit(play, item) for item in items}
    pool.shutdown(cancel_futures=True)


def pytest_pyfunc_call(pyfuncitem):
    if running := pyfuncitem.funcargs.get("overlapping"):
        running[pyfuncitem].result()
        return True
    return None


def pytest_terminal_summary(terminalreporter):
    times = defaultdict(list)
    for report in terminalreporter.stats.get("passed", []):
        for name, value in report.user_properties:
            if name == "recovery":
                times[value[0]].append(value[1])
    if times and terminalreporter.config.option.markexpr != "not soak":
        terminalreporter.section("recovery times in seconds")
        width = max(map(len, times))
        terminalreporter.line(f"{'':{width}}  runs  shortest  longest")
        for what, each in sorted(times.items()):
            terminalreporter.line(f"{what:{width}}{len(each):6}{min(each):10.1f}{max(each):9.1f}")
