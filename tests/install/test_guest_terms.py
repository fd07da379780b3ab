"""A guest's quota, what --allow grants, and the provider's own addresses."""

import ipaddress
import random

import pytest

from tests.install.rendering import template
from vk.errors import VkError
from vk.install import changes, guest_quota, guest_ranges, guest_terms, invite_plan
from vk.install.guest_quota import Contents, parse_quota

FAST = "fast.storageclass.storage.k8s.io"


def pod(name="a", phase="Running", resources=None, env=(), **spec):
    container = {"name": "main", "resources": resources or {}, "env": list(env)}
    metadata = {"namespace": "ci", "name": name}
    return {
        "metadata": metadata,
        "spec": {"containers": [container], **spec},
        "status": {"phase": phase},
    }


def claim(name="a", size="1Gi", storage_class="standard", labels=None):
    spec = {"storageClassName": storage_class, "resources": {"requests": {"storage": size}}}
    spec["accessModes"] = ["ReadWriteOnce"]
    return {"metadata": {"namespace": "ci", "name": name, "labels": labels}, "spec": spec}


@pytest.mark.parametrize(
    ("given", "key"),
    [
        *((each, each) for each in ("cpu", "limits.memory", "count/secrets", "hugepages-2Mi")),
        *((each, each) for each in ("requests.storage", f"{FAST}/requests.storage")),
        ("nvidia.com/gpu", "requests.nvidia.com/gpu"),
        ("limits.nvidia.com/gpu", "requests.nvidia.com/gpu"),
        ("request.nvidia.com/gpu", "requests.nvidia.com/gpu"),
        ("rdma/hca", "requests.rdma/hca"),
        ("limits.smarter-devices/fuse", "requests.smarter-devices/fuse"),
        ("limits.hugepages-1Gi", "requests.hugepages-1Gi"),
        ("limits.count/pods", "count/pods"),
        ("storage", "requests.storage"),
    ],
)
def test_a_quota_gets_the_name_that_kubernetes_honours(given, key):
    assert parse_quota([f"{given}=2"]) == {key: "2"}


@pytest.mark.parametrize(
    "item",
    [
        *("cpu", "cpu=", "cpu=lots", "cpu=-1", "cpus=1", "a b/c=1", "=1", "cpu=1n", "cpu=1e99"),
        *("limits.storage=1", "limits.pods=1", "counts/pods=1", "hugepages-big=1", "memory=512m"),
        *("pods=1.5", "nvidia.com/gpu=500m", "kubernetes.io/gpu=1", "limits.limits.a.b/c=1"),
        *(f"{FAST}/storage=1", "fast.storageclasses.storage.k8s.io/requests.storage=1"),
    ],
)
def test_a_quota_that_would_limit_nothing_is_refused(item):
    with pytest.raises(VkError, match="Write it like"):
        parse_quota([item])


def test_two_spellings_of_one_limit_must_agree():
    with pytest.raises(VkError, match="both 1 and 2"):
        parse_quota(["nvidia.com/gpu=1", "limits.nvidia.com/gpu=2"])


@pytest.mark.parametrize(
    ("key", "message"),
    [
        ("count/jobs", "like count/jobs.batch"),
        ("count/nodes", "no such kind"),
        ("count/events", "no such kind"),
        ("slow.storageclass.storage.k8s.io/requests.storage", "It has: fast"),
    ],
)
def test_a_quota_on_what_the_provider_cannot_count_is_refused(key, message):
    kinds = ("pods", "events", "jobs.batch")
    good = ["count/jobs.batch", f"{FAST}/persistentvolumeclaims", "requests.a.b/gpus"]
    (warning,) = guest_quota.check_names(good, kinds, ["fast"], ["a.b/gpu"])
    assert "no node has a.b/gpus" in warning
    with pytest.raises(VkError, match=message):
        guest_quota.check_names([key], kinds, ["fast"], [])


@pytest.mark.parametrize(
    ("quota", "implied"),
    [
        ({"pods": "20", "secrets": "9"}, {}),
        ({"pods": "1k"}, {"count/pods": "2000", "count/secrets": "2250"}),
        ({"services": "300"}, {"count/services": "300"}),
        ({"pods": "1k", "count/pods": "100"}, {}),
    ],
)
def test_no_default_undercuts_a_stated_limit(quota, implied):
    assert guest_quota.with_implied(quota) == quota | implied


