"""Starts `vk node`, `vk agent` or `vk gateway`, which only the chart runs.

Each imports its own parts and no others, as every replica pays for what it loads.
"""

import asyncio
import sys
from collections.abc import Sequence

from vk.errors import PeeringRole, VkError, first_in
from vk.runtime import footprint

USAGE = (
    "This command is for the chart's pods, which run `vk node NAME`, `vk agent NAME` or "
    "`vk gateway NAME --side=consumer|provider`. To install them, see `vk peer --help`."
)


def main(arguments: Sequence[str]) -> None:
    """Run the process until SIGTERM. On a VkError, print the error and exit with status 1."""
    try:
        match arguments:
            case [_, "--help" | "-h"]:  # The installer tries an image with this.
                print(USAGE)
            case ["node", name]:
                _node(name)
            case ["agent", name]:
                _agent(name)
            case ["gateway", name, "--side=consumer"]:
                _gateway(name, "consumer")
            case ["gateway", name, "--side=provider"]:
                _gateway(name, "provider")
            case _:
                sys.exit(f"error: wrong arguments. {USAGE}")
    except* VkError as group:
        print(f"error: {first_in(group)}", file=sys.stderr)
    else:
        return
    sys.exit(1)


def _node(name: str) -> None:
    with footprint.quick_imports():
        import uvloop

        from vk.daemon import installed

    uvloop.run(installed.run(name))


def _agent(name: str) -> None:
    with footprint.quick_imports():
        from vk.daemon import agent

    asyncio.run(agent.run(name))


def _gateway(name: str, side: PeeringRole) -> None:
    with footprint.quick_imports():
        import uvloop

        from vk.daemon import gateway

        gateway.import_side(side)

    uvloop.run(gateway.run(name, side))
