"""Files that are huge, endless or made to explode, as values and as kubeconfigs."""

import os
import subprocess

import pytest

from vk.errors import VkError
from vk.inputs import documents, files
from vk.install import values
from vk.kube import kubeconfig

READERS = {
    "values": lambda path: values.read([path]),
    "kubeconfig": lambda path: kubeconfig.load("consumer", str(path)),
}


@pytest.fixture(params=READERS)
def read(request):
    return READERS[request.param]


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(files, "PIPE_WAIT", 0.2)
    monkeypatch.setattr(files, "ATTENDED_PIPE_WAIT", 0.2)


def aliases(first, each, levels):
    """YAML in which each anchor's value is `each`, with `@` for an alias of the one before."""
    later = (f"a{n}: &a{n} {each.replace('@', f'*a{n - 1}')}" for n in range(1, levels))
    return "\n".join([f"a0: &a0 {first}", *later])


EXPLOSIVE = {
    "lists of aliases": (aliases("[a]", "[@, @, @, @]", 30), "250,000 keys and values"),
    "merges of aliases": (aliases("{a: b}", "{<<: [@, @, @, @]}", 30), "250,000 keys and values"),
    "aliases of a long text": (aliases("a" * 500_000, "[@, @, @, @]", 6), "MiB with its aliases"),
    "an alias inside itself": ("a: &a [*a]", "250,000 keys and values"),
    "deep through aliases": (aliases("[]", "[@]", 100), "32 levels"),
    "deep brackets": ("a: " + "[" * 500_000, "32 levels"),
    "deep dashes": ("- " * 400_000, "32 levels"),
    "deep JSON": ("[" * 100 + "]" * 100, "32 levels"),
    "JSON too deep to parse": ('{"a":' * 100_000 + "1" + "}" * 100_000, "32 levels"),
    "long JSON": ("[" + "1," * 300_000 + "1]", "250,000 keys and values"),
    "a tag that does not fit": ("a: !!bool maybe", "not valid YAML"),
    "a tab": ("a:\n  b: c\n\td: e", "line 3: found a tab character"),
    "a list as a key": ("? [a]\n: b", "not valid YAML"),
    "an unknown alias": ("a: *b", "not valid YAML"),
}


@pytest.mark.parametrize("form", EXPLOSIVE)
def test_a_document_is_measured_before_it_is_built(read, tmp_path, form):
    content, says = EXPLOSIVE[form]
    (tmp_path / "file").write_text(content)
    with pytest.raises(VkError, match=says):
        read(tmp_path / "file")


def test_a_document_may_be_as_deep_as_the_limit_says(tmp_path):
    (tmp_path / "file").write_text("- " * documents.MAX_DEPTH + "a")
    (found,) = documents.read(tmp_path / "file", "file", 1024, documents.Loader)
    assert str(found).count("[") == documents.MAX_DEPTH


def test_everyday_aliases_and_several_documents_read_as_in_helm_4(tmp_path):
    (tmp_path / "file").write_text(
        "---\nresources: &r {limits: {cpu: 1}}\ngateway: {resources: {<<: *r}}\n"
        "---\npodAnnotations: {at: 12:30}\n---\n"
    )
    resources = {"resources": {"limits": {"cpu": 1}}}
    wanted = resources | {"gateway": resources, "podAnnotations": {"at": "12:30"}}
    assert values.read([tmp_path / "file"]) == wanted


@pytest.mark.parametrize(
    "number",
    [".inf", ".nan", "-1", "1.0e+400", "9" * 5000, "0x" + "f" * 5000, "1" + ":0" * 400_000],
    ids=lambda given: given[:10],
)
def test_an_absurd_number_in_a_values_file_is_refused_by_name(tmp_path, number):
    (tmp_path / "file").write_text(f"replicas: {number}")
    with pytest.raises(VkError, match=r"^replicas in .* from 0 to 100,"):
        values.read([tmp_path / "file"])


def test_a_device_with_no_end_is_refused(read):
    with pytest.raises(VkError, match=r"/dev/zero is over \d+ MiB"):
        read("/dev/zero")


def test_a_pipe_with_no_writer_is_refused(read, tmp_path, impatient):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(VkError, match=r"pipe did not end within 0\.2 s"):
        read(tmp_path / "pipe")


def test_a_pipe_that_drips_for_ever_is_refused(impatient):
    script = "while echo '#'; do sleep 0.01; done"
    with (
        subprocess.Popen(["sh", "-c", script], stdout=subprocess.PIPE) as writer,
        pytest.raises(VkError, match="did not end"),
    ):
        values.read([f"/dev/fd/{writer.stdout.fileno()}"])


def test_a_pipe_whose_writer_comes_late_is_read_whole(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    script = "sleep 0.1; exec >pipe; printf 'replicas: 1'; sleep 0.1; echo 2"
    with subprocess.Popen(["sh", "-c", script], cwd=tmp_path):
        assert values.read([tmp_path / "pipe"]) == {"replicas": 12}
