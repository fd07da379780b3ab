"""Reading kubeconfigs as kubectl does.

docs/develop/architecture.md says why the kubernetes package's loader is not used.
"""

import base64
import binascii
import contextlib
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import yaml

from vk.errors import PeeringRole, VkError, flag_prefix, listed
from vk.inputs import documents, limits
from vk.inputs.files import read_text
from vk.kube.credentials import (
    MAX_TOKEN,
    ClusterAccess,
    Credential,
    CredentialSource,
    ExecPlugin,
    TokenFile,
)
from vk.kube.dial import check_proxy, check_url
from vk.kube.in_cluster import MAX_FIELD, MAX_PEM, in_cluster
from vk.kube.resources import Json
from vk.kube.tls import check_name

HOME_FILE = "~/.kube/config"
K3S_FILE = "/etc/rancher/k3s/k3s.yaml"
ROOTLESS_K3S_FILE = "~/.kube/k3s.yaml"
RKE2_FILE = "/etc/rancher/rke2/rke2.yaml"
MAX_BYTES = 16 << 20  # Thousands of contexts fit.
MAX_FILES = 1000  # In one list, such as $KUBECONFIG. Some users have a file for each cluster.
GROUPS = limits.items(1000, limits.text(MAX_FIELD))  # To impersonate.


class NoKubeconfig(VkError):
    """There is no file to read."""


@dataclass(frozen=True)
class _Entry:
    """A cluster, user or context, with the file that its paths are relative to."""

    fields: Json
    file: Path

    def text(self, key: str, most: int = MAX_FIELD) -> str | None:
        """Return a field's stripped text, or None. Raises VkError if not text or too long."""
        value = self.fields.get(key)
        if isinstance(value, dict | list):
            raise VkError(f"{key} in the kubeconfig {self.file} must be text. Correct it.")
        limits.check(limits.text(most), value, key, f" in the kubeconfig {self.file}")
        return None if value in (None, "") else str(value).strip()

    def path(self, key: str) -> Path | None:
        """Return a field as a path, relative to the kubeconfig's folder, or None if it is empty."""
        value = self.text(key)
        return self.file.parent / os.path.expanduser(value) if value else None

    def pem(self, key: str) -> bytes | None:
        """Return the decoded `KEY-data`, or else the content of the file named by `KEY`."""
        if data := self.text(f"{key}-data", MAX_PEM):
            try:
                return base64.b64decode("".join(data.split()), validate=True)
            except (binascii.Error, ValueError):
                raise VkError(
                    f"{key}-data in the kubeconfig {self.file} is not base64. Copy it again."
                ) from None
        path = self.path(key)
        return read_text(path, f"{key} file", MAX_PEM).encode() if path else None


def load(
    role: PeeringRole, kubeconfig: str | None = None, context: str | None = None
) -> ClusterAccess:
    """Load a cluster's address and credentials.

    They come from the named files, $KUBECONFIG, `default_files` or the pod's service account.
    Raises NoKubeconfig if there is nothing to read, and VkError if the kubeconfig is unusable.
    """
    flag = flag_prefix(role)
    looked = kubeconfig or os.environ.get("KUBECONFIG") or _default_file(role, context)
    if not (files := _files(looked)):
        if not kubeconfig and not context and (access := in_cluster(role)):
            return access
        raise NoKubeconfig(
            f"no kubeconfig for the {role} at {looked}. Name one with {flag}kubeconfig."
        )
    parsed = [(file, _parse(file)) for file in files]
    where = listed(map(str, files))
    contexts = _merge(parsed, "context")
    current = (str(d["current-context"]) for _, d in parsed if d.get("current-context"))
    context = context or next(current, None)
    if context not in contexts:
        problem = f"has no context {context!r}" if context else "has no current context"
        advice = (
            f"Choose one with {flag}context: {listed(sorted(contexts))}."
            if contexts
            else f"Name another file with {flag}kubeconfig."
        )
        raise VkError(f"the kubeconfig {where} {problem}. {advice}")
    assert context is not None
    chosen = contexts[context]

    def entry(kind: str) -> _Entry:
        name = chosen.text(kind)
        if kind == "user" and name is None:
            return _Entry({}, chosen.file)
        if found := _merge(parsed, kind).get(name or ""):
            return found
        raise VkError(
            f"the context {context!r} names the {kind} {name!r}, which is not in {where}. "
            f"Add it, or choose another context with {flag}context."
        )

    cluster, user = entry("cluster"), entry("user")
    proxy, tls_name = cluster.text("proxy-url"), cluster.text("tls-server-name")
    return ClusterAccess(
        role,
        check_url(cluster.text("server") or "", f"the server of context {context!r}"),
        _credentials(user, cluster),
        ca=cluster.pem("certificate-authority"),
        tls_name=tls_name and check_name(tls_name, f"tls-server-name in {cluster.file}"),
        insecure=(cluster.text("insecure-skip-tls-verify") or "").lower() == "true",
        proxy_url=check_proxy(proxy, f"proxy-url in {cluster.file}") if proxy else None,
        namespace=chosen.text("namespace") or "default",
        context=context,
        headers=_impersonation(user),
    )


