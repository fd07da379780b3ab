"""Fuzz the handling of DNS: `python -m tests.gateway.dns.fuzz_handling [FLAGS]`.

The flags are libFuzzer's. An input is a query, led by its length in two bytes, and then the reply
that the provider's DNS gives.
"""

import asyncio
import sys

import atheris

with atheris.instrument_imports(include=["vk.gateway.dns", "dns.name", "dns.wire"]):
    from tests.gateway.dns.handling import check


def main():
    loop = asyncio.new_event_loop()

    def run(data):
        end = 2 + int.from_bytes(data[:2])
        loop.run_until_complete(check(data[2:end], data[end:]))

    atheris.Setup(sys.argv, run)
    atheris.Fuzz()


if __name__ == "__main__":
    main()
