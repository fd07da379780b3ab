"""The server and the clients that the tests' pods run: `program.py FUNCTION JSON_ARGUMENTS`.

A client prints its result as JSON. One that waits for the test first prints an empty line, and
goes on when its input ends.
"""

import collections
import contextlib
import hashlib
import json
import os
import select
import signal
import socket
import struct
import sys
import threading
import time

TALK_PORT = 7000  # TCP and UDP.
HIDDEN_PORT = 7001  # It listens, and no pod or Service declares it.
TIMEOUT = 20
NAME = socket.gethostname().encode()


def serve(http_port):
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))
    udp = socket.socket(socket.AF_INET6, socket.SOCK_DGRAM)
    udp.bind(("", TALK_PORT))
    for port, handle in ((TALK_PORT, _talk), (HIDDEN_PORT, _http), (http_port, _http)):
        listener = socket.create_server(
            ("", port), family=socket.AF_INET6, dualstack_ipv6=True, backlog=1024
        )
        _in_thread(_accept, listener, handle)
    while True:
        data, peer = udp.recvfrom(65535)
        if data.startswith(b"note "):
            _heard.append(data.strip())
        udp.sendto(NAME + b" " + data, peer)


def _in_thread(function, *arguments):
    threading.Thread(target=function, args=arguments, daemon=True).start()


def _accept(listener, handle):
    def run(sock):
        with contextlib.suppress(OSError), sock, sock.makefile("rb") as reader:
            handle(sock, reader)

    while True:
        _in_thread(run, listener.accept()[0])


_last_ending = "none"
_heard = []  # The lines and datagrams that start with "note".


def _http(sock, reader):
    request = reader.readline()
    while reader.readline().strip():
        pass
    source = sock.getpeername()[0].removeprefix("::ffff:")
    pages = {b"/source": source.encode(), b"/ending": _last_ending.encode()}
    pages[b"/notes"] = b",".join([b"notes", *_heard])
    body = next((page for path, page in pages.items() if path in request), NAME)
    sock.sendall(b"HTTP/1.0 200 OK\r\nContent-Length: %d\r\n\r\n%s" % (len(body), body))


def _talk(sock, reader):
    """It speaks first, and then does what each line asks."""
    global _last_ending
    sock.sendall(NAME + b"\n")
    for line in reader:
        if line == b"digest\n":
            sock.sendall(hashlib.file_digest(reader, "sha256").hexdigest().encode())
        elif line == b"reset\n":
            _abort_on_close(sock)
            break
        elif line == b"await-ending\n":
            _last_ending = "none"
            sock.sendall(line)
            _last_ending = _outcome(lambda: reader.read().decode() or "end")
        elif line.startswith(b"note "):
            _heard.append(line.strip())
        elif line == b"flood\n":
            while True:
                sock.sendall(bytes(1 << 16))
        else:
            sock.sendall(line)


def _abort_on_close(sock):
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))


def _outcome(action):
    """The result, or the name of the error."""
    try:
        return action()
    except OSError as error:
        return type(error).__name__


def _get(host, port, path="/", timeout=TIMEOUT):
    with socket.create_connection((host, port), timeout) as sock, sock.makefile("rb") as reader:
        sock.sendall(f"GET {path} HTTP/1.0\r\n\r\n".encode())
        if body := reader.read().partition(b"\r\n\r\n")[2].decode().strip():
            return body
    raise ConnectionAbortedError


def _greeted(host):
    sock = socket.create_connection((host, TALK_PORT), TIMEOUT)
    return sock, sock.recv(100).decode().strip()


def _say(sock, line):
    sock.sendall(line.encode() + b"\n")
    return sock.recv(1000).decode().strip()


def _wait_for_the_test():
    print(flush=True)
    sys.stdin.read()


def get(host, port, count, path, timeout):
    """How often each answer or error came, on a new connection each time."""
    return collections.Counter(
        _outcome(lambda: _get(host, port, path, timeout)) for _ in range(count)
    )