def context_names(role: PeeringRole, kubeconfig: str | None) -> list[str]:
    """Return the names that `load` takes as a context. Raises VkError for a damaged file."""
    defaults = default_files(role) if on_server() else [HOME_FILE]
    files = _files(kubeconfig or os.environ.get("KUBECONFIG") or os.pathsep.join(defaults))
    return list(_merge([(file, _parse(file)) for file in files], "context"))


def on_server() -> bool:
    """Whether this machine is a k3s or RKE2 server and $KUBECONFIG is not set."""
    return not os.environ.get("KUBECONFIG") and bool(_k3s_file() or os.path.exists(RKE2_FILE))


def default_files(role: PeeringRole) -> list[str]:
    """Return the readable kubeconfigs to try when none is named, in order of preference.

    k3s's kubectl takes its server's file ahead of ~/.kube/config. Any other kubectl knows only
    the latter, so with one of those a server's file comes last. It always comes last for the
    provider, which is unlikely to be this server's own cluster.
    """
    k3s = _k3s_file()
    first = k3s if role == "consumer" and _kubectl_is_k3s() else None
    files = dict.fromkeys(filter(None, (first, HOME_FILE, k3s, RKE2_FILE)))
    return [file for file in files if os.access(os.path.expanduser(file), os.R_OK)]


def ambiguity(kubeconfig: str | None, context: str | None) -> str | None:
    """Return why `load` might choose another consumer than the user's kubectl does, or None."""
    k3s, files = _k3s_file(), default_files("consumer")
    if kubeconfig or context or not on_server() or not k3s or HOME_FILE not in files:
        return None
    advice = "Name the consumer's with --kubeconfig."
    if k3s not in files:
        if not _kubectl_is_k3s():
            return None
        return f"kubectl here takes {k3s} ahead of {HOME_FILE}, but vk may not read it. {advice}"
    # A script or a shell's alias may stand for `k3s kubectl`, and vk cannot see through either.
    if not _kubectl_is_k3s() and _ca_of(k3s) != _ca_of(HOME_FILE):
        return (
            f"{k3s} and {HOME_FILE} lead to different clusters, and `k3s kubectl` takes the first "
            f"where other kubectls take the second. {advice}"
        )
    return None


def _ca_of(file: str) -> bytes | None:
    """Return the CA of the kubeconfig's current context: b"" if none, None if it cannot load."""
    with contextlib.suppress(VkError):
        return (load("consumer", file).ca or b"").strip()
    return None


def _default_file(role: PeeringRole, context: str | None) -> str:
    """Return the kubeconfig to use if none is named, which on k3s or RKE2 may be the server's."""
    if not on_server():
        return HOME_FILE
    files = default_files(role)
    for file in files if context else ():
        if context in _merge([(path, _parse(path)) for path in _files(file)], "context"):
            return file
    if not files:
        raise NoKubeconfig(
            f"no kubeconfig for the {role} that this user may read, such as "
            f"{_k3s_file() or RKE2_FILE}. Run vk as root, or name one with "
            f"{flag_prefix(role)}kubeconfig."
        )
    return files[0]


def _k3s_file() -> str | None:
    """Return the path of k3s's own kubeconfig on this machine, rootless too, or None."""
    if os.path.exists(K3S_FILE):
        return K3S_FILE
    # Without k3s itself, a file of this name is only somebody's copy.
    rootless = os.path.exists(os.path.expanduser(ROOTLESS_K3S_FILE)) and shutil.which("k3s")
    return ROOTLESS_K3S_FILE if rootless else None


