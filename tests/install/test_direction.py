"""Which changes of a peering are first tried from a pod."""

import pytest

from vk.install.direction import changes_route

OUTWARD = {"dialFrom": "consumer", "remoteServer": "https://provider"}
INWARD = {"dialFrom": "provider", "server": "https://consumer"}


@pytest.mark.parametrize(
    ("old", "new", "tried"),
    [
        (OUTWARD, INWARD, True),
        (INWARD, OUTWARD, True),
        (INWARD, INWARD | {"server": "https://other"}, True),
        (OUTWARD, OUTWARD | {"remoteServer": "https://other"}, True),
        ({"runOn": "provider"}, OUTWARD, True),
        (INWARD, INWARD | {"network": True}, False),
        (OUTWARD, OUTWARD | {"server": "https://other"}, False),
        ({"runOn": "consumer"}, OUTWARD, False),
        ({}, INWARD, False),
    ],
)
def test_a_new_direction_or_address_is_tried_before_the_old_one_is_given_up(old, new, tried):
    assert changes_route(old, new) is tried
