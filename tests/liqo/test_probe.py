"""Reading an API server's answer about a kubelet."""

import json

import pytest

from vk.diagnose.probe import Outcome, outcome_of
from vk.kube.errors import ApiError

DIAL = 'Get "https://10.42.1.14:10250/containerLogs/a/b/c": '


def status(reason, message):
    return json.dumps({"reason": reason, "message": message})


@pytest.mark.parametrize(
    ("code", "body", "outcome"),
    [
        (404, "404 page not found", Outcome.ANSWERED),  # A virtual kubelet with no /healthz.
        (404, status("NotFound", 'pods "b" not found'), Outcome.NOT_ASKED),
        (401, "Unauthorized", Outcome.REFUSED),
        (401, status("Unauthorized", "Unauthorized"), Outcome.NOT_ASKED),
        (403, status("Forbidden", 'nodes "n" is forbidden'), Outcome.NOT_ASKED),
        (502, "<html>Bad Gateway</html>", Outcome.NOT_ASKED),
        (
            500,
            status("", DIAL + "x509: certificate signed by unknown authority"),
            Outcome.UNTRUSTED,
        ),
        (500, status("", DIAL + "EOF"), Outcome.SILENT),
    ],
)
def test_only_the_kubelets_own_answer_counts_as_reaching_it(code, body, outcome):
    assert outcome_of(ApiError("consumer", code, body.encode())) is outcome