def _kubectl_is_k3s() -> bool:
    """Whether `kubectl` on this machine is k3s's, or k3s is installed and no kubectl is.

    k3s's installer links kubectl to k3s, unless the machine has a kubectl already.
    """
    kubectl, k3s = shutil.which("kubectl"), shutil.which("k3s")
    if kubectl is None:
        return k3s is not None
    return Path(kubectl).resolve().name == "k3s" or bool(k3s and os.path.samefile(kubectl, k3s))


def _files(text: str) -> list[Path]:
    """Return the files in a path or a list of paths. As in kubectl, missing ones are skipped."""
    names = [text] if os.path.exists(text) else map(os.path.expanduser, text.split(os.pathsep))
    files = list(dict.fromkeys(Path(name).absolute() for name in names if os.path.exists(name)))
    if len(files) > MAX_FILES:
        raise VkError(f"a list of kubeconfigs has more than {MAX_FILES:,} files. Name fewer.")
    return files


def _parse(file: Path) -> Json:
    """Read one kubeconfig file, with every scalar as text. Raises VkError if it is not one."""
    # Every scalar stays text: a context may be called `no`, a namespace `007`.
    found = documents.read(file, "kubeconfig", MAX_BYTES, _TextLoader)
    document: object = next(filter(None, found), {})
    if not isinstance(document, dict):
        raise VkError(
            f"{file} is not a kubeconfig: it has no clusters or contexts. Check the path."
        )
    return document


class _TextLoader(documents.Loader):
    """Resolves only null, booleans spelled true or false, and merge keys."""


_TextLoader.yaml_implicit_resolvers = {
    first: [
        (tag, pattern)
        for tag, pattern in resolvers
        if tag.endswith((":null", ":merge")) or (tag.endswith(":bool") and first in "tTfF")
    ]
    for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
}
# Also under an explicit tag, as converting a long run of digits can take minutes.
_TextLoader.add_constructor("tag:yaml.org,2002:int", documents.as_text)
_TextLoader.add_constructor("tag:yaml.org,2002:float", documents.as_text)


def _merge(parsed: list[tuple[Path, Json]], kind: str) -> dict[str, _Entry]:
    """Return the clusters, users or contexts by name. The first file to define a name wins."""
    merged: dict[str, _Entry] = {}
    for file, document in parsed:
        try:
            for item in document.get(f"{kind}s") or []:
                merged.setdefault(str(item["name"]), _Entry({**(item.get(kind) or {})}, file))
        except (KeyError, TypeError):
            raise VkError(
                f"{kind}s in the kubeconfig {file} must be a list of entries, each with a name "
                f"and a {kind}. Correct it."
            ) from None
    return merged


def _credentials(user: _Entry, cluster: _Entry) -> CredentialSource:
    """Return the user's token file, token, certificate or exec plugin, or else no credential."""
    certificate, key = user.pem("client-certificate"), user.pem("client-key")
    if bool(certificate) != bool(key):
        raise VkError(
            f"the user in the kubeconfig {user.file} needs both a client certificate and its key."
        )
    pem = certificate + b"\n" + key if certificate and key else None
    if token_file := user.path("tokenFile"):
        return TokenFile(token_file, pem)
    token = user.text("token", MAX_TOKEN)
    if token or pem:
        return Credential(token, pem)
    if isinstance(plugin := user.fields.get("exec"), dict):
        command = str(plugin.get("command", ""))
        if os.sep in command:
            plugin = {**plugin, "command": str(user.file.parent / os.path.expanduser(command))}
        # As in kubectl, a plugin gets the CA itself, even if the kubeconfig names a file.
        ca = cluster.pem("certificate-authority")
        inline = {"certificate-authority-data": base64.b64encode(ca).decode()} if ca else {}
        return ExecPlugin(plugin, cluster.fields | inline)
    if user.fields.get("auth-provider") or user.fields.get("username"):
        raise VkError(
            f"the user in the kubeconfig {user.file} signs in with an auth-provider or a password, "
            "which vk does not support. Use an exec plugin, a token or a client certificate."
        )
    return Credential()


def _impersonation(user: _Entry) -> tuple[tuple[str, str], ...]:
    if not (name := user.text("as")):
        return ()
    groups = user.fields.get("as-groups") or []
    limits.check(GROUPS, groups, "as-groups", f" in the kubeconfig {user.file}")
    if not isinstance(groups, list) or not all(str(each).isprintable() for each in (name, *groups)):
        raise VkError(
            f"in the kubeconfig {user.file}, `as` must be a name on one line, and as-groups a "
            "list of such names. Correct it."
        )
    return (("Impersonate-User", name), *(("Impersonate-Group", str(g)) for g in groups))
