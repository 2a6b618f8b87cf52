"""Reads a store's URL, which may hold any of libpq's keywords.

The driver knows only some of them, and would send the rest to the server as settings. Here each is
honoured, dropped if it only tunes libpq, or refused if it asks for what the driver cannot give.
"""

import os
import re
import ssl
from urllib.parse import unquote, unquote_plus, urlencode

from msgspec import Struct

from greenroom.bus import InvalidArgument

_CONNECT_SECONDS = 10
_SCHEMA = re.compile(r"[a-z_][a-z0-9_]{0,62}")

_FOR_THE_DRIVER = (
    *("host", "port", "dbname", "database", "user", "password", "passfile", "service"),
    *("sslmode", "sslcert", "sslkey", "sslpassword", "sslrootcert", "sslcrl", "sslnegotiation"),
    *("ssl_min_protocol_version", "ssl_max_protocol_version"),
    *("target_session_attrs", "krbsrvname", "gsslib"),
)
_TUNING = (
    *("keepalives", "keepalives_idle", "keepalives_interval", "keepalives_count"),
    *("tcp_user_timeout", "client_encoding", "sslcompression", "max_protocol_version"),
)
_ONLY_WITH_THESE_VALUES: dict[str, tuple[str, ...]] = {
    "channel_binding": ("disable", "prefer"),
    "gssencmode": ("disable", "prefer"),
    "gssdelegation": ("0",),
    "load_balance_hosts": ("disable",),
    "min_protocol_version": ("3.0",),
    "replication": ("0", "false", "no", "off"),
    "requiressl": ("0",),
    "ssl": (),
    "sslcertmode": ("allow",),
    "sslsni": ("1",),
    **dict.fromkeys(("require_auth", "requirepeer", "servicefile", "sslcrldir"), ()),
    **dict.fromkeys(("sslkeylogfile", "scram_client_key", "scram_server_key"), ()),
    **dict.fromkeys(("oauth_issuer", "oauth_client_id", "oauth_client_secret", "oauth_scope"), ()),
}


class StoreUrl(Struct, frozen=True):
    dsn: str
    label: str
    """Names the store in errors and logs, without the user and password."""
    schema: str
    connect_timeout: float | None
    startup: dict[str, str]
    """Sent when connecting."""
    settings: dict[str, str]
    """The server's own settings, to be made once connected."""


def read_url(url: str) -> StoreUrl:
    """Raises `InvalidArgument`, whose text quotes no value from the URL."""
    address, _, query = url.partition("?")
    user, _, place = address.partition("://")[2].rpartition("@")
    pairs = [each.partition("=") for each in query.split("&") if each]
    # The driver would take a part of such a password for the host, and quote it in errors.
    if re.search("[/@#]", user) or ("@" in query and not user) or not all(p[1] for p in pairs):
        raise InvalidArgument(
            "the store's URL is not of the form postgresql://user:password@host:port/database"
            "?name=value; percent-encode any / @ # or ? within its parts"
        )
    given = {unquote(key): unquote_plus(value) for key, _, value in pairs}
    label = f"postgresql://{place}" + (f"?schema={given['schema']}" if "schema" in given else "")
    if not _SCHEMA.fullmatch(schema := given.pop("schema", "greenroom")):
        raise InvalidArgument("a store's schema is named with a-z, 0-9 and _, up to 63 of them")
    given = {key: value for key, value in given.items() if value and key not in _TUNING}

    _translate_tls(given)
    _drop_or_refuse(given)
    if "hostaddr" in given:
        address = address.removesuffix(place) + _at_hostaddr(place, given)
    timeout = _timeout(given.pop("connect_timeout", str(_CONNECT_SECONDS)))
    fallback = given.pop("fallback_application_name", "greenroom")
    startup = {"application_name": given.pop("application_name", fallback)}
    if "options" in given:  # some hosts route by it, so it cannot wait
        startup["options"] = given.pop("options")
    known = {key: given.pop(key) for key in _FOR_THE_DRIVER if key in given}
    return StoreUrl(f"{address}?{urlencode(known)}", label, schema, timeout, startup, given)


def _translate_tls(given: dict[str, str]) -> None:
    if given.get("sslrootcert") == "system":
        if (roots := ssl.get_default_verify_paths().cafile) is None:
            raise InvalidArgument("this system has no file of root certificates for sslrootcert")
        if given.setdefault("sslmode", "verify-full") != "verify-full":
            raise InvalidArgument("sslrootcert=system needs sslmode=verify-full")
        given["sslrootcert"] = roots
    for key, value in (("ssl", "true"), ("requiressl", "1")):
        if given.get(key) == value:
            del given[key]
            given.setdefault("sslmode", "require")


def _drop_or_refuse(given: dict[str, str]) -> None:
    for key, values in _ONLY_WITH_THESE_VALUES.items():
        if key in given and given.pop(key) not in values:
            other = f", or make it {' or '.join(values)}" if values else ""
            raise InvalidArgument(
                f"the store's URL asks for {key}, which the driver cannot honour; remove it{other}"
            )


def _at_hostaddr(place: str, given: dict[str, str]) -> str:
    """`place`, with each host's name replaced by its address."""
    hosts, slash, database = place.partition("/")
    hosts = hosts or given.pop("host", "")
    addresses = given.pop("hostaddr").split(",")
    if hosts and given.get("sslmode", os.environ.get("PGSSLMODE")) == "verify-full":
        raise InvalidArgument(
            "the driver cannot verify a host's name while it connects to hostaddr; remove hostaddr"
        )
    named = hosts.split(",") if hosts else [""] * len(addresses)
    ports = given.pop("port", "").split(",")
    ports *= len(addresses) if len(ports) == 1 else 1
    if not len(named) == len(ports) == len(addresses):
        raise InvalidArgument("the store's URL needs one hostaddr for each host and port")
    places = []
    for host, address, port in zip(named, addresses, ports, strict=True):
        port = found[1] if (found := re.search(r":(\d+)$", host)) else port
        places.append((f"[{address}]" if ":" in address else address) + (port and f":{port}"))
    return ",".join(places) + slash + database


def _timeout(seconds: str) -> float | None:
    """As in libpq, zero or less is no limit."""
    try:
        return max(int(seconds), 0) or None
    except ValueError:
        raise InvalidArgument("connect_timeout is a whole number of seconds") from None
