"""Running `vk status` and `vk doctor` on one node."""

import json

from tests.lab import wait_for


def status(lab, name, *flags):
    (found,) = json.loads(lab.run("vk", "status", name, "-o", "json", *flags).stdout)["peerings"]
    return found


def diagnosis(lab, name, *flags):
    done = lab.run("vk", "doctor", name, "-o", "json", *flags, check=False)
    assert done.stdout, done.stderr
    (found,) = json.loads(done.stdout)["peerings"]
    assert done.returncode == (1 if found["brokenHop"] or found["problems"] else 0)
    return found


def doctor(lab, name, *flags):
    """The hops by name, and the broken one's name."""
    found = diagnosis(lab, name, *flags)
    return {hop["name"]: hop for hop in found["hops"]}, found["brokenHop"]


def healthy(lab, name, *flags):
    hops, broken = doctor(lab, name, *flags)
    assert broken is None, hops
    return hops


def broken_at(lab, name, hop, *flags, saying=""):
    """That hop, once the doctor names it as the first broken one."""

    def look():
        hops, broken = doctor(lab, name, *flags)
        assert broken == hop and saying in hops[hop]["detail"], hops
        assert list(hops)[-1] == hop and hops[hop]["remedy"]
        return hops[hop]

    return wait_for(look, f"the doctor to find the {hop} hop broken")
