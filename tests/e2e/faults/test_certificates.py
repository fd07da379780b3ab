"""Certificates renew by themselves, and state that cannot be renewed says how to repair it."""

import re
import shlex
from dataclasses import replace
from datetime import UTC, datetime

import pytest
from cryptography import x509

from tests.e2e.faults.scene import Site, echoes, open_stream, plant_client_certificate, stored
from tests.lab import holds, wait_for
from tests.lab.waiting import PATIENCE

pytestmark = [pytest.mark.usefixtures("overlapping"), pytest.mark.timeout(1500)]

KINDS = ("client", "serving")


def hosts(site):
    names = stored(site, "serving").extensions.get_extension_for_class(x509.SubjectAlternativeName)
    return [str(name.value) for name in names.value]


def addresses(site):
    return [each["address"] for each in site.consumer.get("node", site.name)["status"]["addresses"]]


def repair_as_told(site):
    command = re.findall(r"`(vk enrol [^`]+)`", site.log())[-1]
    site.lab.run(*shlex.split(command))


@pytest.mark.soak
def test_ten_minute_certificates_renew_twice_under_an_open_stream(scene):
    site = scene.start("--certificate-lifetime", "600")
    stream, ready = open_stream(scene, site), site.condition()
    first = [stored(site, kind) for kind in KINDS]
    seen = {kind: set() for kind in KINDS}
    expiry = max(each.not_valid_after_utc for each in first)
    while min(map(len, seen.values())) < 3 or datetime.now(UTC) < expiry:
        holds(lambda: echoes(stream), 5)
        assert site.logs_work(scene.consumer)
        for kind in KINDS:
            assert stored(site, kind).not_valid_after_utc > datetime.now(UTC)
            seen[kind].add(stored(site, kind).serial_number)
    assert site.condition() == ready
    site.check()


@pytest.mark.soak
def test_a_new_address_gets_a_new_serving_certificate(scene):
    site = scene.start()
    site.flags += ["--node-ip", site.ip]
    site.restart()
    wait_for(lambda: site.ip in addresses(site) and site.ip in hosts(site))
    site.check()


@pytest.mark.soak
def test_an_address_that_changes_under_a_running_vk_is_followed(scene):
    # On a plain cluster the Node has the machine's own address, which the API server dials.
    site = Site(scene.lab, scene.machine(), "--distro", "kubernetes")
    scene.push(site).start(wait=False)
    wait_for(lambda: site.ip in addresses(site) and site.ip in hosts(site))
    network = scene.lab.network
    new = replace(site.machine, block=site.machine.block + 50)
    with scene.timed("the machine's address changes: new certificate and Node address"):
        network.move(site.machine, site.machine, None)
        network.move(new, None, site.machine)
        site.ip = new.ip(scene.consumer.family)
        wait_for(lambda: site.ip in addresses(site) and site.ip in hosts(site))
    site.wait_for_job(site.start_job("moved"))


def damage_key(site):
    path = site.state_dir / "client.pem"
    path.write_bytes(path.read_bytes()[:-100])


def damage_record(site):
    (site.state_dir / "peering.json").write_text('{"format": 1, "na')


@pytest.mark.soak
def test_damaged_or_expired_state_gives_a_command_that_repairs_it(scene):
    site = scene.start()
    site.stop()
    for harm, said in [
        (damage_key, "client.pem in the state folder .* is missing or damaged"),
        (damage_record, "peering.json in the state folder .* is damaged"),
        (lambda site: plant_client_certificate(site, -1), "certificate in .* expired at"),
    ]:
        harm(site)
        assert site.start(wait=False).process.wait(PATIENCE) == 1
        assert re.search(said, site.log().splitlines()[-1])
        repair_as_told(site)
    for cache in ("serving.pem", "servers.json"):  # These need no repair.
        (site.state_dir / cache).write_text("damaged")
    site.start()
    site.check()


def test_a_certificate_that_is_due_is_renewed_and_stored(scene):
    site = scene.start()
    site.stop()
    plant_client_certificate(site, 600)  # The lab's are an hour old when issued.
    old = stored(site, "client")
    site.start()
    wait_for(lambda: stored(site, "client").not_valid_after_utc > old.not_valid_after_utc)
    site.check()


@pytest.mark.soak
def test_a_certificate_that_ran_out_during_an_outage_is_repaired_without_a_restart(scene):
    site = scene.start("--certificate-lifetime", "600", "--autonomy")
    site.wait_for_autonomy()
    expiry = stored(site, "client").not_valid_after_utc
    with scene.lab.cut(site.machine, scene.consumer):
        wait_for(lambda: datetime.now(UTC) > expiry, timeout=700)
    wait_for(lambda: "rejects the node's certificate" in site.log())
    repair_as_told(site)
    with scene.timed("expired certificate repaired: logs work"):
        site.wait_for_logs()
    site.check()


@pytest.mark.soak
def test_a_state_folder_that_cannot_be_used_does_not_stop_renewal(scene):
    site = scene.start("--certificate-lifetime", "600")
    metric = 'vk_certificate_expiry_timestamp_seconds{kind="client"'
    first, aside = site.metric(metric), site.state_dir.with_suffix(".aside")
    site.state_dir.rename(aside)
    site.state_dir.touch()
    wait_for(lambda: site.metric(metric) > first, timeout=600)
    wait_for(lambda: "cannot write the state folder" in site.log())
    site.state_dir.unlink()
    aside.rename(site.state_dir)
    wait_for(lambda: stored(site, "client").not_valid_after_utc.timestamp() > first)
    site.check()
