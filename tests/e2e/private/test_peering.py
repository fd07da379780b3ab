"""Every feature with a private provider, and what the provider's credentials are worth."""

import re

import pytest

from tests.e2e.changing.support import LIGHT
from tests.e2e.peering.support import acting_as, secret_data
from tests.e2e.private.support import all_features, check_features, private, secret
from tests.lab import wait_for
from tests.lab.api import ApiError

pytestmark = pytest.mark.timeout(900)  # It may have to build the image.
TOKEN = re.compile(rb"eyJ[-\w]+\.[-\w]+\.[-\w]+")


def test_vk_peer_finds_the_direction_and_everything_works_on_narrow_credentials(lab, tmp_path):
    with private(lab, **LIGHT) as edge:
        done = edge.peer(*all_features(edge))
        assert "--dial-from provider" in done.stdout + done.stderr

        check_features(edge, tmp_path)
        check_credentials(edge)

        edge.unpeer("--force", "--delete-volumes")
        wait_for(lambda: edge.traces() == [], "the last namespace to go")


def check_credentials(edge):
    """Try each token that any Secret of the provider's release holds, against the consumer."""
    home = edge.homes["provider"]
    held = {
        name: b"\n".join(secret_data(edge.provider, name, home).values())
        for each in edge.provider.list("secret", home, fields="type=Opaque")
        if (name := each["metadata"]["name"])
    }
    assert not any(key in data for data in held.values() for key in node_keys(edge))
    tokens = {
        name: found[0].decode() for name, data in held.items() if (found := TOKEN.search(data))
    }
    prefix = f"vk-{edge.name}"
    assert tokens.keys() == {f"{prefix}-join", f"{prefix}-accepted", f"{prefix}-link"}

    spent = acting_as(edge.consumer, token=tokens[f"{prefix}-join"])
    wait_for(lambda: status_of(spent, "GET", "/api") == 401, "the join token to be spent")
    check_only_opens(edge, tokens[f"{prefix}-accepted"], f"{prefix}:link")
    check_only_opens(edge, tokens[f"{prefix}-link"], f"{prefix}-gateway:link")

    # The link's key is no credential at all to the API server.
    own = secret(edge, "provider", "accepted")
    with pytest.raises((ApiError, ConnectionError), match=r"gave 40[13]|SSL|ALERT"):
        pem = own["certificate"] + b"\n" + own["key"]
        acting_as(edge.consumer, pem=pem).request("GET", "/api")


def node_keys(edge):
    keys = [data for data in edge.keys().values() if b"PRIVATE KEY" in data]
    assert keys
    return keys


def check_only_opens(edge, token, service):
    consumer, home = edge.consumer, edge.homes["consumer"]
    holder = acting_as(consumer, token=token)
    anybody = acting_as(consumer, token=consumer.token("default", edge.namespace))
    opening = {"apiGroups": [""], "resources": ["services/proxy"], "verbs": ["get"]}
    for namespace in (home, edge.namespace, "kube-system"):
        usual = rules_of(anybody, namespace)
        further = [rule for rule in rules_of(holder, namespace) if rule not in usual]
        assert further == [opening | {"resourceNames": [service]}] * (namespace == home)

    here, name = f"/api/v1/namespaces/{home}", f"vk-{edge.name}"
    assert status_of(holder, "POST", f"{here}/serviceaccounts/{name}-dial/token", {}) == 403
    for path in (
        "secrets",
        f"services/{name}:metrics/proxy/",
        f"services/https:{name}:kubelet/proxy/",
    ):
        assert status_of(holder, "GET", f"{here}/{path}") == 403
    # Without the link's key, the port gives nothing either.
    assert status_of(holder, "GET", f"{here}/services/{service}/proxy/metrics") == 503


def rules_of(api, namespace):
    review = {"spec": {"namespace": namespace}}
    path = "/apis/authorization.k8s.io/v1/selfsubjectrulesreviews"
    return api.request("POST", path, review)["status"]["resourceRules"]


def status_of(api, *request):
    try:
        api.request(*request)
    except ApiError as error:
        return error.status
    return 200
