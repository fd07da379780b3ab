"""Certificate authorities kept as files, and kubeconfigs that use them."""

import base64
import ipaddress
import json
import ssl
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

from cryptography import x509
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import ec
from cryptography.x509.oid import ExtendedKeyUsageOID, NameOID

from tests.lab.manifests import unique

YEAR = 365 * 24 * 3600
PEM = serialization.Encoding.PEM


@dataclass(frozen=True)
class Pair:
    """The paths of a certificate and its key."""

    cert: Path
    key: Path

    @classmethod
    def at(cls, stem):
        return cls(Path(f"{stem}.crt"), Path(f"{stem}.key"))

    def certificate(self):
        return x509.load_pem_x509_certificate(self.cert.read_bytes())


class Authority(Pair):
    def create(self):
        key = new_key(self.key)
        name = _name(f"{self.cert.parent.parent.name}-{self.cert.stem}")
        usage = dict.fromkeys(("digital_signature", "key_cert_sign", "crl_sign"), True)
        unused = ("content_commitment", "key_encipherment", "data_encipherment", "key_agreement")
        usage |= dict.fromkeys((*unused, "encipher_only", "decipher_only"), False)
        builder = _builder(name, name, key, 10 * YEAR)
        builder = builder.add_extension(x509.BasicConstraints(True, None), critical=True)
        builder = builder.add_extension(x509.KeyUsage(**usage), critical=True)
        self.cert.write_bytes(builder.sign(key, hashes.SHA256()).public_bytes(PEM))
        return self

    def issue(self, user, groups=(), *, hosts=(), seconds=YEAR):
        """A client certificate or, given `hosts`, a serving one. Negative `seconds`: expired."""
        pair = Pair.at(self.cert.parent / unique(unique("issued")))
        signer = serialization.load_pem_private_key(self.key.read_bytes(), None)
        purpose = ExtendedKeyUsageOID.SERVER_AUTH if hosts else ExtendedKeyUsageOID.CLIENT_AUTH
        issuer = self.certificate().subject
        builder = _builder(_name(user, groups), issuer, new_key(pair.key), seconds)
        extensions = [
            x509.ExtendedKeyUsage([purpose]),
            x509.AuthorityKeyIdentifier.from_issuer_public_key(signer.public_key()),
            *([x509.SubjectAlternativeName(map(_host, hosts))] if hosts else []),
        ]
        for extension in extensions:
            builder = builder.add_extension(extension, critical=False)
        pair.cert.write_bytes(builder.sign(signer, hashes.SHA256()).public_bytes(PEM))
        return pair

    def client_context(self, pair=None):
        """TLS settings that trust this authority and present `pair`."""
        context = ssl.create_default_context(cafile=self.cert)
        if pair:
            context.load_cert_chain(pair.cert, pair.key)
        return context


def new_key(path):
    key = ec.generate_private_key(ec.SECP256R1())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.touch(0o600)
    form = serialization.PrivateFormat.TraditionalOpenSSL
    path.write_bytes(key.private_bytes(PEM, form, serialization.NoEncryption()))
    return key


def _name(user, groups=()):
    parts = [x509.NameAttribute(NameOID.ORGANIZATION_NAME, group) for group in groups]
    return x509.Name([*parts, x509.NameAttribute(NameOID.COMMON_NAME, user)])


def _host(host):
    try:
        return x509.IPAddress(ipaddress.ip_address(host))
    except ValueError:
        return x509.DNSName(host)


def _builder(subject, issuer, key, seconds):
    now = datetime.now(UTC)
    end = now + timedelta(seconds=seconds)
    start = min(now, end) - timedelta(hours=1)
    public = key.public_key()
    builder = x509.CertificateBuilder(
        issuer, subject, public, x509.random_serial_number(), start, end
    )
    return builder.add_extension(x509.SubjectKeyIdentifier.from_public_key(public), critical=False)


def write_kubeconfig(path, contexts):
    """`contexts` maps names to (URL, authority, Pair or token). The first is current."""

    def data(file):
        return base64.b64encode(file.read_bytes()).decode()

    config = {"apiVersion": "v1", "kind": "Config", "current-context": next(iter(contexts))}
    config |= {"clusters": [], "users": [], "contexts": []}
    for name, (url, authority, who) in contexts.items():
        cluster = {"server": url, "certificate-authority-data": data(authority.cert)}
        if isinstance(who, str):
            user = {"token": who}
        else:
            user = {"client-certificate-data": data(who.cert), "client-key-data": data(who.key)}
        config["clusters"].append({"name": name, "cluster": cluster})
        config["users"].append({"name": name, "user": user})
        config["contexts"].append({"name": name, "context": {"cluster": name, "user": name}})
    return write_json(path, config)


def write_json(path, value):
    """Atomically, as other processes may be reading. JSON also serves where YAML is expected."""
    path.parent.mkdir(parents=True, exist_ok=True)
    draft = path.with_name(unique(path.name))
    draft.touch(0o600)
    draft.write_text(json.dumps(value, indent=2, default=str))
    return draft.replace(path)
