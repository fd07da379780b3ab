"""What the pods run: `program.py` with `serve`, `try TARGETS` or `load TARGETS`."""

import collections
import json
import os
import select
import signal
import socket
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

NAME = socket.gethostname().encode()
TIMEOUT = 1.5  # A datagram that the gateway refuses gets no answer.


def serve():
    """Answer with the pod's name, on the TCP ports 8000 and 8001 and the UDP port 8000."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    udp = socket.socket(type=socket.SOCK_DGRAM)
    udp.bind(("", 8000))
    for port in (8000, 8001):
        threading.Thread(target=_greet, args=[socket.create_server(("", port))]).start()
    while True:
        udp.sendto(NAME, udp.recvfrom(100)[1])


def _greet(listener):
    while True:
        with suppress(OSError), listener.accept()[0] as sock:
            sock.sendall(NAME)


def _answer(target):
    host, protocol, port = target
    kind = socket.SOCK_STREAM if protocol == "TCP" else socket.SOCK_DGRAM
    with suppress(OSError), socket.socket(type=kind) as sock:
        sock.settimeout(TIMEOUT)
        sock.connect((host, port))
        if protocol == "UDP":
            sock.send(b"?")
        return sock.recv(100).decode()
    return ""


def try_each(targets):
    with ThreadPoolExecutor(40) as pool:
        return list(pool.map(_answer, targets))


def load(targets):
    """Count the answers until the input ends."""
    seen = collections.Counter()
    while not select.select([sys.stdin], [], [], 0.05)[0]:
        seen.update(map(_answer, targets))
    return seen


if __name__ == "__main__":
    action = {"serve": serve, "try": try_each, "load": load}[sys.argv[1]]
    print(json.dumps(action(*map(json.loads, sys.argv[2:]))))
