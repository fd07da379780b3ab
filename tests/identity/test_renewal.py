"""When a certificate is replaced, and by which."""

import itertools
from datetime import UTC, datetime, timedelta

import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec

from vk.identity.certificate import Certificate
from vk.identity.renewal import CHECK_INTERVAL, Schedule, should_adopt

PEM = serialization.Encoding.PEM
HOUR = 3600


def day(number):
    return datetime(2030, 1, 1, tzinfo=UTC) + timedelta(days=number)


class Authority:
    """A CA whose certificates begin on a chosen day, and last for 100."""

    def __init__(self, name, start):
        self._name = x509.Name.from_rfc4514_string(f"CN={name}")
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.pem = self._sign(self._name, self._key, start)

    def issue(self, start=0, hosts=()):
        key = ec.generate_private_key(ec.SECP256R1())
        subject = x509.Name.from_rfc4514_string("CN=system:node:edge")
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        return Certificate(self._sign(subject, key, start, hosts) + key.private_bytes(PEM, *plain))

    def _sign(self, subject, key, start, hosts=()):
        builder = x509.CertificateBuilder(
            self._name, subject, key.public_key(), 1, day(start), day(start + 100)
        )
        if hosts:
            names = x509.SubjectAlternativeName(map(x509.DNSName, hosts))
            builder = builder.add_extension(names, critical=False)
        return builder.sign(self._key, hashes.SHA256()).public_bytes(PEM)


OLD, NEW = Authority("old", -10), Authority("new", -5)


def trusting(bundle):
    schedule = Schedule()
    schedule.bundle_changed(bundle)
    return schedule


def request_times(schedule, current, now, *, accepted):
    """When requests are made during a day of checks, if none brings a better certificate."""
    times = []
    for clock in range(0, 24 * HOUR, int(CHECK_INTERVAL)):
        if schedule.is_due(current, now, clock):
            times.append(clock)
            schedule.signed(clock)
            if accepted:
                schedule.accepted()
    return times


def test_a_node_with_no_certificate_asks_at_once():
    assert Schedule().is_due(None, day(0), 0)


def test_renewals_are_spread_between_65_and_75_percent_of_the_lifetime():
    certificates = [OLD.issue() for _ in range(20)]
    schedule = trusting(OLD.pem)
    assert not any(schedule.is_due(each, day(64.9), 0) for each in certificates)
    assert all(schedule.is_due(each, day(75), 0) for each in certificates)
    assert len({each.renew_at for each in certificates}) > 1


def test_a_new_address_needs_a_new_certificate_at_once():
    schedule = trusting(OLD.pem)
    schedule.signed(0)
    schedule.accepted()
    schedule.hosts_changed = True
    assert schedule.is_due(OLD.issue(), day(1), 1)


@pytest.mark.parametrize(
    ("signer", "bundle", "due"),
    [
        (OLD, OLD.pem + NEW.pem, True),
        (OLD, NEW.pem + OLD.pem, True),
        (OLD, NEW.pem, True),
        (NEW, OLD.pem + NEW.pem, False),
        (OLD, b"unreadable", False),
        (OLD, None, False),
    ],
    ids=["added", "added first", "replaced", "rotated", "unreadable", "unknown"],
)
def test_a_certificate_is_replaced_early_only_for_a_newer_ca(signer, bundle, due):
    assert trusting(bundle).is_due(signer.issue(), day(1), 0) == due


@pytest.mark.parametrize(
    ("bundle", "now", "accepted"),
    [(OLD.pem + NEW.pem, day(1), True), (OLD.pem, day(80), False)],
    ids=["the old CA still signs", "the consumer rejects each"],
)
def test_useless_requests_are_repeated_soon_then_hourly(bundle, now, accepted):
    times = request_times(trusting(bundle), OLD.issue(), now, accepted=accepted)
    waits = [later - earlier for earlier, later in itertools.pairwise(times)]
    assert times[0] == 0 and waits[0] <= CHECK_INTERVAL
    assert all(HOUR / 2 <= wait <= HOUR for wait in waits[8:]) and len(waits) > 24


@pytest.mark.parametrize("accepted", [True, False])
def test_a_change_of_the_bundle_ends_the_wait(accepted):
    schedule, current = trusting(OLD.pem + NEW.pem), OLD.issue()
    clock = request_times(schedule, current, day(1), accepted=accepted)[-1] + 1
    assert not schedule.is_due(current, day(1), clock)
    schedule.bundle_changed(NEW.pem)
    assert schedule.is_due(current, day(1), clock)


def test_waiting_for_a_new_ca_does_not_delay_an_ordinary_renewal():
    schedule, current = trusting(OLD.pem + NEW.pem), OLD.issue()
    clock = request_times(schedule, current, day(1), accepted=True)[-1] + 1
    assert schedule.is_due(current, day(80), clock)


@pytest.mark.parametrize(
    ("stored", "current", "today", "adopted"),
    [
        (OLD.issue(0, ["edge"]), None, 1, True),
        (OLD.issue(1, ["edge"]), OLD.issue(0, ["edge"]), 2, True),
        (OLD.issue(0, ["edge"]), OLD.issue(0, ["edge"]), 2, False),
        (OLD.issue(0, ["edge"]), OLD.issue(1, ["edge"]), 2, False),
        (OLD.issue(0, ["edge"]), None, 100, False),
        (OLD.issue(0, ["edge", "other"]), None, 1, False),
    ],
    ids=["first", "newer", "as old", "older", "expired", "other hosts"],
)
def test_a_stored_certificate_is_adopted_if_newer_valid_and_for_our_hosts(
    stored, current, today, adopted
):
    assert should_adopt(stored, current, ["edge"], day(today)) == adopted
