"""What the doctor concludes. Scripts read these fields in its JSON, so none may change."""

from dataclasses import dataclass
from enum import StrEnum

import msgspec

from vk.peering.conditions import Condition


class Kind(StrEnum):
    VK = "vk"
    LIQO = "liqo"  # Any node that the hook serves or should serve, even if it is not Liqo's.


class Result(StrEnum):
    OK = "ok"
    BROKEN = "broken"
    UNTRIED = "untried"


@dataclass(frozen=True)
class Verdict:
    result: Result
    detail: str
    remedy: str | None = None


class Hop(msgspec.Struct, frozen=True):
    """One step on the path of a logs request or a connection, with the verdict on it."""

    name: str
    result: Result
    detail: str
    remedy: str | None


class Finding(msgspec.Struct, frozen=True):
    """A problem or a warning that is not on the path of a logs request."""

    name: str
    detail: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.detail}. {self.remedy}"


class Diagnosis(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    name: str
    kind: Kind
    broken_hop: str | None
    hops: list[Hop]
    problems: list[Finding]
    warnings: list[Finding]
    conditions: list[Condition] = []

    @property
    def failed(self) -> bool:
        """Whether a hop is broken or there is a problem. Warnings do not count."""
        return bool(self.broken_hop or self.problems)

    @property
    def summary(self) -> str:
        if self.broken_hop:
            return f"broken at the {self.broken_hop} hop"
        if problems := dict.fromkeys(each.name for each in self.problems):
            return f"pods may not run: {', '.join(problems)}"
        if untried := [hop.name for hop in self.hops if hop.result is Result.UNTRIED]:
            return f"no fault found, but not tried: {', '.join(untried)}"
        has_network = any(hop.name == "link" for hop in self.hops)
        return "logs and the network work" if has_network else "logs work"
