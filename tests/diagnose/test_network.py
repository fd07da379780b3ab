"""The verdicts on the gateways' status."""

import pytest

from vk.diagnose.network import Gateways, check, summarize
from vk.kube.errors import ApiError
from vk.peering.report import GatewayStatus

LINKED = {"linked": True, "peers": ["x", "y"]}


def answering(*statuses):
    ready = [f"replica-{number}" for number in range(len(statuses))]
    return Gateways("vk-edge", ready, [GatewayStatus(**s) for s in statuses], [])


def silent(code):
    return Gateways("vk-edge", ["a"], [], [ApiError("consumer", code, b"")])


@pytest.mark.parametrize(
    ("gateways", "link", "last", "remedy"),
    [
        (answering(), "down", ("gateway", "broken"), "describe deployment vk-edge-gateway"),
        (silent(403), "unknown", ("gateway", "untried"), ""),
        (silent(503), "unknown", ("gateway", "broken"), "TCP port 443"),
        (answering({}), "down", ("link", "broken"), "--selector vk/gateway=edge"),
        (
            answering({}, {"link_failure": "Forbidden", "link_error": "403"}),
            "down",
            ("link", "broken"),
            "vk peer edge",
        ),
        (answering({"link_failure": "NoGateway"}), "down", ("link", "broken"), "TCP port 10250"),
        (answering(LINKED | {"write_error": "no"}), "up", ("endpoints", "broken"), "rights"),
        (answering(LINKED | {"stale": True}), "up", ("endpoints", "broken"), "rights"),
        (answering(LINKED, {"stale": True}), "up", ("endpoints", "ok"), ""),
    ],
)
def test_the_first_hop_that_is_not_well_is_named_with_its_remedy(gateways, link, last, remedy):
    hop = check("edge", gateways)[-1]
    assert (summarize(gateways).link, (hop.name, hop.result)) == (link, last)
    assert remedy in (hop.remedy or "")
