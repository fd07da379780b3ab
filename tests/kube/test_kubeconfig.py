import base64
import json
import os
import sys

import pytest
import yaml

from vk.errors import VkError
from vk.kube import kubeconfig

TOKEN = "sekrit-token"
CLEAN = f"""\
apiVersion: v1
kind: Config
current-context: home
clusters:
- name: home
  cluster:
    server: https://192.0.2.1:6443
    certificate-authority-data: {base64.b64encode(b"the CA").decode()}
- name: away
  cluster:
    server: https://rancher.example/k8s/clusters/c-1/
    certificate-authority: pki/ca.crt
    tls-server-name: kubernetes
    proxy-url: socks5h://localhost
contexts:
- name: home
  context: {{cluster: home, user: me, namespace: team}}
- name: away
  context: {{cluster: away, user: me}}
users:
- name: me
  user:
    token: {TOKEN}
"""


@pytest.fixture
def save(tmp_path, monkeypatch):
    monkeypatch.delenv("KUBECONFIG", raising=False)
    monkeypatch.delenv("KUBERNETES_SERVICE_HOST", raising=False)
    monkeypatch.setenv("HOME", str(tmp_path))

    def save(content, name="config"):
        path = tmp_path / name
        path.parent.mkdir(exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(path)

    return save


def with_user(**user):
    return yaml.safe_dump(yaml.safe_load(CLEAN) | {"users": [{"name": "me", "user": user}]})


SAVED_AS = {
    "clean": CLEAN,
    "CRLF": CLEAN.replace("\n", "\r\n"),
    "BOM": "\ufeff" + CLEAN,
    "PowerShell": CLEAN.replace("\n", "\r\n").encode("utf-16"),
    "JSON with tabs": json.dumps(yaml.safe_load(CLEAN), indent="\t"),
    "JSON with a BOM": "\ufeff" + json.dumps(yaml.safe_load(CLEAN)),
    "document markers": f"---\n{CLEAN}---\n",
    "something after the first document": f"{CLEAN}---\n]",
    "no scheme": CLEAN.replace("https://192", "192"),
}


@pytest.mark.parametrize("form", SAVED_AS)
async def test_a_file_reads_the_same_however_it_was_saved(save, form):
    access = kubeconfig.load("consumer", save(SAVED_AS[form]))
    assert access.server == "https://192.0.2.1:6443"
    assert (access.ca, access.namespace) == (b"the CA", "team")
    assert (await access.credentials.get()).token == TOKEN


def test_paths_are_relative_to_the_file_that_holds_them(save):
    save("other CA", "pki/ca.crt")
    access = kubeconfig.load("provider", save(CLEAN), "away")
    assert access.ca == b"other CA"
    assert access.server == "https://rancher.example/k8s/clusters/c-1"
    assert (access.tls_name, access.proxy_url) == ("kubernetes", "socks5://localhost:1080")


def test_in_a_list_the_first_file_wins_and_missing_ones_are_passed_over(save, monkeypatch):
    first = save("contexts: [{name: home, context: {cluster: home, namespace: mine}}]", "first")
    monkeypatch.setenv("KUBECONFIG", os.pathsep.join(["/missing", first, "", save(CLEAN)]))
    access = kubeconfig.load("consumer")
    assert (access.server, access.namespace) == ("https://192.0.2.1:6443", "mine")


def test_the_default_file_is_kubectls(save):
    save(CLEAN, ".kube/config")
    assert kubeconfig.load("consumer").context == "home"


def test_names_that_yaml_would_take_for_numbers_stay_text(save):
    text = CLEAN.replace("home", "no").replace("team", "007")
    access = kubeconfig.load("consumer", save(text))
    assert (access.context, access.namespace) == ("no", "007")


async def test_a_token_file_is_read_again_once_its_token_is_rejected(save):
    save("\ufeffold\r\n", "token")
    credentials = kubeconfig.load("consumer", save(with_user(tokenFile="token"))).credentials
    assert (await credentials.get()).token == "old"
    save("new", "token")
    credentials.rejected()
    assert (await credentials.get()).token == "new"


@pytest.mark.parametrize(("expires", "runs"), [("2999", 1), ("2001", 2)])
async def test_a_plugin_runs_again_only_when_its_token_has_expired(save, tmp_path, expires, runs):
    version = "client.authentication.k8s.io/v1"
    status = {"token": TOKEN, "expirationTimestamp": f"{expires}-01-01T00:00:00Z"}
    answer = json.dumps({"apiVersion": version, "kind": "ExecCredential", "status": status})
    script = f"#!{sys.executable}\nopen({str(tmp_path / 'runs')!r}, 'a').write('x')\n"
    os.chmod(save(f"{script}print({answer!r})", "bin/login"), 0o755)
    config = with_user(exec={"apiVersion": version, "command": "./bin/login"})
    credentials = kubeconfig.load("consumer", save(config)).credentials
    assert [(await credentials.get()).token for _ in range(2)] == [TOKEN, TOKEN]
    assert (tmp_path / "runs").read_text() == "x" * runs


async def test_a_plugin_that_asks_for_the_cluster_gets_the_ca_from_a_file_too(save, tmp_path):
    answer = json.dumps({"status": {"token": TOKEN}})
    script = f'echo "$KUBERNETES_EXEC_INFO" >"$0"; echo \'{answer}\''
    arguments = ["-c", script, str(tmp_path / "info")]
    config = with_user(exec={"command": "sh", "args": arguments, "provideClusterInfo": True})
    save("the CA", "pki/ca.crt")
    await kubeconfig.load("consumer", save(config), "away").credentials.get()
    cluster = json.loads((tmp_path / "info").read_text())["spec"]["cluster"]
    assert base64.b64decode(cluster["certificate-authority-data"]) == b"the CA"


async def test_a_missing_plugin_is_named_with_its_install_hint(save):
    plugin = {"apiVersion": "v1", "command": "no-such-login", "installHint": "Install it."}
    access = kubeconfig.load("consumer", save(with_user(exec=plugin)))
    with pytest.raises(VkError, match=r"'no-such-login' failed.*Install it\."):
        await access.present()


@pytest.mark.parametrize(
    ("content", "says"),
    [
        ("", "has no current context. Name another file with --remote-kubeconfig"),
        ("just words", "is not a kubeconfig"),
        (b"\x80\x81", "not UTF-8"),
        (CLEAN.replace(TOKEN, f"[{TOKEN}: : "), "not valid YAML or JSON at line"),
        (CLEAN.replace("context: home", "context: gone"), "--remote-context: away, home"),
        (CLEAN.replace("- name: me", "- name: you"), "names the user 'me'"),
        (CLEAN.replace("https://192", "http://192"), "is not an https address"),
        (CLEAN.replace("https://192", f"https://me:{TOKEN}@192"), "is not an https address"),
        (CLEAN.replace("data: ", "data: !"), "not valid YAML"),
        (CLEAN.replace("data: ", "data: x?"), "is not base64"),
        (CLEAN.replace("context: home", "context: away"), "cannot read the certificate-authority"),
        (CLEAN.replace(":6443", ":6443\n    tls-server-name: a..b"), "is not a host name"),
        ("current-context: a\ncontexts: {a: b}", "must be a list of entries"),
        (with_user(**{"client-key-data": "eA=="}), "both a client certificate and its key"),
        (with_user(username="me", password=TOKEN), "vk does not support"),
    ],
)
def test_a_bad_file_is_explained_without_quoting_its_secrets(save, content, says):
    with pytest.raises(VkError) as raised:
        kubeconfig.load("provider", save(content))
    assert says in str(raised.value)
    assert TOKEN not in str(raised.value)


async def test_a_token_cannot_add_a_header(save):
    access = kubeconfig.load("consumer", save(with_user(token="a\r\nImpersonate-User: b")))
    with pytest.raises(VkError, match="line break"):
        await access.present()


def test_a_file_past_the_limit_is_refused_unread(save):
    path = save("")
    os.truncate(path, kubeconfig.MAX_BYTES + 1)
    with pytest.raises(VkError, match="over 16 MiB"):
        kubeconfig.load("consumer", path)


@pytest.mark.parametrize(
    ("content", "says"),
    [
        (with_user(token="a" * 200_000), "token in .* 131,072 characters"),
        (with_user(tokenFile="/dev/zero"), "token file /dev/zero is over 128 KiB"),
        (with_user(tokenFile="pipe"), "token file .*pipe is a pipe"),
        (with_user(tokenFile="a\0b"), "cannot read the token file"),
        (with_user(**{"client-key": "/dev/zero"}), "client-key file /dev/zero is over 1 MiB"),
        (with_user(**{"as": "me", "as-groups": ["g"] * 1001}), "as-groups in .* 1,000 items"),
        (with_user(**{"as": "me", "as-groups": True}), "as-groups a list"),
        (with_user(**{"as": "me\nHost: a"}), "on one line"),
        (CLEAN.replace("192.0.2.1", "a" * 5000), "server in .* 4,096 characters"),
        (CLEAN.replace("context: home", "context: " + "a" * 100_000), "has no context"),
    ],
    ids=lambda given: given[-40:],
)
async def test_what_a_kubeconfig_holds_or_names_is_limited(save, tmp_path, content, says):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(VkError, match=says) as raised:
        await kubeconfig.load("consumer", save(content)).present()
    assert len(str(raised.value)) < 500


def test_a_thousand_clusters_with_their_keys_fit(save):
    data, names = base64.b64encode(bytes(1500)).decode(), [f"c{n}" for n in range(1000)]
    fields = {
        "cluster": lambda _: {"server": "192.0.2.1", "certificate-authority-data": data},
        "user": lambda _: {"client-certificate-data": data, "client-key-data": data},
        "context": lambda name: {"cluster": name, "user": name, "namespace": name},
    }
    lines = []
    for kind, of in fields.items():
        lines += [f"{kind}s:", *(f"- {json.dumps({'name': n, kind: of(n)})}" for n in names)]
    assert kubeconfig.load("consumer", save("\n".join(lines)), "c999").namespace == "c999"


@pytest.fixture
def server(save, tmp_path, monkeypatch):
    """Lays out a machine. Each file's context has the file's name as its namespace."""
    monkeypatch.setattr(kubeconfig, "K3S_FILE", str(tmp_path / "k3s"))
    monkeypatch.setattr(kubeconfig, "RKE2_FILE", str(tmp_path / "rke2"))
    monkeypatch.setenv("PATH", str(tmp_path / "bin"))

    def lay_out(kubectl, *files, one_cluster=False):
        for name in files:
            ca = base64.b64encode(b"the CA" if one_cluster else name.encode()).decode()
            text = CLEAN.replace(base64.b64encode(b"the CA").decode(), ca).replace("team", name)
            save(text.replace("away", f"in-{name}"), ".kube/config" if name == "home" else name)
        for program in {"k3s", "kubectl"} if kubectl == "plain" else {"k3s"}:
            os.chmod(save("", f"bin/{program}"), 0o755)
        if kubectl == "k3s":
            (tmp_path / "bin/kubectl").symlink_to("k3s")

    return lay_out


@pytest.mark.parametrize(
    ("kubectl", "files", "taken", "in_doubt"),
    [
        ("k3s", ["k3s", "home"], "k3s", False),
        (None, ["k3s", "home"], "k3s", False),
        ("k3s", ["home"], "home", False),
        ("plain", ["k3s"], "k3s", False),
        ("plain", ["k3s", "home"], "home", True),
        ("plain", ["rke2"], "rke2", False),
        ("plain", ["rke2", "home"], "home", False),
    ],
)
def test_on_a_server_the_default_is_that_of_its_kubectl(server, kubectl, files, taken, in_doubt):
    server(kubectl, *files)
    assert kubeconfig.load("consumer").namespace == taken
    assert bool(kubeconfig.ambiguity(None, None)) == in_doubt


def test_two_files_for_one_cluster_leave_no_doubt(server):
    server("plain", "k3s", "home", one_cluster=True)
    assert kubeconfig.ambiguity(None, None) is None


def test_on_a_server_what_the_user_names_still_wins(server, save, monkeypatch):
    server("k3s", "k3s", "home")
    save("the other CA", ".kube/pki/ca.crt")
    assert kubeconfig.load("consumer", None, "in-home").context == "in-home"
    assert kubeconfig.load("provider").namespace == "home"
    monkeypatch.setenv("KUBECONFIG", save(CLEAN))
    assert kubeconfig.load("consumer").namespace == "team"


def test_a_servers_file_that_only_root_may_read_is_named(server, monkeypatch):
    server("k3s", "k3s")
    monkeypatch.setattr(os, "access", lambda path, mode: "bin/" in str(path))
    with pytest.raises(kubeconfig.NoKubeconfig, match=r"/k3s\. Run vk as root, or name one"):
        kubeconfig.load("consumer")
