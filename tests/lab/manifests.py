"""Builders of the objects that tests need most."""

import os
import secrets

LAB_IMAGE = "busybox:lab"
IMAGE = os.environ.get("TEST_IMAGE") or LAB_IMAGE
# A container's first process ignores SIGTERM unless it traps it.
IDLE = "trap 'exit 0' TERM; sleep 86400 & wait"


def unique(prefix):
    """A name that no other test in the same lab has."""
    return f"{prefix}-{secrets.token_hex(3)}"


def resource(api_version, kind, name, namespace=None, **fields):
    metadata = {"name": name} | ({"namespace": namespace} if namespace else {})
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


def pod(name, script=None, *, namespace=None, idle=True, container=None, metadata=None, **spec):
    """A pod whose container `main` runs the shell `script` and then, if `idle`, waits for SIGTERM.

    Without `idle` the pod runs once. `container`, `metadata` and keywords add fields.
    """
    lines = [line for line in (script, IDLE if idle else None) if line]
    main = {"name": "main", "image": IMAGE, "command": ["sh", "-c", "\n".join(lines)]}
    defaults = {
        "containers": [main | (container or {})],
        "restartPolicy": "Always" if idle else "Never",
        "terminationGracePeriodSeconds": 2,
    }
    manifest = resource("v1", "Pod", name, namespace, spec=defaults | spec)
    manifest["metadata"] |= metadata or {}
    return manifest


def condition(thing, kind="Ready"):
    """The object's condition of that type, or {}."""
    conditions = thing.get("status", {}).get("conditions") or []
    return next((each for each in conditions if each["type"] == kind), {})
