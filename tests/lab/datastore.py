"""Where a cluster keeps its objects: etcd, or kine on SQLite as k3s does by default."""

import base64
import json
import shlex
import sys
from contextlib import closing
from http.client import HTTPConnection

from tests.lab import netns, tools
from tests.lab.server import flags

PORT = 2379


class Datastore:
    """A daemon with its host's name. Its data is in memory, among the lab's mounts."""

    def __init__(self, sandbox, host, options):
        self.sandbox, self.name, self.options = sandbox, host.name, options
        self.address = f"{host.ip()}:{PORT}"
        self.url = f"http://{self.address}"
        self.data = sandbox.folder / "data" / self.name

    def start(self):
        self._run("mkdir", "-p", self.data)
        self.sandbox.spawn(self.name, self.name, *self._command())
        self.sandbox.wait_for(self.answers, f"{self.name} to answer", self.name)

    def restore(self, snapshot):
        self.sandbox.end(self.name)
        self._run("rm", "-rf", self.data)
        self._unpack(snapshot)
        self.start()

    def _run(self, *command):
        self.sandbox.shell(shlex.join(map(str, ["ip", "netns", "exec", self.name, *command])))

    def _connect(self):
        connection = HTTPConnection(self.address, timeout=10)
        with netns.inside(self.sandbox.netns(self.name)):
            connection.connect()
        return closing(connection)


class Etcd(Datastore):
    def answers(self):
        """With a write before any apiserver starts, a watch from version 1 has always expired."""
        return self.put(b"lab", b"")

    def put(self, key, value):
        """Write behind the apiservers' backs."""
        body = {"key": base64.b64encode(key).decode(), "value": base64.b64encode(value).decode()}
        with self._connect() as etcd:
            etcd.request("POST", "/v3/kv/put", json.dumps(body))
            return etcd.getresponse().status == 200

    def save(self, snapshot):
        self._etcdctl("--endpoints", self.url, "snapshot", "save", snapshot)

    def _unpack(self, snapshot):
        self._etcdctl("snapshot", "restore", snapshot, "--data-dir", self.data)

    def _etcdctl(self, *arguments):
        self._run(tools.etcd().with_name("etcdctl"), *arguments)

    def _command(self):
        # An apiserver asks a newer etcd for its progress. With this one, its caches must wait.
        progress = "1s" if self.options.progress_notify else "10m"
        return tools.etcd(), *flags(
            experimental_watch_progress_notify_interval=progress,
            data_dir=self.data,
            listen_client_urls=self.url,
            advertise_client_urls=self.url,
            listen_peer_urls="http://127.0.0.1:2380",
            logger="zap",
            log_level="error",
        )


class Kine(Datastore):
    OPTIONS = "_journal_mode=WAL&_busy_timeout=30000&_txlock=immediate&cache=shared"

    def answers(self):
        with self._connect():
            return True

    def save(self, snapshot):
        code = "import sqlite3, sys; a, b = map(sqlite3.connect, sys.argv[1:]); a.backup(b)"
        self._run(sys.executable, "-c", code, self.data / "state.db", snapshot)

    def _unpack(self, snapshot):
        self._run("install", "-D", snapshot, self.data / "state.db")

    def _command(self):
        return tools.kine(), *flags(
            endpoint=f"sqlite://{self.data}/state.db?{self.OPTIONS}",
            listen_address=self.address,
            metrics_bind_address=0,
        )


KINDS = {"etcd": Etcd, "kine": Kine}
