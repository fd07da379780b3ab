import pytest

from vk.errors import VkError
from vk.gateway.dns import ResolvConf, read_resolv_conf


@pytest.mark.parametrize(
    ("search", "domain"),
    [
        ("vk.svc.cluster.local svc.cluster.local cluster.local svc.corp.example", "cluster.local"),
        ("svc.svc.k8s.example svc.k8s.example k8s.example", "k8s.example"),
        ("svc.K8s.example.", "k8s.example"),
    ],
)
def test_the_cluster_domain_comes_from_the_search_path(tmp_path, search, domain):
    file = tmp_path / "resolv.conf"
    file.write_text(
        f"# nameserver 192.0.2.1\nsearch {search}\nnameserver 10.43.0.10\n"
        "nameserver\tfd43::a # second\nnameserver nonsense\nnameserver\noptions ndots:5\n"
    )
    assert read_resolv_conf(str(file)) == ResolvConf(("10.43.0.10", "fd43::a"), domain)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (None, "cannot read"),
        ("search svc.cluster.local\n", "names no nameserver"),
        ("nameserver 192.0.2.1\nsearch example.test\n", "no entry svc.DOMAIN"),
    ],
)
def test_a_file_that_no_kubelet_wrote_is_explained(tmp_path, text, cause):
    file = tmp_path / "resolv.conf"
    if text:
        file.write_text(text)
    with pytest.raises(VkError, match=f"{cause}.*dnsPolicy ClusterFirst"):
        read_resolv_conf(str(file))
