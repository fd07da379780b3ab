"""How much a flag or a chart value may hold, declared as JSON Schema.

The command line and `--values` are checked here against a schema's limits alone. Helm gets the
whole schema, and the parsers of vk/peering/config.py check the form of what is within the limits.
`--help` loads this module, so it imports nothing that is slow to load.
"""

import re
from typing import Any, TypeAlias

from vk.errors import VkError

Schema: TypeAlias = dict[str, Any]

# The Node's report lists every namespace and every flag, and an object's annotations may have
# 256 KiB. These limits keep it within that. The benchmarks offload 500 namespaces.
MAX_NAMESPACES = 1000
MAX_OPTIONS = 160 << 10  # A release's options and namespaces, as JSON.
MAX_TRIED_CA = 32 << 10  # `vk reach` takes a CA as an argument. A cluster's has 1 or 2 kB.
MAX_COMMAND_LINE = MAX_OPTIONS + (8 << 10)  # The same as flags, with those that are no options.

MAX_VALUES = 1 << 20  # helm keeps the values in a Secret, which holds no more.
MAX_ENTRIES = 100  # Of labels, tolerations, servers and the like. Users have a handful.
MAX_LISTED = 1000  # Of variables, hosts, address ranges or peers, which scripts may generate.
MAX_URL = 2048  # What every proxy passes on.
MAX_PATH = 4096  # Linux's PATH_MAX.
# These are Kubernetes' own limits.
MAX_DNS_NAME = 253
MAX_LABEL = 63  # Of a DNS label, and of a label's value.
MAX_KEY = MAX_DNS_NAME + len("/") + MAX_LABEL  # Of a label, a taint or a resource.
MAX_ANNOTATIONS = 256 << 10
MAX_NUMBER = 2**63 - 1

_FREE_DEPTH = 16  # For values that vk only passes on. A NetworkPolicy peer has 5 levels.
_FREE_ENTRIES = 1000
_LIMITS = ("maxLength", "maxItems", "maxProperties", "minimum", "maximum", "not", "$ref")
_INNER = ("items", "propertyNames", "additionalProperties")
_AMOUNT = r"^\+?([0-9]+\.?[0-9]*|\.[0-9]+)([eE][-+]?[0-9]{1,2}|[numkMGTPE]|[KMGTPE]i)?$"
_AMOUNT_LENGTH = 32  # The largest amount has 18 digits.


def text(most: int, pattern: str | None = None) -> Schema:
    """Return the schema of a string of at most `most` characters."""
    return {"type": "string", "maxLength": most} | ({"pattern": pattern} if pattern else {})


def whole(least: int, most: int) -> Schema:
    """Return the schema of an integer from `least` to `most`."""
    return {"type": "integer", "minimum": least, "maximum": most}


def items(most: int, each: Schema) -> Schema:
    """Return the schema of a list of at most `most` items."""
    return {"type": "array", "maxItems": most, "items": each}


def pairs(most: int, each: Schema, key: int = MAX_KEY) -> Schema:
    """Return the schema of a map with at most `most` keys, each of at most `key` characters."""
    sizes = {"maxProperties": most, "propertyNames": {"maxLength": key}}
    return {"type": "object", **sizes, "additionalProperties": each}


def record(fields: dict[str, Schema], *, others: bool = False) -> Schema:
    """Return the schema of an object with these fields.

    `others` allows unknown fields too, as a newer Kubernetes may have more.
    """
    return FIELDS | {"additionalProperties": FREE if others else False, "properties": fields}


def amount(digits: int) -> Schema:
    """Return the schema of a Kubernetes quantity below 10 ** digits.

    Ki counts as k, Mi as M, and so on.
    """
    powers = {"n": -9, "u": -6, "m": -3, "([eE]-[0-9]+)?": 0}
    powers |= {f"{s}i?": 3 * n for n, s in enumerate(["[kK]", *"MGTPE"], 1)}
    powers |= {rf"[eE]\+?0*{n}": n for n in range(digits + 1)}
    # A schema cannot multiply, so this counts the digits in front of each suffix.
    too_large = [
        rf"[1-9][0-9]{{{digits - power},}}(\.[0-9]*)?{suffix}"
        for suffix, power in powers.items()
        if power <= digits
    ]
    past = [suffix for suffix, power in powers.items() if power > digits]
    exponents = "|".join(map(str, range(digits + 1, 20)))
    # Without its own group, Helm 3's regexp merges this [eE] with the suffix E and misses 1e99.
    past.append(rf"([eE]\+?0*({exponents}|[2-9][0-9]|[1-9][0-9]{{2,}}))")
    too_large.append(rf"\.?0*[1-9][0-9.]*({'|'.join(past)})")
    return {
        "description": f"an amount from 0 to below 1e{digits}",
        "type": ["string", "number"],
        "pattern": _AMOUNT,
        "maxLength": _AMOUNT_LENGTH,
        "minimum": 0,
        "maximum": 10**digits - 1,
        "not": {"type": "string", "pattern": rf"^-|^\+?0*({'|'.join(too_large)})$"},
    }


def _free(depth: int) -> Schema:
    """Return the schema of a value of any type that is nested at most `depth` levels deep."""
    inner = {"$ref": f"#/definitions/free{depth - 1}"} if depth else {}
    entries = _FREE_ENTRIES if depth else 0
    shapes = pairs(entries, inner) | items(entries, inner) | text(MAX_ANNOTATIONS)
    return {k: v for k, v in (shapes | whole(-MAX_NUMBER, MAX_NUMBER)).items() if k != "type"}


