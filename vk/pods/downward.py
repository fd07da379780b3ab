"""Makes the downward API describe the consumer's pod. Nothing here touches a cluster.

The provider's kubelet can tell a container only about the copy. So the pod's values are stored in
the copy's annotations, and the field selectors are pointed at those.
"""

from collections.abc import Iterator, Mapping

from vk.copies import marks
from vk.copies.references import containers, projections
from vk.kube.resources import Json
from vk.pods.moving import DELETION_COST

# Of the API's 256 KiB for all annotations, the rest is for vk's own and the provider's.
MAX_ANNOTATION_BYTES = 248 << 10

_REDIRECTED = {
    "metadata.name": marks.NAME,
    "metadata.namespace": marks.NAMESPACE,
    "metadata.uid": marks.UID,
    "metadata.labels": marks.LABELS_FILE,
    "metadata.annotations": marks.ANNOTATIONS_FILE,
}
# These mean something on the consumer only.
_NOT_COPIED = ("kubectl.kubernetes.io/last-applied-configuration", DELETION_COST)
_ESCAPES = dict(zip('\a\b\f\n\r\t\v\\"', 'abfnrtv\\"', strict=True))


def redirect(spec: Json, pod: Json) -> None:
    """Rewrite the field selectors in a copy's `spec` so that they give the values of `pod`."""
    fixed = {
        "spec.nodeName": pod["spec"].get("nodeName", ""),
        "spec.serviceAccountName": pod["spec"].get("serviceAccountName", ""),
    }
    for variable in _variables(spec):
        if (path := variable["valueFrom"]["fieldRef"]["fieldPath"]) in fixed:
            del variable["valueFrom"]
            variable["value"] = fixed[path]
    for selector in _selectors(spec):
        if key := _REDIRECTED.get(selector["fieldPath"]):
            selector["fieldPath"] = f"metadata.annotations['{key}']"


def annotations(pod: Json, labels: Mapping[str, str]) -> dict[str, str]:
    """Return the copy's annotations: the pod's own, and the contents of its downward API files.

    If the total is more than a pod may have, the largest annotations that no container reads are
    left out. The file of annotations loses lines only if that is not enough.
    """
    own = marks.without_vk_keys(pod["metadata"].get("annotations"))
    paths = {selector["fieldPath"] for selector in _selectors(pod["spec"])}
    read = {key for key in own if f"metadata.annotations['{key}']" in paths}
    copied = {key: value for key, value in own.items() if key not in _NOT_COPIED or key in read}
    if "metadata.labels" in paths:
        copied[marks.LABELS_FILE] = "\n".join(_lines(labels).values())
    lines = _lines(own) if "metadata.annotations" in paths else {}

    # Each key is stored a second time, in quotes, in the record of what was applied.
    sizes = {key: 2 * len(key) + 4 + len(value.encode()) for key, value in copied.items()}
    line_sizes = {key: len(line.encode()) + 1 for key, line in lines.items()}
    excess = sum(sizes.values()) + sum(line_sizes.values()) - MAX_ANNOTATION_BYTES
    unread = {key: size for key, size in sizes.items() if key in own and key not in read}
    excess -= _drop_largest(lines, line_sizes, excess - sum(unread.values()))
    _drop_largest(copied, unread, excess)
    if "metadata.annotations" in paths:
        copied[marks.ANNOTATIONS_FILE] = "\n".join(lines.values())
    return copied


def _drop_largest(holder: dict[str, str], sizes: Mapping[str, int], excess: int) -> int:
    """Delete the largest entries in `sizes` from `holder` until `excess` bytes are saved.

    Returns the number of bytes saved.
    """
    saved = 0
    for key in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if saved < excess:
            del holder[key]
            saved += sizes[key]
    return saved


def quoted(text: str) -> str:
    """Quote `text` as Go's %q does, which is how a kubelet writes values to these files."""
    return '"' + "".join(map(_escaped, text)) + '"'


def _escaped(character: str) -> str:
    if character in _ESCAPES:
        return "\\" + _ESCAPES[character]
    if character.isprintable():
        return character
    if (code := ord(character)) < 0x80:
        return f"\\x{code:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"


def _lines(pairs: Mapping[str, str]) -> dict[str, str]:
    """Return the KEY="VALUE" line of a downward API file for each key, sorted by key."""
    return {key: f"{key}={quoted(value)}" for key, value in sorted(pairs.items())}


def _variables(spec: Json) -> list[Json]:
    """Return the containers' environment variables that take their value from a fieldRef."""
    variables = (variable for each in containers(spec) for variable in each.get("env") or [])
    return [each for each in variables if "fieldRef" in (each.get("valueFrom") or {})]


def _selectors(spec: Json) -> Iterator[Json]:
    """Yield every fieldRef of the spec's downward API volumes and environment variables."""
    for holder in (*(spec.get("volumes") or []), *projections(spec)):
        items = (holder.get("downwardAPI") or {}).get("items") or []
        yield from (item["fieldRef"] for item in items if "fieldRef" in item)
    yield from (variable["valueFrom"]["fieldRef"] for variable in _variables(spec))
