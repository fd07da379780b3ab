"""Opening connections. The one place that decides on a proxy."""

import asyncio
import ipaddress
import os
import socket
from collections.abc import Mapping
from urllib.parse import urlsplit

import aiohappyeyeballs

from vk.errors import VkError
from vk.kube.errors import explain

# Short, since the kernel would wait ever longer between SYNs and miss a server's return.
CONNECT_TIMEOUT = 4.0
# A link that drops everything is noticed after 5 + 3 * 3 seconds of silence.
KEEPALIVE = {"TCP_KEEPIDLE": 5, "TCP_KEEPINTVL": 3, "TCP_KEEPCNT": 3}
NEXT_ADDRESS_DELAY = 0.25  # RFC 8305.

Address = aiohappyeyeballs.AddrInfoType  # As `getaddrinfo` gives it.


class ProxyFailed(OSError):
    """The proxy could not be reached, or did not connect to the server."""


def join_host(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def split_url(url: str) -> tuple[str, int]:
    """Return the URL's host and port. The port defaults to 443."""
    parts = urlsplit(url)
    return parts.hostname or "", parts.port or 443


def check_url(text: str, what: str) -> str:
    """Return `text` as an https URL with no trailing slash. Raises VkError if it is not one."""
    try:
        parts = urlsplit(text if "://" in text else f"https://{text}")
        usable = parts.scheme == "https" and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        usable = False
    if not usable or "@" in text or any(c in text for c in "?#") or len(text.split()) != 1:
        shown = "" if "@" in text else f" ({text!r})"  # It would hold a password.
        raise VkError(f"{what}{shown} is not an https address. Write it as https://HOST:PORT.")
    return parts.geturl().rstrip("/")


def check_proxy(text: str, what: str) -> str:
    """Return `text` as a proxy URL with a port.

    Raises VkError unless the proxy is HTTP or SOCKS5. The error never shows the URL's password.
    """
    try:
        parts = urlsplit(text if "://" in text else f"http://{text}")
        scheme = parts.scheme.replace("socks5h", "socks5")
        port = "" if parts.port else {"http": ":80", "socks5": ":1080"}.get(scheme)
        if scheme in ("http", "socks5") and parts.hostname:
            return f"{scheme}://{parts.netloc}{port}"
    except ValueError:
        pass
    raise VkError(f"{what} is not a proxy that vk can use. Give an http:// or socks5:// address.")


def proxy_for(
    url: str, configured: str | None = None, environ: Mapping[str, str] = os.environ
) -> str | None:
    """Return the proxy for `url`, if any. The rules are Go's, so that vk agrees with kubectl."""
    if configured:
        return configured
    proxy = environ.get("HTTPS_PROXY") or environ.get("https_proxy")
    if not proxy:
        return None
    host, port = split_url(url)
    exempt = (environ.get("NO_PROXY") or environ.get("no_proxy") or "").lower().split(",")
    if is_loopback(host) or any(_exempts(entry.strip(), host, port) for entry in exempt):
        return None
    return check_proxy(proxy, "HTTPS_PROXY")


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host == "localhost"


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _exempts(entry: str, host: str, port: int) -> bool:
    """Whether this entry of NO_PROXY matches the host and port."""
    if entry == "*":
        return True
    entry = entry if _address(entry) else entry.removesuffix(f":{port}")
    if address := _address(host):
        try:
            return address in ipaddress.ip_network(entry.strip("[]"), strict=False)
        except ValueError:
            return False
    entry = entry.removeprefix("*")
    if entry.startswith("."):
        return host.endswith(entry)
    return bool(entry) and (host == entry or host.endswith(f".{entry}"))


def keep_alive(sock: socket.socket) -> socket.socket:
    """Turn on TCP keepalive and TCP_NODELAY, and return the socket."""
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    sock.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    for option, value in KEEPALIVE.items():
        if hasattr(socket, option):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)
    return sock


async def open_socket(
    url: str, configured_proxy: str | None = None, timeout: float | None = CONNECT_TIMEOUT
) -> socket.socket:
    """Connect to `url`'s host, through a proxy if one applies. Raises OSError on failure."""
    host, port = split_url(url)
    async with asyncio.timeout(timeout):
        if proxy := proxy_for(url, configured_proxy):
            return await _connect_through(proxy, host, port)
        return await connect(host, port)


async def _connect_through(proxy: str, host: str, port: int) -> socket.socket:
    """Open a TCP connection through the proxy with this URL. Raises ProxyFailed."""
    from python_socks import ProxyError  # Only here, to save memory.
    from python_socks.async_.asyncio import Proxy

    try:
        return keep_alive(await Proxy.from_url(proxy, rdns=True).connect(host, port))
    except (ProxyError, OSError) as error:
        raise ProxyFailed(f"the proxy failed: {explain(error)}") from None


async def connect(host: str, port: int) -> socket.socket:
    """Open a TCP connection with no proxy. The caller sets the deadline."""
    return await connect_to_one_of(await _resolve(host, port))


async def direct_addresses(url: str, configured_proxy: str | None) -> list[Address]:
    """Return the addresses of `url`'s host, or none if a proxy applies. Raises OSError."""
    return [] if proxy_for(url, configured_proxy) else await _resolve(*split_url(url))


async def _resolve(host: str, port: int) -> list[Address]:
    return list(await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM))


async def connect_to_one_of(addresses: list[Address]) -> socket.socket:
    """Open a TCP connection to the first address that accepts, and take that one off the list."""
    dialled = {}

    def new_socket(address: Address) -> socket.socket:
        dialled[sock := keep_alive(socket.socket(*address[:3]))] = address
        return sock

    sock = await aiohappyeyeballs.start_connection(
        addresses, happy_eyeballs_delay=NEXT_ADDRESS_DELAY, socket_factory=new_socket
    )
    addresses.remove(dialled[sock])
    return sock