DEFINITIONS = {f"free{depth}": _free(depth) for depth in range(_FREE_DEPTH + 1)}
FREE: Schema = {
    "description": f"at most {_FREE_DEPTH} levels of {_FREE_ENTRIES:,} entries, with keys of at "
    f"most {MAX_KEY} and texts of at most {MAX_ANNOTATIONS:,} characters",
    "$ref": f"#/definitions/free{_FREE_DEPTH}",
}
FIELDS = pairs(MAX_ENTRIES, {}, MAX_LABEL)  # What any record may have, known fields or not.
AMOUNT = amount(18)  # The largest power of ten that Kubernetes can store.
COUNT = amount(9)  # Of CPUs or pods: far above any cluster, so it can stand for no limit.
LABELS = pairs(MAX_ENTRIES, text(MAX_LABEL))

_NAMESPACE = "[a-z0-9]([-a-z0-9]*[a-z0-9])?"
OFFLOAD = items(MAX_NAMESPACES, text(2 * MAX_LABEL + 1, f"^{_NAMESPACE}(={_NAMESPACE})?$"))
IMAGE = text(1024, r"^\S*$")  # Registries take a name of 255, a tag of 128, and a digest.
QUOTA = pairs(2 * MAX_ENTRIES, AMOUNT | {"type": "string"})
SELECTORS = items(MAX_ENTRIES, text(4096, r"^[^$]*[^\s$][^$]*$"))


def check(schema: Schema, value: object, name: str, where: str = "") -> None:
    """Raise VkError if `value` is past one of the schema's limits.

    The error calls the value `name`, followed by `where`, such as " in values.yaml".
    """
    if past := _find_excess(schema, value, name):
        path, broken = past
        if broken.get("type") == "integer":
            raise VkError(f"{path}{where} must be {describe(broken)}, with no quotes. Correct it.")
        raise VkError(f"{path}{where} is past its limit: {describe(broken)}. Correct it.")


def _find_excess(schema: Schema, value: object, path: str) -> tuple[str, Schema] | None:
    """Return the path and the schema of the first part of `value` that is past a limit."""
    if "$ref" in schema:
        found = _find_excess(DEFINITIONS[schema["$ref"].rpartition("/")[2]], value, path)
        return found and (path, FREE)
    if not _is_within(schema, value):
        is_record = schema.get("additionalProperties") in (False, FREE)
        return path or "the top level", FIELDS if is_record else schema
    if isinstance(value, list):
        parts = [(schema.get("items"), each, path) for each in value]
    elif isinstance(value, dict):
        fields, rest = schema.get("properties", {}), schema.get("additionalProperties")
        parts = [(fields.get(k, rest), v, f"{path}.{k}".lstrip(".")) for k, v in value.items()]
    else:
        return None
    inside = (_find_excess(inner, each, name) for inner, each, name in parts if inner)
    return next(filter(None, inside), None)


def _is_within(schema: Schema, value: object) -> bool:
    """Whether the value's own size is within the limits. Nested values are not checked."""
    if isinstance(value, str):
        if schema.get("type") == "integer":
            return False  # YAML reads 1e400 as text.
        if len(value) > schema.get("maxLength", len(value)):
            return False
        return not ("not" in schema and re.search(schema["not"]["pattern"], value))
    if isinstance(value, list):
        return len(value) <= int(schema.get("maxItems", len(value)))
    if isinstance(value, dict) and "maxProperties" in schema:
        keys_fit = all(_is_within(schema["propertyNames"], str(key)) for key in value)
        return keys_fit and len(value) <= schema["maxProperties"]
    if isinstance(value, int | float) and "maximum" in schema:
        return bool(schema["minimum"] <= value <= schema["maximum"])  # False for NaN too.
    return True


def describe(schema: Schema) -> str:
    """Put the schema's limits into words. Empty if it has none, as with a choice or a switch."""
    if "description" in schema:
        return str(schema["description"])
    if "maximum" in schema:
        return f"a whole number from {schema['minimum']:,} to {schema['maximum']:,}"
    if "maxLength" in schema:
        return f"at most {schema['maxLength']:,} characters"
    if "maxItems" in schema:
        each = "" if "properties" in schema["items"] else "each "
        return f"at most {schema['maxItems']:,} items ({each}{describe(schema['items'])})"
    if "maxProperties" not in schema:
        return ""
    fields = {name: describe(each) for name, each in schema.get("properties", {}).items()}
    rest = schema["additionalProperties"]
    if rest is False or rest is FREE:
        return _labelled(fields)
    parts = {"key": describe(schema["propertyNames"]), "value": describe(rest)} | fields
    return f"at most {schema['maxProperties']:,} entries ({_labelled(parts)})"


def _labelled(parts: dict[str, str]) -> str:
    """Join the parts that have a limit as "NAME: LIMIT; NAME: LIMIT"."""
    return "; ".join(f"{name}: {limit}" for name, limit in parts.items() if limit)


def only_limits(schema: Schema) -> Schema:
    """Return the schema without what it says about types and forms."""
    kept = {key: schema[key] for key in _LIMITS if key in schema}
    if schema.get("pattern") == _AMOUNT:
        kept["pattern"] = _AMOUNT  # `nan` is best answered with the range.
    kept |= {key: only_limits(schema[key]) for key in _INNER if schema.get(key)}
    if "properties" in schema:
        kept["properties"] = {k: only_limits(v) for k, v in schema["properties"].items()}
    return kept
