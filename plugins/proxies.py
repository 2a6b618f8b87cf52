"""Chooses the proxy for a URL from `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network
from urllib.parse import urlsplit
from urllib.request import getproxies, proxy_bypass


def proxy_for(url: str) -> str | None:
    """The URL of the proxy to send a request through, or None to connect directly.

    Loopback is always direct. `NO_PROXY` holds `*`, or a list of domains, addresses and CIDR
    ranges; a domain or an address may have a port. Names are not resolved, so a range matches only
    a URL that has an address. An `ALL_PROXY` for SOCKS is left to the programs that speak it.

    Raises:
        ValueError: `url` cannot be parsed.
    """
    parts, proxies = urlsplit(url), getproxies()
    host = (parts.hostname or "").rstrip(".")
    port = parts.port or (443 if parts.scheme == "https" else 80)
    general = proxies.get("all", "")
    proxy = proxies.get(parts.scheme) or ("" if general.startswith("socks") else general)
    if not proxy or _is_loopback(host):
        return None
    entries = proxies.get("no", "").lower().replace(",", " ").split()
    # `proxy_bypass` adds the exceptions in the system's settings on macOS.
    if any(_matches(entry, host, port) for entry in entries) or proxy_bypass(host):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_loopback(host: str) -> bool:
    if address := _address(host):
        return address.is_loopback or address.is_unspecified  # 0.0.0.0 reaches this machine too
    return _is_within("localhost", host)


def _matches(entry: str, host: str, port: int) -> bool:
    if entry == "*":
        return True
    if entry.count(":") == 1 or "]:" in entry:
        entry, _, only_port = entry.rpartition(":")
        if only_port != str(port):
            return False
    if (address := _address(host)) is None:
        return _is_within(entry.lstrip("*").strip("."), host)
    try:
        return address in ip_network(entry.replace("[", "").replace("]", ""), strict=False)
    except ValueError:
        return False


def _is_within(domain: str, host: str) -> bool:
    return host == domain or host.endswith(f".{domain}")


def _address(host: str) -> IPv4Address | IPv6Address | None:
    try:
        address = ip_address(host)
    except ValueError:
        return None
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address
