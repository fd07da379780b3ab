"""Label selectors: matching, the intersection of two, and the pods outside several. Pure."""

import contextlib
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from typing import Literal, NamedTuple

from msgspec import Struct

NAMESPACE_NAME = "kubernetes.io/metadata.name"  # Every namespace has this label.
# Limits on `outside`, whose parts multiply with each set of labels that the selectors use.
MAX_STEPS = 300_000
MAX_OUTSIDE = 500
MAX_GROUPS = 8  # `surely_outside` has those limits for each group.


class Requirement(Struct, frozen=True, omit_defaults=True):
    key: str
    operator: Literal["In", "NotIn", "Exists", "DoesNotExist"]
    values: tuple[str, ...] = ()


class Selector(Struct, frozen=True, omit_defaults=True, rename="camel"):
    """A LabelSelector. The empty one matches everything."""

    match_labels: dict[str, str] = {}
    match_expressions: tuple[Requirement, ...] = ()


EVERYTHING = Selector()


class Constraint(NamedTuple):
    """The values that one label must have or, if `negated`, must not have. None is no label."""

    key: str
    values: frozenset[str | None]
    negated: bool


Constraints = tuple[Constraint, ...]


class TooComplex(Exception):
    """No reasonable number of selectors describes the pods that are outside some others."""


def constraints(selector: Selector) -> Constraints:
    """Return the selector in one form, whichever operators it uses."""
    found = [Constraint(k, frozenset([v]), False) for k, v in selector.match_labels.items()]
    for each in selector.match_expressions:
        by_value = each.operator in ("In", "NotIn")
        values = frozenset(each.values if by_value else [None])
        found.append(Constraint(each.key, values, each.operator in ("NotIn", "Exists")))
    return tuple(found)


def satisfied(required: Constraints, labels: Mapping[str, str] | None) -> bool:
    """Whether the labels meet every constraint. Unknown labels, given as None, meet none."""
    if labels is None:
        return not required
    for key, values, negated in required:  # noqa: SIM110  # `all` takes twice as long.
        if (labels.get(key) in values) == negated:
            return False
    return True


def matches(selector: Selector, labels: Mapping[str, str]) -> bool:
    return satisfied(constraints(selector), labels)


def as_query(required: Constraints) -> str:
    """Return the constraints as the labelSelector of a list request."""
    terms = []
    for key, values, negated in required:
        if None in values:
            terms.append(key if negated else f"!{key}")
        else:
            listed = ",".join(sorted(each for each in values if each is not None))
            terms.append(f"{key} {'notin' if negated else 'in'} ({listed})")
    return ",".join(terms)


def size(selector: Selector | None) -> int:
    """Count the selector's keys and values, as a measure of the work that it causes."""
    return sum(1 + len(each.values) for each in constraints(selector or EVERYTHING))


def namespaces_named(names: Iterable[str]) -> Selector:
    """Return the namespaceSelector for these namespaces. There must be at least one."""
    return Selector({}, (Requirement(NAMESPACE_NAME, "In", tuple(sorted(names))),))


def both(first: Selector, second: Selector) -> Selector:
    """Return the selector for what matches both. It keeps all the matchLabels of `first`."""
    labels = second.match_labels | first.match_labels
    overruled = (
        Requirement(key, "In", (value,))
        for key, value in second.match_labels.items()
        if labels[key] != value
    )
    expressions = (*first.match_expressions, *second.match_expressions, *overruled)
    return Selector(labels, tuple(dict.fromkeys(expressions)))


def outside(selectors: Iterable[Selector]) -> list[Selector]:
    """Return selectors that together match exactly what none of `selectors` matches.

    A selector cannot say "or", so this splits the pods by one label after another, until each part
    is wholly inside one of `selectors` or outside them all. Raises TooComplex.
    """
    found, steps = [], 0
    parts = [(EVERYTHING, list(map(constraints, selectors)))]
    while parts:
        part, undecided = parts.pop()
        if not undecided:
            found.append(part)
        elif all(undecided):
            for branch, left in _split(_best_key(undecided), undecided):
                parts.append((Selector({}, (*part.match_expressions, *branch)), left))
                steps += 1 + len(left)
                if steps > MAX_STEPS or len(found) >= MAX_OUTSIDE:
                    raise TooComplex
    return found


def surely_outside(selectors: Iterable[Selector]) -> list[Selector]:
    """Return what `outside` does or, if that is too complex, selectors for nearly all of it.

    The selectors are then grouped by their most telling label. The result leaves out only what has
    a named value of that label for two groups at once. Raises TooComplex.
    """
    given = list(selectors)
    with contextlib.suppress(TooComplex):
        return outside(given)
    naming = [[c for c in constraints(s) if not c.negated and None not in c.values] for s in given]
    variety = Counter(each.key for each in set().union(*naming))
    groups: dict[str, list[Selector]] = {}
    named: dict[str, set[str]] = {}
    for selector, choices in zip(given, naming, strict=True):
        if choices:
            key, values, _ = max(choices, key=lambda each: (variety[each.key], each.key))
            groups.setdefault(key, []).append(selector)
            named.setdefault(key, set()).update(v for v in values if v is not None)
    if not 1 < len(groups) <= MAX_GROUPS:
        raise TooComplex
    ungrouped = [each for each, choices in zip(given, naming, strict=True) if not choices]
    found = []
    for key, group in groups.items():
        away = (Requirement(k, "NotIn", tuple(sorted(v))) for k, v in named.items() if k != key)
        from_others = Selector({}, tuple(away))
        found += [both(part, from_others) for part in outside([*group, *ungrouped])]
    return list({repr(each): each for each in found}.values())


def _best_key(selectors: list[Constraints]) -> str:
    """Return the label that most of the selectors ask about, and with the fewest values."""
    asked = [each for required in selectors for each in required]
    uses, variants = Counter(c.key for c in asked), Counter(c.key for c in set(asked))
    return min(uses, key=lambda key: (-uses[key], variants[key], key))


def _split(
    key: str, selectors: list[Constraints]
) -> Iterator[tuple[list[Requirement], list[Constraints]]]:
    """Divide the pods by the label `key`, into groups that no selector tells apart by it.

    Yields each group's requirements, and what is left of the selectors that can still match there.
    """
    naming: dict[str | None, list[tuple[int, Constraint]]] = {None: []}
    rests = [tuple(each for each in required if each.key != key) for required in selectors]
    on_key = [tuple(each for each in required if each.key == key) for required in selectors]
    for index, required in enumerate(on_key):
        for each in required:
            for value in each.values:
                naming.setdefault(value, []).append((index, each))
    # These selectors match a value that they do not name.
    by_default = {i for i, required in enumerate(on_key) if all(e.negated for e in required)}
    groups: dict[tuple[tuple[int, Constraint], ...], list[str]] = {}
    for value in sorted(each for each in naming if each is not None):
        groups.setdefault(tuple(naming[value]), []).append(value)

    def left_for(value: str | None) -> list[Constraints]:
        labels = {} if value is None else {key: value}
        candidates = by_default.union(index for index, _ in naming[value])
        return [rests[i] for i in sorted(candidates) if satisfied(on_key[i], labels)]

    for values in groups.values():
        yield [Requirement(key, "In", tuple(values))], left_for(values[0])
    named = tuple(value for values in groups.values() for value in values)
    others = [Requirement(key, "NotIn", named)] if named else []
    if naming[None]:
        yield [Requirement(key, "DoesNotExist")], left_for(None)
        others.append(Requirement(key, "Exists"))
    yield others, [rests[index] for index in sorted(by_default)]
