"""A client of the network tests' server, to run in a pod: `python - FUNCTION ADDRESS PORT SIZE`.

It prints its sample as JSON, with the name that the server greeted it with.
"""

import json
import socket
import statistics
import sys
import time

TIMEOUT = 20
MIB = 1 << 20


def greeted(address):
    """A new connection, and the server's name, which is the first thing that it sends."""
    sock = socket.create_connection(address, TIMEOUT)
    return sock, sock.recv(100).decode().strip()


def download(address, seconds):
    sock, server = greeted(address)
    buffer, received = bytearray(MIB), 0
    with sock:
        start = time.perf_counter()
        sock.sendall(b"flood\n")
        while (elapsed := time.perf_counter() - start) < seconds:
            if not (size := sock.recv_into(buffer)) or buffer[:size] != bytes(size):
                sys.exit("the download ended early, or held other bytes than were sent")
            received += size
    return {"servers": [server], "MiB/s": received / MIB / elapsed}


def connect(address, count):
    """The median time until the greeting. A gateway may finish a handshake before the server."""
    servers, times = set(), []
    for _ in range(round(count)):
        start = time.perf_counter()
        try:
            sock, server = greeted(address)
        except ConnectionError:
            continue
        times.append(time.perf_counter() - start)
        sock.close()
        servers.add(server)
    failed = round(count) - len(times)
    return {"servers": sorted(servers), "ms": statistics.median(times) * 1000, "failed": failed}


if __name__ == "__main__":
    function, host, port, size = sys.argv[1:]
    print(json.dumps(globals()[function]((host, int(port)), float(size))))
