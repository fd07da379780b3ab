"""A fault with its remedy, and how to word a remedy for the way that a peering is run."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Finding:
    """Scripts read these fields in `vk doctor -o json`, so none may change."""

    name: str
    detail: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.detail}. {self.remedy}"


def add_flags(name: str, run_on: str | None, flags: str, values: str) -> str:
    """How to give vk `flags`. `run_on` is the cluster that the chart runs it in, if any."""
    if run_on is None:
        return f"Restart `vk run {name}` with `{flags}` added"
    return f"Repeat your `vk peer {name}` with `{flags}` added (in the chart: {values})"
