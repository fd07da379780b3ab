"""The provider's credentials come from a plugin, which stops answering."""

import json

import pytest

from tests.lab import unique, wait_for
from tests.lab.pki import write_json

# The token has always expired, so each request needs the plugin.
SCRIPT = 'if [ -e "$0.hang" ]; then touch "$0.hung"; exec sleep 3600; fi; cat "$0"'


@pytest.mark.soak
def test_a_hung_plugin_takes_the_node_out_of_service_and_vk_still_stops(scene):
    lab, admin = scene.lab, scene.provider.admin
    status = {
        "clientCertificateData": admin.cert.read_text(),
        "clientKeyData": admin.key.read_text(),
        "expirationTimestamp": "2000-01-01T00:00:00Z",
    }
    answer = write_json(lab.folder / unique("credential"), {"status": status})
    plugin = {"apiVersion": "client.authentication.k8s.io/v1", "command": "sh"}
    config = json.loads(lab.kubeconfig.read_text())
    (user,) = (each for each in config["users"] if each["name"] == "provider")
    user["user"] = {"exec": plugin | {"args": ["-c", SCRIPT, str(answer)]}}
    site = scene.start(env={"KUBECONFIG": str(write_json(answer.with_suffix(".config"), config))})
    hang, hung = answer.with_suffix(".hang"), answer.with_suffix(".hung")
    hang.touch()
    with scene.timed("credential plugin hangs: NotReady"):
        wait_for(lambda: site.condition()["status"] == "False")
    assert "the credential plugin 'sh' failed: it gave no answer" in site.condition()["message"]
    hang.unlink()
    site.check()
    hung.unlink()
    hang.touch()
    wait_for(hung.exists)
    with scene.timed("credential plugin hangs: SIGTERM obeyed"):
        assert site.stop() == 0
