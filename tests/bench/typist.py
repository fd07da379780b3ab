"""Types into a command that echoes, until its own input ends. Then prints each wait in ms.

It is a process of its own so that the benchmark's other work cannot delay its clock.
"""

import json
import os
import select
import subprocess
import sys
import time
from collections import deque

INTERVAL = 0.05


def main(command):
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0
    ) as echo:
        echo.stdin.write(b".")
        assert echo.stdout.read(1) == b"."
        print("typing", flush=True)
        sent, waits, due, typing = deque(), [], time.perf_counter(), True
        while typing or sent:
            if typing and time.perf_counter() >= due:  # Answered or not: a stall counts in full.
                sent.append(time.perf_counter())
                echo.stdin.write(b"x")
                due += INTERVAL
            watched = [echo.stdout, sys.stdin] if typing else [echo.stdout]
            timeout = max(0, due - time.perf_counter()) if typing else None
            ready, _, _ = select.select(watched, [], [], timeout)
            typing = typing and sys.stdin not in ready
            if echo.stdout in ready:
                keys = os.read(echo.stdout.fileno(), len(sent) or 1)
                assert set(keys) == set(b"x"), f"the echo is {keys}"
                waits += [(time.perf_counter() - sent.popleft()) * 1000 for _ in keys]
    print(json.dumps(waits))


if __name__ == "__main__":
    main(sys.argv[1:])
