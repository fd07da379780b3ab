"""The kubeconfigs that vk keeps in Secrets."""

import pytest

from vk.errors import VkError
from vk.kube import token_kubeconfig
from vk.kube.credentials import ClusterAccess, Credential

BY_HAND = """
clusters: [{name: 'no', cluster: {server: 'https://192.0.2.1:6443', tls-server-name: null}}]
contexts: [{name: x, context: {cluster: 'no', user: u, namespace: 007}}]
users: [{name: u, user: {%s}}]
"""


def test_what_is_written_is_read_back():
    access = ClusterAccess(
        "provider",
        "https://192.0.2.1:6443/k8s",
        Credential("secret"),
        ca=b"authority",
        tls_name="api.example",
        proxy_url="http://192.0.2.2:3128",
        namespace="vk-edge",
    )
    assert token_kubeconfig.parse("provider", token_kubeconfig.dump(access, "secret")) == access


def test_a_kubeconfig_made_by_hand_reads_no_file_and_runs_no_plugin():
    user = "token: secret, tokenFile: /nowhere, exec: {command: 'false'}"
    access = token_kubeconfig.parse("provider", (BY_HAND % user).encode())
    assert access.credentials == Credential("secret")
    assert (access.namespace, access.tls_name) == ("007", None)


@pytest.mark.parametrize(
    "text",
    [
        *("", "[", "[]", "clusters: 1", "\0", "[" * 5000),
        BY_HAND % "tokenFile: /nowhere",
        BY_HAND.replace("https", "ftp") % "token: secret",
        BY_HAND.replace("007", "..") % "token: secret",
    ],
    ids=range(9),
)
def test_a_bad_one_gives_an_error_that_holds_no_token(text):
    with pytest.raises(VkError, match="kubeconfig") as raised:
        token_kubeconfig.parse("provider", text.encode())
    assert "secret" not in str(raised.value)
