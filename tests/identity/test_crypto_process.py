"""A replica reads and makes certificates in a child process, and so never loads cryptography."""

import subprocess
import sys

import pytest

from tests.lab.options import ROOT

USES = """
import asyncio, os, sys
from vk.identity import certificate, crypto_process
from vk.identity.certificate import Certificate

def has_child():
    try:
        return os.waitpid(-1, os.WNOHANG) == (0, 0)
    except ChildProcessError:
        return False

def check():
    (first, key), (other, other_key) = (certificate.self_signed("vk", "vk.svc") for _ in "12")
    read = Certificate(first + key)
    assert (read.user, read.hosts, read.expired) == ("vk", {"vk.svc"}, False)
    assert read.is_from(first + other) and not read.is_from(other)
    assert b"CERTIFICATE REQUEST" in certificate.new_request("edge", ["10.0.0.1"])[1]
    try:
        Certificate(first + other_key)
    except ValueError as error:
        assert "does not match" in str(error)
    else:
        raise AssertionError("a stranger's key was accepted")

async def main():
    crypto_process.LINGER = 0
    with crypto_process.in_a_child():
        for _ in range(2):
            check()
            while has_child():
                await asyncio.sleep(0.01)
    print("cryptography" in sys.modules)

sys.executable = sys.argv[1]
asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("child", "loads_it"), [(sys.executable, False), ("/bin/false", True), ("/absent", True)]
)
def test_the_child_answers_and_ends_and_if_it_cannot_the_replica_answers_itself(child, loads_it):
    command = [sys.executable, "-c", USES, child]
    assert subprocess.check_output(command, cwd=ROOT, text=True, timeout=120) == f"{loads_it}\n"
