"""From the specs' results to the report."""

from collections import Counter
from dataclasses import dataclass, field

MAX_MESSAGE = 300


@dataclass
class Score:
    passed: Counter[str] = field(default_factory=Counter)  # By kind of spec.
    without_pods: int = 0  # These pass whatever the node does, so they do not count.
    failed: int = 0
    expected: Counter[str] = field(default_factory=Counter)  # By cause.
    unexpected: list[str] = field(default_factory=list)

    def add(self, spec, *, cause=None, has_pods=True, misplaced=()):
        """`cause` is that of the spec's expected failure."""
        if spec.state == "passed" and not misplaced:
            if cause:
                self.unexpected.append(f"{spec.name}\n    passed, but is listed as failing")
            if has_pods:
                self.passed[spec.kind] += 1
            else:
                self.without_pods += 1
            return
        self.failed += 1
        if cause and not misplaced:
            self.expected[cause] += 1
        else:
            detail = "; ".join(misplaced) or " ".join(spec.message.split())[:MAX_MESSAGE]
            self.unexpected.append(f"{spec.name}\n    {spec.state}: {detail}")

    def lines(self):
        for cause, count in self.expected.items():
            yield f"{count:4} expected to fail: {cause}"
        for each in self.unexpected:
            yield f"UNEXPECTED: {each}"
        yield f"{self.passed['conformance']:4} conformance specs passed with pods on the node"
        yield f"{self.passed['with claims']:4} StatefulSet specs with claims passed"
        if count := self.passed["policies"]:
            yield f"{count:4} NetworkPolicy specs passed"
        yield f"{self.without_pods:4} more passed with no pod on a node, and are not counted"
        yield f"{self.passed.total()} passed, {self.failed} failed"
