"""Which keys of the link are kept."""

from dataclasses import replace

import pytest

from vk.gateway.keys import are_a_pair, files_of, keys_in
from vk.link import generate_keys

ONE, OTHER = generate_keys()
STRANGER, _ = generate_keys()


def test_keys_that_pin_each_other_are_a_pair():
    assert are_a_pair(ONE, OTHER) and are_a_pair(OTHER, ONE)


@pytest.mark.parametrize(
    "other",
    [
        ONE,
        STRANGER,
        replace(STRANGER, peer_certificate=ONE.certificate),
        replace(OTHER, peer_certificate=STRANGER.certificate),
        replace(OTHER, key=STRANGER.key),
        replace(OTHER, certificate=OTHER.certificate[:100]),
        keys_in(files_of(None)),
        keys_in(files_of({"data": None})),
    ],
    ids=["same", "stranger", "unpinned", "pins-another", "wrong-key", "cut", "deleted", "empty"],
)
def test_any_other_keys_are_not(other):
    assert not are_a_pair(ONE, other) and not are_a_pair(other, ONE)
