"""Who is calling: the join password, then a client certificate, then a bearer token."""

import base64
import hmac
import re
from datetime import UTC, datetime
from typing import NamedTuple

from cryptography import x509
from cryptography.exceptions import InvalidSignature
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

BOOTSTRAP_TOKEN = re.compile(r"[a-z0-9]{6}\.[a-z0-9]{16}")
CLIENT_AUTH = ExtendedKeyUsageOID.CLIENT_AUTH


class Refusal(Exception):
    def __init__(self, status, message):
        super().__init__(message)
        self.status = status


class Caller(NamedTuple):
    name: str
    groups: tuple[str, ...]

    def require(self, *groups):
        """RBAC is never consulted: a group is all that counts."""
        if not set(groups) & set(self.groups):
            raise Refusal(403, "forbidden")


NOBODY = Caller("", ())


class Authenticator:
    def __init__(self, distro, password, client_ca, review_token):
        self._distro, self._password = distro, password
        self._client_ca, self._review_token = client_ca, review_token

    async def identify(self, authorization, certificate):
        """The first credential that holds wins. Raises a 401 if there were only bad ones."""
        scheme, _, value = authorization.partition(" ")
        caller = self._from_password(value) if scheme.lower() == "basic" else None
        caller = caller or self.from_certificate(certificate)
        # RKE2's supervisor has no apiserver in its process, and knows bootstrap tokens only.
        known = self._distro == "k3s" or BOOTSTRAP_TOKEN.fullmatch(value)
        if not caller and scheme.lower() == "bearer" and known:
            caller = await self._review_token(value)
        if not caller and (authorization or certificate):
            raise Refusal(401, "not authorized")
        return caller or NOBODY

    def from_certificate(self, der):
        if not der:
            return None
        certificate = x509.load_der_x509_certificate(der)
        try:
            certificate.verify_directly_issued_by(self._client_ca)
        except (ValueError, InvalidSignature):
            return None
        now = datetime.now(UTC)
        if not certificate.not_valid_before_utc <= now <= certificate.not_valid_after_utc:
            return None
        for extension in certificate.extensions:
            purposes = extension.value
            if isinstance(purposes, x509.ExtendedKeyUsage) and CLIENT_AUTH not in purposes:
                return None
        names, groups = (
            tuple(each.value for each in certificate.subject.get_attributes_for_oid(oid))
            for oid in (NameOID.COMMON_NAME, NameOID.ORGANIZATION_NAME)
        )
        return Caller(names[-1], groups) if names else None

    def _from_password(self, encoded):
        expected = base64.b64encode(f"node:{self._password}".encode())
        matches = hmac.compare_digest(encoded.encode(), expected)
        return Caller("node", (f"{self._distro}:agent",)) if matches else None
