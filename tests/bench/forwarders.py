"""The ways to forward a port that the link's benchmark compares, and the servers behind them."""

import json
import os
import socket
import subprocess
import sys
from contextlib import ExitStack
from dataclasses import astuple, dataclass
from pathlib import Path

from tests.interop.peer import running
from tests.lab import host, tools, unique, wait_for
from vk.link import generate_keys

LOOPBACK = "127.0.0.1"
REPLY = "x" * 600
# As in the Dockerfile.
MALLOC = {"MALLOC_TRIM_THRESHOLD_": "33554432", "MALLOC_MMAP_THRESHOLD_": "4194304"}
NGINX = """daemon off; master_process off; pid {folder}/nginx.pid; error_log stderr crit;
user root; events {{ worker_connections 1024; }}
http {{
  access_log off; keepalive_requests 1000000000;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{ listen 127.0.0.1:{port} backlog=1024; return 200 {reply}; }}
}}"""
# In a user namespace sshd is `nobody`, so it needs no account or folder of its own on the machine.
AS_NOBODY = "unshare", "--user", "--map-user=65534", "--map-group=65534"


def openssh():
    # Debian's package would start a service.
    return tools.conda("openssh", "openssh 10.*")


def nginx():
    return tools.conda("nginx", "nginx 1.*") / "nginx"


def install():
    if missing := [program for program in ("iperf3", "wrk") if not host.which(program)]:
        host.apt_install(*missing)
    openssh()
    nginx()


@dataclass
class Forwarder:
    """Ports on the workstation's loopback that lead to iperf3 and to nginx."""

    iperf: int
    http: int
    pids: dict[str, int]


class Rig(ExitStack):
    """Servers on one of the lab's hosts, and forwarders to them. All end with the block."""

    def __init__(self, lab, host=None):
        super().__init__()
        self.lab, self.host = lab, host
        self.folder = lab.folder / unique("forwarders")
        self.folder.mkdir()
        self.iperf, self.http = lab.free_port(), lab.free_port()

    def start_servers(self):
        config = self.folder / "nginx.conf"
        config.write_text(NGINX.format(folder=self.folder, port=self.http, reply=REPLY))
        self._daemon(self.http, nginx(), "-e", "stderr", "-c", config, host=self.host)
        iperf = "iperf3", "--server", f"--bind={LOOPBACK}", f"--port={self.iperf}"
        self._daemon(self.iperf, *iperf, host=self.host)

    def distance(self, port, round_trip, rate=0):
        """A port that leads to `port` with that round trip, at up to `rate` bytes a second."""
        command = sys.executable, "-m", "tests.bench.delay", LOOPBACK, str(port)
        relay, (near,) = self.enter_context(running(*command))
        print(round_trip, rate, file=relay.stdin, flush=True)
        relay.stdout.readline()
        return int(near)

    def gateways(self, route=lambda port: port):
        """`route` turns the listening end's port into what the other end is to dial."""
        keys, port, ports = generate_keys(), self.lab.free_port(), self._ports()
        with self.lab.inside(self.host):
            far = self._gateway(keys[0], listen=port)
        near = self._gateway(keys[1], dial=route(port), ports=list(ports.items()))
        return Forwarder(*ports, {"near end": near.pid, "far end": far.pid})

    def ssh(self, route=lambda port: port, cipher=None):
        programs, key = openssh(), self.folder / unique("key")
        self.lab.run(programs / "ssh-keygen", "-q", "-t", "ed25519", "-N", "", "-f", key)
        port, ports = self.lab.free_port(), self._ports()
        options = f"ListenAddress={LOOPBACK}:{port}", f"AuthorizedKeysFile={key}.pub"
        options += "StrictModes=no", "PidFile=none", "LogLevel=ERROR", "PasswordAuthentication=no"
        sshd = programs / "sshd", "-D", "-e", "-f", os.devnull, "-h", key
        server = self._daemon(port, *AS_NOBODY, *sshd, *(f"-o{each}" for each in options))
        client = self._daemon(
            list(ports)[-1],
            *(programs / "ssh", "-N", "-F", "none", "-i", key, "-p", route(port)),
            *("-oBatchMode=yes", "-oIdentityAgent=none", "-oStrictHostKeyChecking=no"),
            f"-oUserKnownHostsFile={os.devnull}",
            *(["-c", cipher] if cipher else []),
            *(f"-L{LOOPBACK}:{near}:{LOOPBACK}:{far}" for near, far in ports.items()),
            f"nobody@{LOOPBACK}",
        )
        return Forwarder(*ports, {"near end": client.pid, "far end": _last_descendant(server.pid)})

    def port_forward(self, pod):
        ports = self._ports()
        command = "kubectl", "--context=provider", "port-forward", f"--address={LOOPBACK}", pod
        pairs = (f"{near}:{far}" for near, far in ports.items())
        return Forwarder(*ports, {"kubectl": self._daemon(list(ports)[-1], *command, *pairs).pid})

    def _ports(self):
        return {self.lab.free_port(): far for far in (self.iperf, self.http)}

    def _gateway(self, keys, **settings):
        file = self.folder / unique("gateway")
        file.write_text(json.dumps({"keys": [pem.decode() for pem in astuple(keys)], **settings}))
        command = sys.executable, "-m", "tests.bench.gateway_end", file
        return self.enter_context(running(*command, env=self.lab.environment() | MALLOC))[0]

    def _daemon(self, port, *command, host=None):
        log = self.folder / unique("log")
        with log.open("w") as output:
            streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
            process = self.enter_context(self.lab.popen(*command, host=host, **streams))

        def listens():
            if process.poll() is not None:
                raise RuntimeError(f"{command} ended: {log.read_text()}")
            # Connecting would use up iperf3's one place, and show in a forwarder's log.
            table = Path(f"/proc/{process.pid}/net/tcp").read_text()
            address = int.from_bytes(socket.inet_aton(LOOPBACK), sys.byteorder)
            return f"{address:08X}:{port:04X} 00000000:0000 0A" in table

        wait_for(listens, f"{command[0]} to listen")
        return process


def _last_descendant(pid):
    while children := subprocess.run(["pgrep", "-P", str(pid)], capture_output=True).stdout.split():
        pid = int(children[-1])
    return pid
