"""Finding objects by their labels, and selectors by the labels that they match."""

from collections.abc import Iterator, Mapping

from vk.kube.cache import Key


class LabelIndex:
    """Indexes objects' labels by key and value, so that no lookup reads a whole namespace."""

    def __init__(self) -> None:
        self._labels: dict[Key, Mapping[str, str]] = {}
        self._names: dict[tuple[str, str, str], set[str]] = {}

    def get(self, key: Key) -> Mapping[str, str]:
        return self._labels.get(key, {})

    def set(self, key: Key, labels: Mapping[str, str]) -> None:
        """Replace the labels stored for the key. Empty labels remove the key."""
        namespace, name = key
        for pair in self._labels.pop(key, {}).items():
            names = self._names[namespace, *pair]
            names.remove(name)
            if not names:
                del self._names[namespace, *pair]
        if labels:
            self._labels[key] = labels
        for pair in labels.items():
            self._names.setdefault((namespace, *pair), set()).add(name)

    def selected_by(self, namespace: str, selector: Mapping[str, str]) -> Iterator[Key]:
        """Yield the keys whose labels match `selector`. An empty selector matches nothing."""
        sets = (self._names.get((namespace, *pair), ()) for pair in selector.items())
        for name in min(sets, key=len, default=()):
            if selector.items() <= self._labels[namespace, name].items():
                yield namespace, name

    def selecting(self, namespace: str, labels: Mapping[str, str]) -> list[Key]:
        """Return the keys whose stored labels, read as a selector, match `labels`."""
        names = {n for pair in labels.items() for n in self._names.get((namespace, *pair), ())}
        keys = ((namespace, name) for name in sorted(names))
        return [key for key in keys if self._labels[key].items() <= labels.items()]
