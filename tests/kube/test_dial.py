import pytest

from vk.errors import VkError
from vk.kube.dial import proxy_for

PROXY = "http://proxy.example:3128"


@pytest.mark.parametrize(
    ("host", "no_proxy", "direct"),
    [
        ("10.1.2.3", "", False),
        ("10.1.2.3", "*", True),
        ("10.1.2.3", "192.0.2.0/24, 10.0.0.0/8", True),
        ("11.1.2.3", "10.0.0.0/8", False),
        ("10.1.2.3", "10.1.2.3", True),
        ("10.1.2.3", "10.1.2.3:6443", True),
        ("10.1.2.3", "10.1.2.3:443", False),
        ("10.1.2.3", "2.3", False),
        ("[fd00::1]", "10.0.0.0/8,FD00::/8", True),
        ("[fd00::1]", "[fd00::1]:6443", True),
        ("[fd00::6443]", "fd00::6443", True),
        ("api.example.com", "example.com", True),
        ("example.com", "example.com", True),
        ("example.com", ".example.com", False),
        ("api.example.com", "*.example.com", True),
        ("badexample.com", "example.com", False),
        ("localhost", "", True),
        ("127.0.0.1", "", True),
    ],
)
@pytest.mark.parametrize("case", [str.upper, str.lower])
def test_no_proxy_is_read_as_go_reads_it(host, no_proxy, direct, case):
    environ = {case("https_proxy"): PROXY, case("no_proxy"): no_proxy}
    assert proxy_for(f"https://{host}:6443", None, environ) == (None if direct else PROXY)


def test_a_kubeconfigs_own_proxy_overrides_the_environment():
    assert proxy_for("https://10.0.0.1", PROXY, {"NO_PROXY": "*"}) == PROXY


def test_an_unusable_proxy_is_refused_without_its_password():
    with pytest.raises(VkError, match="HTTPS_PROXY is not a proxy that vk can use") as raised:
        proxy_for("https://10.0.0.1", None, {"HTTPS_PROXY": "ftp://me:hunter2@proxy"})
    assert "hunter2" not in str(raised.value)