def from_one_port(hosts):
    """Who greets at each of these in turn, when all are dialled from the same port."""
    port, names = 0, []
    for host in hosts:
        with socket.socket() as sock:
            sock.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            sock.settimeout(TIMEOUT)
            sock.bind(("", port))
            port = sock.getsockname()[1]
            sock.connect((host, TALK_PORT))
            names.append(sock.recv(100).decode().strip())
            sock.shutdown(socket.SHUT_WR)
            sock.recv(1)
    return names


def connects(host, port):
    """The word "connected", or the name of the error, with nothing sent."""
    return _outcome(lambda: socket.create_connection((host, port), TIMEOUT).close() or "connected")


def listen(port):
    """Listen until the test goes on."""
    with socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True):
        _wait_for_the_test()


def load(host):
    """Like `get`, until the test ends it."""
    seen = collections.Counter()
    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.03)[0]:
        seen[_outcome(lambda: _get(host, 80))] += 1
    return seen


def first_answer(host):
    """The time at which a request first succeeds."""
    print(flush=True)
    while _outcome(lambda: _get(host, 80, timeout=0.5)) != host:
        time.sleep(0.05)
    return time.time()


def last_failure(host):
    """When the last request began that failed or was slow. Five begin a second, by name."""
    failures, attempts = [0.0], []

    def attempt():
        began = time.time()
        if _outcome(lambda: _get(host, 80, timeout=3)) != host or time.time() - began > 3:
            failures.append(began)

    print(flush=True)
    while not select.select([sys.stdin], [], [], 0.2)[0]:
        attempts.append(threading.Thread(target=attempt))
        attempts[-1].start()
    for each in attempts:
        each.join()
    return max(failures)


def echo(host, line):
    sock, greeting = _greeted(host)
    return [greeting, _say(sock, line)]


def half_close(host, size):
    """Whether the server got every byte, and could still answer after the last."""
    sock, data = _greeted(host)[0], os.urandom(size)
    sock.settimeout(6 * TIMEOUT)
    sock.sendall(b"digest\n" + data)
    sock.shutdown(socket.SHUT_WR)
    return sock.makefile().read() == hashlib.sha256(data).hexdigest()


def reset_by_server(host):
    sock = _greeted(host)[0]
    return _outcome(lambda: _say(sock, "reset"))


def end_connection(host, abort):
    """The server's page /ending then says what it saw."""
    sock = _greeted(host)[0]
    _say(sock, "await-ending")
    if abort:
        _abort_on_close(sock)
    sock.close()


def datagrams(host, sizes):
    """Who answered each, if it came back whole."""
    family, kind, _, _, address = socket.getaddrinfo(host, TALK_PORT, type=socket.SOCK_DGRAM)[0]
    sock, names = socket.socket(family, kind), []
    sock.settimeout(TIMEOUT)
    sock.connect(address)
    for data in map(os.urandom, sizes):
        sock.send(data)
        name, _, back = sock.recv(65535).partition(b" ")
        names.append(back == data and name.decode())
    return names


def hold(host, count):
    """How many of these idle connections still work when the test goes on."""
    socks = [_greeted(host)[0] for _ in range(count)]
    _wait_for_the_test()
    return sum(_outcome(lambda sock=sock: _say(sock, "there")) == "there" for sock in socks)


def stall(host, count):
    """Ask for endless data and read none. Returns how many flow again when the test goes on."""
    socks = [_greeted(host)[0] for _ in range(count)]
    for sock in socks:
        sock.sendall(b"flood\n")
    _wait_for_the_test()
    flowing = 0
    for sock in socks:
        with sock, sock.makefile("rb") as reader:
            flowing += _outcome(lambda: len(reader.read(1 << 20))) == 1 << 20
    return flowing


if __name__ == "__main__":
    print(json.dumps(globals()[sys.argv[1]](*json.loads(sys.argv[2]))))
