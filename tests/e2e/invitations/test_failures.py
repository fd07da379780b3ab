"""A `vk invite` that fails, at whichever step, leaves the guest as it was."""

import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from tests.e2e.invitations.support import Invited, refusal_of, request_token
from tests.e2e.peering.support import acting_as, refusal
from tests.lab import unique, wait_for
from tests.lab.manifests import resource

pytestmark = pytest.mark.timeout(900)
ADMISSION = "admissionregistration.k8s.io/v1"
# True for the token requests of the kubelet and the agent.
BOUND = "object.spec.boundObjectRef != null"
KINDS = (
    *("namespace", "role", "rolebinding", "clusterrole", "clusterrolebinding", "serviceaccount"),
    *("resourcequota", "limitrange", "networkpolicy", "configmap", "secret", "deployment"),
    *("validatingadmissionpolicy", "validatingadmissionpolicybinding"),
)


def state(edge):
    """The file, and what the provider holds for the guest. A credential shows as its UID.

    Helm's revisions are left out, as a rollback adds one, and so are the agent's reports.
    """
    found = {"file": edge.file.exists() and edge.file.read_text()}
    for kind in KINDS:
        for each in edge.provider.list(kind):
            metadata = each.pop("metadata")
            labels = metadata.get("labels", {})
            is_report = metadata["name"].endswith(("-status", "-usage"))
            if labels.get("vk/peering") == edge.guest and not is_report:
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


@pytest.mark.soak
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
        with refusing(
            edge, "configmaps", "UPDATE", "!object.?data.?terms.orValue('').contains('more')"
        ):
            failed = edge.invite(
                "--quota=cpu=2", "--pod-security=restricted", "--offload=more", check=False
            )
        assert "not today" in refusal(failed)
        wait_for(lambda: same(edge, before))
        check_what_an_open_file_can_do(edge)


def same(edge, before):
    assert state(edge) == before
    return True


def check_what_an_open_file_can_do(edge):
    """Its token reads the terms and accepts once, and only who accepts gets a credential."""
    file, home, account = edge.with_the_file(), edge.release, f"vk-{edge.guest}"
    name = f"{account}-accepted"
    assert file.get("configmap", f"{account}-invitation", home)
    secret = resource("v1", "Secret", name)
    lasting = {"name": name, "annotations": {"kubernetes.io/service-account.name": account}}
    for refused in (
        resource("v1", "Secret", "other"),
        secret | {"metadata": lasting, "type": "kubernetes.io/service-account-token"},
        secret | {"metadata": {"name": name, "finalizers": ["example.com/never"]}},
        secret | {"stringData": {"key": "value"}},
    ):
        assert "is forbidden" in refusal_of(file.create, refused, home)
    assert "gave 403" in refusal_of(file.list, "pod", edge.remote_namespace)
    assert "gave 403" in refusal_of(request_token, file, account, home)

    uid = file.create(secret, home)["metadata"]["uid"]
    for call, *arguments in (
        (file.create, secret, home),
        (file.get, "secret", name, home),
        (file.delete, "secret", name, home),
        (file.patch, "secret", name, {}, home),
        (request_token, file, account, home, {"name": name}),
        (request_token, file, account, home, {"name": name, "uid": "guessed"}),
    ):
        said = refusal_of(call, *arguments)
        assert said and uid not in said
    token = request_token(file, account, home, {"name": name, "uid": uid})
    assert acting_as(edge.provider, token=token).list("pod", edge.remote_namespace) == []
    assert edge.listed()[edge.guest]["state"] == "Accepted"


@pytest.mark.soak
def test_a_failed_first_invitation_leaves_nothing(lab):
    with Invited(lab) as edge:
        with refusing(edge, "serviceaccounts/token", "CREATE", BOUND):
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
            gateway = f"vk-{edge.guest}-gateway"
            wait_for(lambda: provider.get("deployment", gateway, edge.release), timeout=200)
            command.send_signal(number)
            assert command.wait(200) != 0
        wait_for(lambda: same(edge, before))


@pytest.mark.soak
def test_a_guest_that_has_accepted_keeps_its_credentials_through_each_failure(lab, tmp_path):
    with Invited(lab, "--network") as edge:
        edge.invite("--network")
        edge.peer()
        assert "needs no new file" in edge.invite("--network").stdout
        assert "used already" in refusal(edge.peer(name=unique("stranger"), check=False))
        before, guest = state(edge), edge.with_its_token()
        only_new = f"object.metadata.name != 'vk-{edge.guest}'"
        for step in (
            ("serviceaccounts/token", "CREATE", BOUND),
            ("secrets", "DELETE", f"request.name != 'vk-{edge.guest}-accepted'"),
            ("serviceaccounts", "CREATE", only_new),
        ):
            with refusing(edge, *step):
                failed = edge.invite("--network", "--reissue", "--offload=more", check=False)
            assert "not today" in refusal(failed) and "put back" not in failed.stderr
            wait_for(lambda: same(edge, before))
        assert guest.list("pod", edge.remote_namespace) == []
        edge.run_pod("after")

        earlier = shutil.copy(edge.file, tmp_path)
        copy = edge.copy_uid("after")
        edge.invite("--network", "--reissue")
        wait_for(lambda: "Unauthorized" in refusal_of(guest.list, "pod", edge.remote_namespace))
        assert "replaced it" in refusal(edge.peer(f"--invitation={earlier}", check=False))
        edge.peer()
        edge.run_pod("rejoined")
        assert edge.copy_uid("after") == copy


@pytest.mark.soak
def test_a_file_stops_working_when_it_is_replaced_or_expires(lab, tmp_path):
    with Invited(lab) as edge:
        edge.invite()
        earlier = shutil.copy(edge.file, tmp_path)
        edge.peer("--dry-run")
        edge.invite("--expires=5s")
        assert "replaced it" in refusal(edge.peer(f"--invitation={earlier}", check=False))
        terms = f"/api/v1/namespaces/{edge.release}/configmaps/vk-{edge.guest}-invitation"
        wait_for(lambda: "Unauthorized" in refusal_of(edge.with_the_file().request, "GET", terms))
        assert edge.listed()[edge.guest]["state"] == "Expired"
        assert "expired at" in refusal(edge.peer(check=False))


@pytest.mark.soak
def test_of_two_commands_at_once_the_last_to_succeed_sets_the_terms_and_the_file(lab, provider):
    with Invited(lab) as edge, ThreadPoolExecutor() as pool:
        edge.invite()

        def invite(cpu):
            output = f"--output={edge.file}.{cpu}"
            return edge.invite(f"--quota=cpu={cpu}", output, check=False).returncode == 0

        succeeded = dict(zip("12", pool.map(invite, "12"), strict=True))
        quota = provider.get("resourcequota", f"vk-{edge.guest}", edge.remote_namespace)
        cpu = quota["spec"]["hard"]["cpu"]
        assert succeeded[cpu]
        edge.peer(f"--invitation={edge.file}.{cpu}", "--dry-run")
