"""The options that a running gateway takes over."""

from tests.gateway.support import settings
from vk.gateway.namespaces import is_exported
from vk.peering.config import Options


def test_namespaces_and_exposed_services_follow_the_options():
    given = settings("provider", expose=("db",))
    given.update({"ci": "builds"}, Options(network=True, expose=("mail/smtp",)))
    services = [("shop", "web"), ("db", "main"), ("ci", "web"), ("mail", "smtp"), ("mail", "imap")]
    assert [each for each in services if is_exported(given, *each)] == services[2:4]
    assert (given.tenant_of("builds"), given.tenant_of("shop-edge")) == ("ci", "")


def test_a_thread_never_sees_the_namespaces_half_changed():
    given, live = settings(), {"ci": "builds"}
    given.update(live, given.options)
    live.clear()
    assert given.peering.namespaces == {"ci": "builds"}
