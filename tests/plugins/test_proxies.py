"""Which requests go through a proxy. Nothing here opens a connection."""

import os

import pytest

from greenroom.plugins.proxies import proxy_for

PROXY = "http://proxy.test:3128"


@pytest.fixture(autouse=True)
def only_our_proxy(monkeypatch):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("HTTP_PROXY", PROXY)
    monkeypatch.setenv("HTTPS_PROXY", PROXY)


@pytest.mark.parametrize(
    "host",
    ["localhost", "LOCALHOST.", "app.localhost", "127.8.0.1", "[::1]", "[::ffff:127.0.0.1]"],
)
def test_loopback_is_always_direct(host):
    assert proxy_for(f"http://{host}:8000/v1") is None


@pytest.mark.parametrize(
    ("no_proxy", "direct", "proxied"),
    [
        ("10.0.0.0/8", "http://10.2.3.4:8000", "http://11.2.3.4"),
        ("a.test, 192.168.1.7/24", "http://192.168.1.200", "http://192.168.2.1"),
        ("fd00::/8", "http://[fd12::5]:8000", "http://[2001:db8::5]"),
        ("[fd00::]/8 10.0.0.0/8", "http://[fd12::5]", "http://10.example.test"),
        ("fd00:0::5", "http://[fd00::5]", "http://[fd00::6]"),
        ("[fd00::5]:8000", "http://[fd00::5]:8000", "http://[fd00::5]:8001"),
        ("10.0.0.1", "http://10.0.0.1", "http://110.0.0.1"),
        ("corp.test", "https://llm.CORP.test", "https://notcorp.test"),
        (".corp.test", "https://corp.test", "https://corp.test.example"),
        ("*.corp.test", "https://llm.corp.test", "https://127.example.test"),
        ("corp.test:443", "https://corp.test", "http://corp.test"),
        ("10.0.0.0/99,,.,corp.test", "https://corp.test", "http://10.0.0.1"),
    ],
)
def test_no_proxy_takes_domains_addresses_and_ranges(monkeypatch, no_proxy, direct, proxied):
    monkeypatch.setenv("NO_PROXY", no_proxy)
    assert (proxy_for(direct), proxy_for(proxied)) == (None, PROXY)


def test_a_star_among_other_entries_turns_the_proxy_off(monkeypatch):
    monkeypatch.setenv("no_proxy", "corp.test,*")
    assert proxy_for("https://example.test") is None


def test_all_proxy_serves_a_scheme_that_has_none_unless_it_is_socks(monkeypatch):
    monkeypatch.delenv("HTTPS_PROXY")
    monkeypatch.setenv("ALL_PROXY", "general.test:8080")
    assert proxy_for("http://example.test") == PROXY
    assert proxy_for("https://example.test") == "http://general.test:8080"
    monkeypatch.setenv("ALL_PROXY", "socks5://general.test:1080")
    assert proxy_for("https://example.test") is None
