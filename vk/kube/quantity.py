"""Kubernetes quantities, such as 500m and 2Gi, as whole thousandths."""

import functools
import math
import re
from fractions import Fraction

MILLI = 1000
LARGEST = 2**63 - 1  # Where Kubernetes caps a quantity.

_SUFFIXES = {
    **{s: Fraction(1000) ** power for power, s in enumerate(["n", "u", "m", "", *"kMGTPE"], -3)},
    **{f"{s}i": Fraction(1024) ** power for power, s in enumerate("KMGTPE", 1)},
}
_QUANTITY = re.compile(
    r"\+?([0-9]{1,30}(?:\.[0-9]{0,30})?|\.[0-9]{1,30})(?:([eE][-+]?[0-9]{1,2})|([a-zA-Z]*))"
)


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Fraction:
    """Parse a quantity exactly. Raises ValueError if it is malformed or negative."""
    match = _QUANTITY.fullmatch(text)
    if not match or (match[3] or "") not in _SUFFIXES:
        raise ValueError(f"{text!r} is not a quantity")
    return Fraction(match[1] + (match[2] or "")) * _SUFFIXES[match[3] or ""]


def stored(text: str) -> Fraction:
    """Parse a quantity from a cluster, where any tenant can store 1e102. Clamps, never raises."""
    try:
        return min(parse(text), Fraction(LARGEST))
    except ValueError:
        return Fraction(0 if "-" in text or text.startswith(("0e", "0E")) else LARGEST)


@functools.lru_cache(maxsize=1024)
def to_milli(text: str) -> int:
    return math.ceil(stored(text) * MILLI)


def from_milli(amount: int, *, binary: bool = False) -> str:
    """Format thousandths as the API server spells a quantity, so a stored value compares equal."""
    whole, rest = divmod(amount, MILLI)
    if rest:
        return f"{amount}m"
    if binary and whole % 1024 == 0:
        base, suffixes = 1024, [f"{letter}i" for letter in "KMGTPE"]
    else:
        base, suffixes = 1000, list("kMGTPE")
    suffix = ""
    while whole and whole % base == 0 and suffixes:
        whole, suffix = whole // base, suffixes.pop(0)
    return f"{whole}{suffix}"


def is_size(resource: str) -> bool:
    """Whether a Node's resource of this name is counted in bytes."""
    return resource.startswith(("memory", "storage", "ephemeral-", "hugepages-"))


def readable(resource: str, text: str) -> str:
    """Format an amount of a resource as people write it, such as 31.2Gi, 1.5 or 250m.

    A size is rounded to a tenth of its unit, so the result is for reading only.
    """
    amount = stored(text)
    if not is_size(resource):
        whole, rest = divmod(to_milli(text), MILLI)
        return f"{rest}m" if rest and not whole else f"{whole}.{rest:03}".rstrip("0").rstrip(".")
    if re.fullmatch(r"[0-9]{1,3}[kMGTPE]", text):  # It was asked for in these units.
        return text
    units = ["", *(f"{letter}i" for letter in "KMGTPE")]
    while round(amount, 1) >= 1024:
        amount, units = amount / 1024, units[1:]
    return f"{float(amount):.1f}".removesuffix(".0") + units[0]
