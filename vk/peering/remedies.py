"""The commands that vk's messages suggest. Each must work when it is pasted."""

from vk.peering.names import Peering


def peer_again(name: str, flags: str = "") -> str:
    """Return the command that repairs an installed peering or adds `flags`, and keeps the rest."""
    return f"`{f'vk peer {name} --reuse-values {flags}'.strip()}`"


def repair(name: str, *, installed: bool) -> str:
    """Say how to restore what a peering has lost. `installed` is false for a `vk run` by hand."""
    if installed:
        return f"Run {peer_again(name)} (with Helm alone, `helm upgrade`)"
    return f"Restart `vk run {name}` with an admin's kubeconfigs"


def add_flags(name: str, flags: str, value: str, *, installed: bool) -> str:
    """Say how to add `flags` to a peering. `value` is the chart's name for the same option."""
    if installed:
        return f"Run {peer_again(name, flags)} (with Helm alone, set {value})"
    return f"Restart `vk run {name}` with `{flags}` added"


def add_switch(peering: Peering, switch: str) -> str:
    """Say how to turn on an option whose flag and chart value have the same name."""
    return add_flags(peering.name, f"--{switch}", switch, installed=peering.installed)


def offload(peering: Peering, item: str) -> str:
    """Say how to offload one more namespace, given as NS[=REMOTE]."""
    if peering.installed:
        return f"Run `vk offload {peering.name} {item}` (with Helm alone, add it to offload)"
    # A single namespace may be the default one, which any --offload would replace.
    mapped = peering.namespaces
    replaced = item.partition("=")[0] in mapped
    kept = ["=".join(pair) for pair in mapped.items() if len(mapped) == 1 and not replaced]
    flags = " ".join(f"--offload {each}" for each in (*kept, item))
    return add_flags(peering.name, flags, "offload", installed=False)