BUSY = Contents(
    pods=[
        pod(resources={"requests": {"cpu": "1500m"}, "limits": {"cpu": "3"}}),
        pod(phase="Succeeded", resources={"requests": {"cpu": "9"}}),
    ],
    claims=[claim(size="600Gi"), claim(size="200Gi", storage_class="fast")],
    counts={"secrets": 1000, "configmaps": 10},
)


def test_no_new_limit_is_below_what_is_in_use():
    quota = {"cpu": "1", "limits.cpu": "1", "pods": "1", f"{FAST}/requests.storage": "1Gi"}
    assert guest_quota.raised(quota, BUSY, {}) == {
        "count/secrets": "1250",
        "requests.storage": "1000Gi",
        "cpu": "1500m",
        "limits.cpu": "3",
        f"{FAST}/requests.storage": "200Gi",
    }


def test_using_more_never_raises_a_limit_that_is_in_force():
    present = {"count/secrets": "1000", "requests.storage": "500Gi", "cpu": "1"}
    assert guest_quota.raised({"cpu": "1"}, BUSY, present) == {"count/secrets": "1000"}
    slow = [
        pod(terminationGracePeriodSeconds=9000, resources={"limits": {"ephemeral-storage": "1Ti"}})
    ]
    first = guest_terms.with_ceilings({}, slow, {})
    assert first == {"gracePeriodSeconds": 9000, "ephemeralStorage": "1Ti"}
    usual = guest_terms.with_ceilings({}, [], {})
    assert usual == {"gracePeriodSeconds": 3600, "ephemeralStorage": "20Gi"}
    assert guest_terms.with_ceilings({}, slow, usual) == usual


def test_the_disk_limit_covers_empty_dirs_and_the_providers_own_pods():
    folders = [
        {"sizeLimit": "60Gi"},
        {"sizeLimit": "40Gi"},
        {"sizeLimit": "1Ti", "medium": "Memory"},
        {},
    ]
    scratch = pod(volumes=[{"emptyDir": each} for each in folders])
    assert guest_terms.with_ceilings({}, [scratch], {})["ephemeralStorage"] == "100Gi"
    large = {"requests": {"ephemeral-storage": "50Gi"}}
    database = pod(terminationGracePeriodSeconds=9000, resources=large)
    ceilings = guest_terms.with_ceilings({}, [], {}, [database])
    assert ceilings == {"gracePeriodSeconds": 3600, "ephemeralStorage": "50Gi"}


def test_an_upgrade_prints_every_default_limit_and_the_gateways_too():
    old = {"offload": ["ci"], "network": True, "invitation": {"enabled": True}}
    new = old | {"invitation": {"enabled": True, "allow": {}}}
    said = str(changes.between(*(invite_plan.settings("acme", each, None) for each in (old, new))))
    limits = [*guest_quota.defaults().items(), *guest_quota.defaults("release").items()]
    assert [name for name, amount in limits if f"{name}={amount}" not in said] == []


GRANTED = [
    *("toleration=team=ml:NoSchedule", "priority-class=low", "runtime-class=nvidia", "volume=nfs"),
    *("storage-class=fast", "namespace=models", "scheduler=batch", "finalizer=a.b/c"),
    *("egress=10.8.0.0/16", "egress=10.9.0.5/32:443", "egress=[fd00::5/128]:443"),
    *("grace-period=7200", "ephemeral-storage=100Gi"),
]


def test_what_is_allowed_fits_the_chart_and_is_shown_as_it_can_be_given():
    allow = guest_terms.parse_allow(GRANTED)
    assert set(guest_terms.as_flags(allow).values()) == {f"--allow={each}" for each in GRANTED}
    assert allow.keys() == guest_terms.defaults().keys()
    assert guest_terms.parse_allow(["egress=10.9.0.5:443"])["egress"] == allow["egress"][1:2]
    assert template(side="provider", invitation={"enabled": True, "allow": allow}).returncode == 0


