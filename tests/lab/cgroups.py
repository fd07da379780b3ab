"""A cgroup for each node, which it sees as the root. Kubelets would otherwise fight over one."""

from pathlib import Path

from tests.lab import keeper
from tests.lab.options import LabError

ROOT = Path("/sys/fs/cgroup")
NEEDED = {"cpu", "cpuset", "memory", "pids"}


def prepare(sandbox, node):
    """Make the node's cgroups afresh. Returns them, and the script that mounts them inside."""
    name = f"{sandbox.folder.name}-{node}"
    groups, script = (
        _version_2(name) if (ROOT / "cgroup.controllers").exists() else _version_1(name)
    )
    with (sandbox.folder / "cgroups").open("a") as record:
        record.writelines(f"{group}\n" for group in groups)
    for group in groups:
        keeper.remove_cgroup(group)
        group.mkdir()
        if not (group / "cgroup.controllers").exists() and (group / "cpuset.cpus").exists():
            for setting in ("cpuset.cpus", "cpuset.mems"):  # Version 1 starts them empty.
                (group / setting).write_text((group.parent / setting).read_text())
    return groups, script


def _version_1(name):
    mounts = [line.split() for line in Path("/proc/mounts").read_text().splitlines()]
    points = {
        point: set(flags.split(",")) for _, point, kind, flags, *_ in mounts if kind == "cgroup"
    }
    groups, script = [], [f"mount -t tmpfs cgroup {ROOT}"]
    for line in Path("/proc/self/cgroup").read_text().splitlines():
        _, controllers, own = line.split(":", 2)
        point = next((p for p, flags in points.items() if flags >= {*controllers.split(",")}), None)
        if point:
            # Below our own, so that the lab stays within whatever limits we were given.
            parent = Path(point + own)
            groups.append((parent if parent.exists() else Path(point)) / name)
            flags = f"none,{controllers}" if controllers.startswith("name=") else controllers
            script.append(f"mkdir {point}; mount -t cgroup -o {flags} cgroup {point}")
    return groups, "\n".join(script)


def _version_2(name):
    # Only a cgroup with no process of its own can hand controllers down. So the node's goes
    # directly under the root, and its first process steps aside into a leaf.
    handed_down = ROOT / "cgroup.subtree_control"
    available = set((ROOT / "cgroup.controllers").read_text().split())
    for controller in NEEDED & available - set(handed_down.read_text().split()):
        try:
            handed_down.write_text(f"+{controller}")
        except OSError as error:
            raise LabError(f"cannot enable {controller} in {handed_down}: {error}") from None
    script = f"""
        mount -t cgroup2 cgroup2 {ROOT}
        mkdir {ROOT}/init
        for pid in $(<{ROOT}/cgroup.procs); do echo $pid >{ROOT}/init/cgroup.procs || true; done
        for each in $(<{ROOT}/cgroup.controllers); do
            echo +$each >{ROOT}/cgroup.subtree_control
        done
    """
    return [ROOT / name], script
