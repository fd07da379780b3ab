"""The file that `vk peer --request` writes."""

import msgspec
import pytest

from tests.gateway.link.test_pairing import offer, token
from vk.errors import VkError
from vk.install import join_request
from vk.install.join_request import Request
from vk.peering.config import Options


def written(path, **fields):
    made = offer(**fields)
    request = Request(made.expires, made, ["ci", "ml"], network=True, volumes=False)
    with join_request.writing(path) as write:
        write(request)
    return request


def test_a_request_is_read_back_whole_and_only_by_its_owner(tmp_path):
    request = written(path := tmp_path / "request.json")
    assert join_request.read(path) == request
    assert path.stat().st_mode & 0o777 == 0o600


def test_a_damaged_request_is_named_so_without_its_secrets(tmp_path):
    request = written(path := tmp_path / "request.json")
    path.write_text(path.read_text().replace('"ml"', '"kube-system"'))
    with pytest.raises(VkError, match="is damaged") as error:
        join_request.read(path)
    assert request.offer.token not in str(error.value)


def test_keys_that_do_not_belong_together_are_refused(tmp_path):
    written(path := tmp_path / "request.json", key=offer().key)
    with pytest.raises(VkError, match="unusable keys"):
        join_request.read(path)


async def test_an_expired_request_says_when_it_expired():
    with pytest.raises(VkError, match="expired at 2001-09-09T01:46:40Z"):
        await join_request.check_open(offer(token=token(1e9)))


def test_the_admin_hears_what_the_terms_leave_out_of_the_request(tmp_path):
    request = written(tmp_path / "request.json")
    assert join_request.not_granted(request, ["ci"], Options()) == [
        "the request also asks for --offload ml --network"
    ]
    enough = msgspec.structs.replace(Options(), network=True)
    assert join_request.not_granted(request, ["ci", "ml", "more"], enough) == []
