"""Credential plugins, as real processes on the event loop that vk uses."""

import asyncio
import json
import os
import signal
from pathlib import Path

import pytest
import uvloop

from tests.lab import wait_for
from vk.kube import plugin
from vk.kube.credentials import ExecPlugin
from vk.kube.errors import KubeError

VERSION = "client.authentication.k8s.io/v1"
ANSWER = json.dumps({"apiVersion": VERSION, "kind": "ExecCredential", "status": {"token": "abc"}})


@pytest.fixture(params=[asyncio.run, uvloop.run], ids=["asyncio", "uvloop"])
def run(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return request.param


def shell(script, cluster=None, **fields):
    config = {"apiVersion": VERSION, "command": "sh", "args": ["-c", script], **fields}
    return ExecPlugin(config, cluster or {})


def has_ended(pid):
    try:
        return " Z " in Path(f"/proc/{pid}/stat").read_text()
    except OSError:
        return True


def test_a_plugin_gets_its_environment_and_the_cluster_if_it_asks(run):
    extension = {"name": "client.authentication.k8s.io/exec", "extension": {"audience": "a"}}
    credentials = shell(
        'echo "$KUBERNETES_EXEC_INFO" >info; echo "$ANSWER"',
        {"server": "https://there", "extensions": [extension]},
        env=[{"name": "ANSWER", "value": ANSWER}],
        provideClusterInfo=True,
    )
    assert run(credentials.get()).token == "abc"
    cluster = {"server": "https://there", "config": {"audience": "a"}}
    spec = {"interactive": False, "cluster": cluster}
    assert json.loads(Path("info").read_text())["spec"] == spec


def test_a_hung_plugin_is_killed_with_its_children_and_fails_all_who_wait(run, monkeypatch):
    monkeypatch.setattr(plugin, "DEADLINE", 1)
    credentials = shell("trap '' TERM; sleep 600 & echo $! >>pids; wait")

    async def ask_many():
        return await asyncio.gather(*(credentials.get() for _ in range(5)), return_exceptions=True)

    (message,) = {str(error) for error in run(ask_many())}
    assert "the credential plugin 'sh' failed: it gave no answer in 1 s." in message
    (child,) = Path("pids").read_text().split()
    wait_for(lambda: has_ended(child))


def test_stopping_does_not_wait_for_a_hung_plugin(run, monkeypatch):
    monkeypatch.setattr(plugin, "DEADLINE", 3600)

    async def ask_and_leave():
        asking = asyncio.create_task(shell("echo $$ >new; mv new pid; exec sleep 3600").get())
        while not Path("pid").exists():
            await asyncio.sleep(0.01)
        asking.cancel()

    run(ask_and_leave())
    wait_for(lambda: has_ended(Path("pid").read_text().strip()))


@pytest.mark.parametrize("turns", range(1, 6))
def test_stopping_while_a_plugin_starts_does_not_hang(run, monkeypatch, turns):
    monkeypatch.setattr(plugin, "START_DEADLINE", 1)

    async def ask_and_leave():
        asking = asyncio.create_task(shell("exec sleep 3600").get())
        for _ in range(turns):
            await asyncio.sleep(0)
        return asking

    assert run(ask_and_leave()).done()


def test_an_agent_that_a_plugin_leaves_running_is_neither_awaited_nor_killed(run):
    assert run(shell(f"sleep 600 & echo $! >pid; echo '{ANSWER}'").get()).token == "abc"
    agent = int(Path("pid").read_text())
    assert not has_ended(agent)
    os.kill(agent, signal.SIGKILL)


@pytest.mark.parametrize(
    ("script", "says"),
    [
        ("echo 'SSO session expired' >&2; exit 3", "it exited with 3: SSO session expired. Check"),
        ("exit 1", "it exited with 1. Check"),
        ("printf 'bad \\377' >&2; exit 1", "it exited with 1: bad"),
        ("""echo '{"token":"hush"}'; echo not hush >&2; exit 1""", ": not ***. Check"),
        ("echo refused $MY_SECRET >&2; exit 1", ": refused ***. Check"),
        ("yes hush", "it printed more than 1 MiB"),
        ("yes [ | head -n 100000", "is not an ExecCredential"),
        ("echo hush", "is not an ExecCredential"),
        ("""echo '{"status":{}}'""", "neither a token nor"),
        ("""echo '{"status":{"token":"hush","expirationTimestamp":"hush"}}'""", "is not a time"),
    ],
)
def test_a_failing_plugin_gives_its_cause_and_no_secret(run, script, says):
    with pytest.raises(KubeError) as failure:
        run(shell(script, env=[{"name": "MY_SECRET", "value": "hush"}]).get())
    assert says in str(failure.value)
    assert "hush" not in str(failure.value)


@pytest.mark.parametrize(
    ("said", "shown"),
    [
        ("Authorization: Bearer abc", "Authorization: Bearer ***"),
        ('{"refresh_token": "abc"} refused', '{"refresh_token": "***"} refused'),
        ("bad token: s3cr3t", "bad token: ***"),
        ("got eyJhbGciOiJSUzI1NiJ9.eyJzdWIiOiIxMjM0NTY3ODkwIn0 back", "got ***.*** back"),
        ("-----BEGIN KEY-----\nabc\n-----END KEY-----\nis bad", "*** is bad"),
        ("cannot reach https://me:pw@proxy/", "cannot reach https://***@proxy/"),
        ("ExpiredTokenException: see /home/me/.aws/config", None),
        ("error getting token: session expired", None),
    ],
)
def test_what_looks_like_a_credential_is_left_out_of_a_message(said, shown):
    assert plugin.redact(said) == (shown or said)
