from urllib.parse import quote_from_bytes, urlencode

import pytest
from hypothesis import given, seed, settings
from hypothesis import strategies as st

from vk.kubelet import routes
from vk.kubelet.routes import PodCall, Refusal, Right
from vk.kubelet.streams import one_line_log, upgrade_headers


def parse(request):
    return routes.parse(*request.encode().split())


@pytest.mark.parametrize(
    ("request_line", "verb", "subresources"),
    [
        ("GET /containerLogs/a/b/c", "get", ("proxy",)),
        ("GET /exec/a/b/c", "create", ("proxy",)),
        ("GET /%65xec/a/b/c", "create", ("proxy",)),
        ("GET /attach/a/b/c", "create", ("proxy",)),
        ("GET /portForward/a/b", "create", ("proxy",)),
        ("GET /metrics", "get", ("metrics",)),
        ("GET /metrics/cadvisor", "get", ("metrics",)),
        ("GET /metrics/resource", "get", ("metrics",)),
        ("GET /stats/summary", "get", ("stats",)),
        ("GET /pods/", "get", ("pods", "proxy")),
        ("DELETE /anything", "delete", ("proxy",)),
    ],
)
def test_each_path_takes_a_kubelets_right(request_line, verb, subresources):
    assert parse(request_line).right == Right(verb, subresources)


@pytest.mark.parametrize(
    ("request_line", "subresource", "query"),
    [
        (
            "GET /containerLogs/ns/pod/c?follow=true&tailLines=0&container=other"
            "&insecureSkipTLSVerifyBackend=true",
            "log",
            "container=c&follow=true&tailLines=0",
        ),
        (
            "POST /exec/ns/pod/c?command=sh&command=&command=a%26b&input=1&error=0&tty=1",
            "exec",
            "container=c&stdin=true&tty=true&command=sh&command=&command=a%26b",
        ),
        ("POST /attach/ns/pod/c?output=1&command=sh", "attach", "container=c&stdout=true"),
        ("GET /portForward/ns/pod?port=80,81&port=82", "portforward", "ports=80%2C81%2C82"),
        ("POST /portForward/ns/pod", "portforward", ""),
    ],
)
def test_only_known_options_reach_the_provider(request_line, subresource, query):
    call = parse(request_line).pod_call()
    assert call == PodCall("ns", "pod", subresource, call.query)
    assert urlencode(call.query) == query


@pytest.mark.parametrize(
    "path", ["a/../c", "a/b%2Fexec/c", "a/b/c/d", "a/b", "a//c", "a/b%3Fx/c", "a/b%0A/c", "A/b/c"]
)
def test_a_path_that_names_no_pod_is_not_found(path):
    with pytest.raises(Refusal) as raised:
        parse(f"GET /containerLogs/{path}").pod_call()
    assert raised.value.status == 404


def test_a_cheaper_right_never_leads_to_a_pod():
    assert parse("GET /metrics/../exec/a/b/c").pod_call() is None


@seed(1)
@settings(database=None, deadline=None)
@given(st.lists(st.binary(), min_size=1))
def test_a_command_of_any_bytes_arrives_unchanged(command):
    query = "&".join(f"command={quote_from_bytes(word)}" for word in command)
    call = parse(f"POST /exec/a/b/c?{query}").pod_call()
    assert [word.encode(routes.QUERY_ENCODING) for _, word in call.query[1:]] == command


def test_no_credential_crosses_to_the_provider():
    offered = [
        (b"authorization", b"Bearer x"),
        (b"impersonate-user", b"root"),
        (b"connection", b"Upgrade, Authorization"),
        (b"upgrade", b"websocket"),
        (b"x-stream-protocol-version", b"v4"),
        (b"x-stream-protocol-version", b"v3"),
        (b"sec-websocket-protocol", b"base64url.bearer.authorization.k8s.io.eA, v4"),
    ]
    assert upgrade_headers(offered) == [
        (b"connection", b"Upgrade"),
        *offered[3:6],
        (b"sec-websocket-protocol", b"v4"),
    ]


@pytest.mark.parametrize("offers", [b"v4,", b", v4", b",,v4, ,"])
def test_an_empty_protocol_offer_is_dropped(offers):
    name = b"sec-websocket-protocol"
    assert dict(upgrade_headers([(name, offers)]))[name] == b"v4"


@pytest.mark.parametrize(
    ("options", "log"),
    [
        ("follow=true", b"runs nothing\n"),
        ("tailLines=1", b"runs nothing\n"),
        ("tailLines=0", b""),
        ("limitBytes=4", b"runs"),
        ("limitBytes=many", b"runs nothing\n"),
    ],
)
def test_a_placeholders_log_obeys_the_options(options, log):
    call = parse(f"GET /containerLogs/a/b/c?{options}").pod_call()
    assert one_line_log("runs nothing", call.query) == log
