"""A `vk invite` that fails, at whichever step, leaves the guest as it was."""

import shutil
import signal
from contextlib import contextmanager

import pytest

from tests.e2e.invitations.support import Invited, refusal_of
from tests.e2e.peering.support import refusal
from tests.lab import unique, wait_for
from tests.lab.manifests import resource

pytestmark = pytest.mark.timeout(900)
ADMISSION = "admissionregistration.k8s.io/v1"
KINDS = (
    *("namespace", "role", "rolebinding", "clusterrole", "clusterrolebinding", "serviceaccount"),
    *("resourcequota", "limitrange", "networkpolicy", "configmap", "secret", "deployment"),
    *("validatingadmissionpolicy", "validatingadmissionpolicybinding"),
)


def state(edge):
    """The file, and all that the provider holds for the guest. A credential shows as its UID."""
    found = {"file": edge.file.exists() and edge.file.read_text()}
    for kind in KINDS:
        for each in edge.provider.list(kind):
            metadata = each.pop("metadata")
            labels = metadata.get("labels", {})
            if edge.guest in (labels.get("vk/peering"), labels.get("name")):
                each.pop("status", None)
                annotations = metadata.get("annotations") if kind != "deployment" else None
                uid = metadata["uid"] if kind in ("serviceaccount", "namespace") else None
                place = kind, metadata.get("namespace"), metadata["name"]
                found[place] = each, labels, annotations, uid
    return found


@contextmanager
def refusing(edge, plural, operation, expression="false"):
    """In the block, the provider's admission refuses that request in the guest's namespaces."""
    name, provider = unique("refusing"), edge.provider
    probe = resource("v1", "ServiceAccount", name)
    rule = {"apiGroups": ["*"], "apiVersions": ["*"]}
    rules = [
        rule | {"resources": [plural], "operations": [operation]},
        rule
        | {"resources": ["serviceaccounts"], "operations": ["CREATE"], "resourceNames": [name]},
    ]
    guests = f"request.namespace.contains('{edge.guest}')"
    allowed = f"request.name != '{name}' && (!{guests} || {expression})"
    policy = {
        "matchConstraints": {"resourceRules": rules},
        "validations": [{"expression": allowed, "message": "not today"}],
    }
    binding = {"policyName": name, "validationActions": ["Deny"]}

    def refused():
        path = provider.path("serviceaccount", None, "default") + "?dryRun=All"
        return refusal_of(provider.request, "POST", path, probe)

    provider.apply(resource(ADMISSION, "ValidatingAdmissionPolicy", name, spec=policy))
    provider.apply(resource(ADMISSION, "ValidatingAdmissionPolicyBinding", name, spec=binding))
    try:
        wait_for(refused)
        yield
    finally:
        provider.delete("validatingadmissionpolicybinding", name)
        provider.delete("validatingadmissionpolicy", name)
        wait_for(lambda: not refused())


def test_a_failed_helm_upgrade_leaves_the_terms_and_the_file(lab):
    with Invited(lab) as edge:
        edge.invite("--quota=cpu=1")
        before = state(edge)
        for flags, message in (
            (["--quota=count/secret=1"], "counts no such kind"),
            (["--quota=gold.storageclass.storage.k8s.io/requests.storage=1Gi"], "no StorageClass"),
            ([f"--output={edge.file}/below"], "cannot write"),
        ):
            assert message in refusal(edge.invite(*flags, check=False))
        with refusing(edge, "resourcequotas", "UPDATE"):
            failed = edge.invite("--quota=cpu=2", "--pod-security=restricted", check=False)
        assert "not today" in refusal(failed)
        assert state(edge) == before
        assert edge.with_the_file().get("configmap", f"vk-{edge.guest}-invitation", edge.release)


@pytest.mark.soak
def test_a_failed_first_invitation_leaves_nothing(lab):
    with Invited(lab) as edge:
        with refusing(edge, "serviceaccounts/token", "CREATE"):
            assert "not today" in refusal(edge.invite("--volumes", check=False))
        assert state(edge) == {"file": False} and edge.guest not in edge.listed()


@pytest.mark.soak
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupted_command_puts_the_terms_back(lab, provider, number):
    with Invited(lab) as edge:
        edge.invite("--quota=cpu=1")
        before = state(edge)
        flags = [f"--offload={edge.namespace}", f"--image={edge.image}", f"--values={edge.values}"]
        flags += ["--remote-context=provider", "--network", "--reissue", f"--output={edge.file}"]
        with lab.popen("vk", "invite", edge.guest, *flags) as command:
            wait_for(lambda: provider.list("deployment", edge.release), timeout=200)
            command.send_signal(number)
            assert command.wait(200) != 0
        assert state(edge) == before


@pytest.mark.soak
def test_a_guest_that_has_accepted_keeps_its_credentials_through_each_failure(lab, tmp_path):
    with Invited(lab, "--network") as edge:
        edge.invite("--network")
        edge.peer()
        before, guest = state(edge), edge.with_its_token()
        only_new = f"object.metadata.name != 'vk-{edge.guest}'"
        for step in (
            ("networkpolicies", "CREATE"),
            ("serviceaccounts/token", "CREATE"),
            ("secrets", "DELETE", f"request.name != 'vk-{edge.guest}-token'"),
            ("serviceaccounts", "CREATE", only_new),
        ):
            with refusing(edge, *step):
                failed = edge.invite("--reissue", "--offload=more", "--quota=cpu=1", check=False)
            assert "not today" in refusal(failed) and "put back" not in failed.stderr
            assert state(edge) == before, step
        assert guest.list("pod", edge.remote_namespace) == []
        edge.run_pod("after")

        earlier = shutil.copy(edge.file, tmp_path)
        edge.consumer.delete("pod", "after", edge.namespace)
        edge.provider.wait_gone("pod", "after", edge.remote_namespace)
        edge.invite("--network", "--reissue")
        wait_for(lambda: "Unauthorized" in refusal_of(guest.list, "pod", edge.remote_namespace))
        assert "replaced it" in refusal(edge.peer(f"--invitation={earlier}", check=False))
        edge.peer()
