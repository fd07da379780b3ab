"""Choosing and running upstream's specs with Ginkgo."""

import json
import re
import subprocess
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime

from tests.lab.options import LabError

CONFORMANCE = r"\[(Node)?Conformance\]"
WITH_CLAIMS = (
    "StatefulSet .*(should provide basic identity|should adopt matching orphans"
    "|should not deadlock|with PVCs|Non-retain StatefulSetPersistentVolumeClaimPolicy)"
)
POLICIES = r"Netpol .*\[Feature:NetworkPolicy\]"
LEFT_OUT = (
    r"\[(Serial|Disruptive|Slow|Flaky)\]|\[Feature:(?!NetworkPolicy\])",
    "running a container with a new image",  # These pull from the internet.
)
REFILL_INTERVAL = 1.0
TIME_LIMIT = "3h"


@dataclass(frozen=True)
class Spec:
    name: str
    state: str  # Ginkgo's: passed, failed, timedout, skipped and so on.
    began: float = 0.0
    ended: float = 0.0
    namespaces: tuple[str, ...] = ()
    message: str = ""

    @property
    def kind(self):
        if re.search(POLICIES, self.name):
            return "policies"
        return "with claims" if re.search(WITH_CLAIMS, self.name) else "conformance"


def names(programs, folder):
    """Of every spec that this suite is for."""
    focus = f"--focus={CONFORMANCE}|{WITH_CLAIMS}|{POLICIES}"
    command = _command(programs, folder, "--dry-run", focus)
    with (folder / "ginkgo.log").open("w") as log:
        subprocess.run(command, stdout=log, stderr=log)
    found = (spec.name for spec in _read(folder) if spec.state == "passed")
    return sorted(name for name in found if not re.search("|".join(LEFT_OUT), name))


def run(lab, programs, folder, wanted, pool, parallel):
    """The results of the specs with these names."""
    filters = [f"--focus={re.escape(name)}$" for name in wanted]
    command = _command(programs, folder, f"--procs={parallel}", *filters)
    command += [f"--kubeconfig={lab.kubeconfig}", "--context=consumer", "--kubectl-path=kubectl"]
    (folder / "report.json").unlink()
    with (
        (folder / "ginkgo.log").open("w") as log,
        lab.popen(
            *command, env={"NAMESPACE_POOL": str(pool.folder)}, cwd=folder, stdout=log, stderr=log
        ) as ginkgo,
    ):
        while ginkgo.returncode is None:
            pool.refill()
            with suppress(subprocess.TimeoutExpired):
                ginkgo.wait(REFILL_INTERVAL)
    return [spec for spec in _read(folder) if spec.name in wanted]


def _command(programs, folder, *options):
    return [
        *(programs / "ginkgo", "--no-color", "--silence-skips", "-v", "--seed=1"),
        *(f"--timeout={TIME_LIMIT}", f"--output-dir={folder}", "--json-report=report.json"),
        *(*options, programs / "e2e.test", "--", "--provider=skeleton"),
    ]


def _read(folder):
    try:
        [suite] = json.loads((folder / "report.json").read_text())
    except FileNotFoundError:
        raise LabError(f"Ginkgo wrote no report. See {folder / 'ginkgo.log'}.") from None
    return [_spec(each) for each in suite["SpecReports"] or [] if each["LeafNodeType"] == "It"]


def _spec(report):
    words = [*(report["ContainerHierarchyTexts"] or []), report["LeafNodeText"]]
    entries = report.get("ReportEntries") or []
    return Spec(
        " ".join(filter(None, words)),
        report["State"],
        *(datetime.fromisoformat(report[key]).timestamp() for key in ("StartTime", "EndTime")),
        tuple(each["Name"].partition(" ")[2] for each in entries if "namespace " in each["Name"]),
        report.get("Failure", {}).get("Message", ""),
    )
