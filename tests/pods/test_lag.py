import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from vk.copies.lag import SHORTEST_WAIT, may_be_lag, next_wait
from vk.kube.errors import ApiError
from vk.pods.starter import AUTHORIZER_LAG


@pytest.mark.parametrize(
    ("role", "status", "message", "expected"),
    [
        ("consumer", 403, "no relationship found between node 'edge' and this object", True),
        ("consumer", 404, 'pod "web" not found', True),
        ("consumer", 404, 'pods "web" not found', True),
        ("consumer", 404, 'serviceaccounts "pod" not found', False),
        ("consumer", 500, 'pod "web" not found', False),
        ("provider", 403, "forbidden", False),
    ],
)
def test_only_a_refusal_that_a_moment_can_mend_counts_as_lag(role, status, message, expected):
    assert may_be_lag(ApiError(role, status, orjson.dumps({"message": message}))) == expected


@settings(derandomize=True, deadline=None, database=None)
@given(st.floats(0, AUTHORIZER_LAG))
def test_a_lag_delays_a_pod_by_little_more_than_itself_and_takes_few_requests(lag):
    waited, refusals = 0.0, 0
    while waited < lag:
        waited += next_wait(waited)
        refusals += 1
    assert waited <= lag + max(lag / 2, SHORTEST_WAIT)
    assert refusals <= 25
