"""A peering's claims, as a user makes them and as the provider holds them."""

import json
from contextlib import contextmanager

from tests.e2e.workloads.support import Side, mounted
from tests.lab import unique, wait_for
from tests.lab.api import ApiError
from tests.lab.manifests import resource

CLAIM, VOLUME = "pvc", "pv"


def claim_spec(storage_class, size="1Gi", **fields):
    spec = {"accessModes": ["ReadWriteOnce"], "resources": {"requests": {"storage": size}}}
    return spec | ({"storageClassName": storage_class} if storage_class else {}) | fields


def claim(name, storage_class=None, metadata=None, **spec):
    made = resource("v1", "PersistentVolumeClaim", name, spec=claim_spec(storage_class, **spec))
    made["metadata"] |= metadata or {}
    return made


def using(name):
    """Keywords for a pod that has the claim at /data."""
    return mounted(data={"persistentVolumeClaim": {"claimName": name}})


@contextmanager
def volumes_refused(consumer, storage_class):
    """The consumer refuses new volumes of that class, so each claim stops half provisioned."""
    group, name = "admissionregistration.k8s.io/v1", unique("no-volumes")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"]}
    other_class = f"object.spec.?storageClassName.orValue('') != '{storage_class}'"
    spec = {
        "matchConstraints": {"resourceRules": [rule | {"resources": ["persistentvolumes"]}]},
        "validations": [{"expression": other_class, "message": "no volumes today"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}
    trial = {"accessModes": ["ReadWriteOnce"], "capacity": {"storage": "1"}}
    trial |= {"storageClassName": storage_class, "csi": {"driver": "any", "volumeHandle": "a"}}

    def is_refused():
        volume = resource("v1", "PersistentVolume", name, spec=trial)
        try:
            consumer.request("POST", "/api/v1/persistentvolumes?dryRun=All", volume)
        except ApiError as error:
            return "no volumes today" in str(error)
        return False

    consumer.apply(
        resource(group, "ValidatingAdmissionPolicy", name, spec=spec),
        resource(group, "ValidatingAdmissionPolicyBinding", name, spec=binding),
    )
    try:
        wait_for(is_refused)
        yield
    finally:
        for kind in ("validatingadmissionpolicybinding", "validatingadmissionpolicy"):
            consumer.delete(kind, name)


class Disks(Side):
    """The offloaded namespace of a Peering or an Installed. A claim's first pod has its name."""

    def __init__(self, peering):
        super().__init__(peering.consumer, peering.namespace, peering.name)
        self.peering = peering
        self.remote = Side(peering.provider, peering.remote_namespace)

    def ask(self, name, script=None, **keywords):
        """Create a claim of vk's class, and a pod that mounts it."""
        self.api.create(claim(name, self.runtime_class, **keywords), self.namespace)
        self.start(name, script, **using(name))

    def fill(self, *names):
        """Make claims that hold their own names and have no pod. Returns the provider's names."""
        for name in names:
            self.api.create(claim(name, self.runtime_class), self.namespace)
            self.start(name, f"echo {name} >/data/file", idle=False, **using(name))
        for name in names:
            self.phase(name, "Succeeded")
            self.delete(name)
        for name in names:
            self.gone(name)
            self.remote.gone(name)
        return [self.their_name(name) for name in names]

    def read(self, *names):
        """What a new pod finds in these claims."""
        volumes = {
            f"v{n}": {"persistentVolumeClaim": {"claimName": c}} for n, c in enumerate(names)
        }
        script = "".join(f"cat /{each}/file 2>/dev/null || echo empty\n" for each in volumes)
        self.start("reader", script, idle=False, **mounted(**volumes))
        self.phase("reader", "Succeeded")
        found = wait_for(lambda: self.logs("reader")).split()
        self.delete("reader")
        self.gone("reader")
        self.remote.gone("reader")
        return found

    def volume(self, name):
        return wait_for(lambda: self.get(self.get(name, CLAIM)["spec"]["volumeName"], VOLUME))

    def their_name(self, name):
        return self.volume(name)["spec"]["csi"]["volumeHandle"].partition("/")[2]

    def theirs(self):
        """The names of the provider's claims that are not being deleted."""
        found = self.remote.api.list(CLAIM, self.remote.namespace)
        return {c["metadata"]["name"] for c in found if "deletionTimestamp" not in c["metadata"]}

    def retain(self, name):
        """Returns the volume's name."""
        volume = self.volume(name)["metadata"]["name"]
        self.patch(volume, {"spec": {"persistentVolumeReclaimPolicy": "Retain"}}, VOLUME)
        return volume

    def held(self, name, reason, *words):
        self.event(name, reason, *words)
        wait_for(lambda: self.get(name)["status"]["reason"] == reason)
        assert not self.remote.find(name)

    def left_over(self):
        """The reason for each claim that `vk status` lists."""
        shown = self.api.lab.run("vk", "status", self.runtime_class, "--output=json").stdout
        listed = json.loads(shown)["peerings"][0]["volumes"]["leftOver"]
        return {each["claim"].partition("/")[2]: each["reason"] for each in listed}