@pytest.mark.parametrize(
    "item",
    [
        *("nfs", "volume=", "volumes=nfs", "volume=hostPath", "volume=ephemeral", "toleration=*"),
        *("toleration=a,b", "toleration=a:Never", "priority-class=system-node-critical"),
        *("runtime-class=a'b", "scheduler=a b", "namespace=A", "grace-period=0", "grace-period=1h"),
        *(
            "egress=10.1.2.3/8",
            "egress=db.example:443",
            "egress=10.0.0.1:70000",
            "egress=fe80::1%a",
        ),
        *("ephemeral-storage=5", "ephemeral-storage=1e9Gi", "grace-period=999999999"),
    ],
)
def test_a_mistyped_grant_is_refused(item):
    with pytest.raises(VkError):
        guest_terms.parse_allow([item])


def test_the_admin_is_told_which_grants_running_work_would_need():
    def api(host, port):
        names = ("KUBERNETES_SERVICE_HOST", "KUBERNETES_SERVICE_PORT")
        return [{"name": n, "value": v} for n, v in zip(names, (host, port), strict=True)]

    usual = {"key": "node.kubernetes.io/not-ready", "operator": "Exists", "effect": "NoExecute"}
    pods = [
        pod("plain", env=api("10.99.1.1", "6443"), tolerations=[usual]),
        pod("granted", runtimeClassName="nvidia", volumes=[{"name": "a", "nfs": {}}]),
        pod("done", phase="Succeeded", runtimeClassName="kata"),
        pod("far", env=api("10.99.1.1", "443"), tolerations=[{"key": "gpu", "operator": "Exists"}]),
    ]
    found = {"ranges": [], "defaultStorageClasses": ["standard"]}
    terms = {"allow": guest_terms.parse_allow(GRANTED), "provider": found, "denyEgress": []}
    assert guest_terms.lacking(terms, pods, [claim(), claim("cold", storage_class="slow")]) == [
        "ci/far would need --allow egress=10.99.1.1:443 to work as before",
        "ci/cold would need --allow storage-class=slow to work as before",
        "ci/far would need --allow toleration=gpu to work as before",
    ]


def test_an_upgrade_keeps_writable_only_recovered_data_and_what_is_mounted_writable():
    shared = {"vk/shared": "true"}
    claims = [claim(name, labels=shared) for name in ("written", "read", "unused")]
    claims += [claim("recovered", labels=shared | {"vk/claim-of": "x"}), claim("private")]
    mounts = [("written", False), ("read", True), ("private", False)]
    volumes = [{"persistentVolumeClaim": {"claimName": n, "readOnly": r}} for n, r in mounts]
    kept = guest_terms.written_to(claims, [pod(volumes=volumes)])
    assert [each["metadata"]["name"] for each in kept] == ["written", "recovered"]
    read, unused, upgrade = guest_terms.shared_claim_warnings(claims, kept)
    assert "ci/read is read-only" in read and "ci/unused is read-only" in unused
    assert "until it upgrades" in upgrade
    assert guest_terms.shared_claim_warnings([claim("private")], []) == []


def test_the_providers_ranges_cover_its_nodes_pods_and_services():
    addresses = [{"address": each} for each in ("node-1", "10.0.0.4", "203.0.113.4")]
    node = {"spec": {"podCIDRs": ["2001:db8:1::/64"]}, "status": {"addresses": addresses}}
    ranges = guest_ranges.of_provider(
        [node], ["34.118.224.0/20"], ["10.0.0.5"], ["10.42.3.9", "11.0.1.9"]
    )
    assert ranges == [
        *("10.0.0.4/31", "10.42.0.0/16", "11.0.1.0/24", "34.118.224.0/20", "203.0.113.4/32"),
        "2001:db8:1::/64",
    ]


def test_too_many_ranges_are_widened_and_none_is_dropped():
    chance = random.Random(1)
    servers = [ipaddress.IPv4Address(0x0B000000 + chance.getrandbits(20)) for _ in range(1000)]
    ranges = guest_ranges.of_provider([], [], map(str, servers), [])
    assert len(ranges) <= guest_ranges.MAX_RANGES
    networks = list(map(ipaddress.ip_network, ranges))
    assert all(any(server in each for each in networks) for server in servers)
