"""`vk liqo run` as a subprocess, and what its tests check."""

import subprocess
from urllib.request import urlopen

from tests.lab import unique, wait_for

ERROR_502 = "code 502: 502 Bad Gateway"


class Hook:
    def __init__(self, lab, *flags):
        self.lab, self.flags, self.port = lab, flags, lab.free_port()
        self.log_file = lab.folder / "logs" / f"{unique('vk-hook')}.log"

    def __enter__(self):
        with self.log_file.open("ab") as log:
            self.process = self.lab.popen(
                *("vk", "liqo", "run", "--metrics-port", self.port, *self.flags),
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
            )
        try:
            wait_for(lambda: self.process.poll() is not None or self.page("readyz"))
            assert self.process.poll() is None, self.log()
        except BaseException:
            self.process.kill()
            raise
        return self

    def __exit__(self, *error):
        with self.process:
            self.process.terminate()
            self.process.wait(30)

    def page(self, name):
        with self.lab.inside(), urlopen(f"http://127.0.0.1:{self.port}/{name}", timeout=30) as page:
            return page.read().decode()

    def metric(self, name):
        lines = self.page("metrics").splitlines()
        return sum(float(line.split()[-1]) for line in lines if line.startswith(name))

    def log(self):
        return self.log_file.read_text()


def assert_streams_work(server, pod):
    assert wait_for(lambda: server.kubectl("logs", pod)) == f"{pod}\n"
    done = server.try_kubectl("exec", "-i", pod, "--", "sh", "-c", "cat; exit 7", input="hello")
    assert (done.stdout, done.returncode) == ("hello", 7), done.stderr


def assert_502(server, pod):
    assert ERROR_502 in server.try_kubectl("logs", pod).stderr
    assert ERROR_502 in server.try_kubectl("exec", pod, "--", "true").stderr
