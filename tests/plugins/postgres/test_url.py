"""libpq's keywords in a store's URL."""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from greenroom import InvalidArgument, JournalError

pytest.importorskip("asyncpg")

from greenroom.plugins.postgres.database import Database
from greenroom.plugins.postgres.url import read_url

HARMLESS = (
    "connect_timeout=0 channel_binding=prefer gssencmode=disable keepalives=1 keepalives_idle=30 "
    "keepalives_interval=5 keepalives_count=3 tcp_user_timeout=9 client_encoding=LATIN1 "
    "sslcompression=0 sslsni=1 sslcertmode=allow gssdelegation=0 load_balance_hosts=disable "
    "replication=false requiressl=0 min_protocol_version=3.0 max_protocol_version=latest "
    "fallback_application_name=a target_session_attrs=read-write sslmode=prefer require_auth="
)
IMPOSSIBLE = (
    "channel_binding=require gssencmode=require require_auth=hidden requirepeer=hidden sslsni=0 "
    "sslcrldir=hidden sslcertmode=require sslkeylogfile=hidden replication=database "
    "load_balance_hosts=random gssdelegation=1 min_protocol_version=3.2 scram_client_key=hidden "
    "oauth_client_secret=hidden connect_timeout=hidden hostaddr=127.0.0.1,127.0.0.1"
)


async def shown(url, *names):
    """The settings of a writer's connection, which a reader's must have too."""
    database, statement = Database(url, 5), "select current_setting(unnest($1::text[]))"
    connection = await database.connect()
    await database.open()
    try:
        found = await connection.fetch(statement, names)
        assert await database.fetch(statement, names) == found
        return [row[0] for row in found]
    finally:
        connection.terminate()
        database.close()


async def test_keywords_that_only_tune_libpq_do_no_harm(url):
    tuned = "&".join([url, *HARMLESS.split()])
    assert await shown(tuned, "client_encoding", "application_name") == ["UTF8", "a"]


async def test_the_servers_settings_are_made_and_ours_win(url):
    given = "&application_name=a%26b&work_mem=5MB&options=-c%20lock_timeout%3D7s&search_path=public"
    names = "application_name work_mem lock_timeout search_path jit"
    assert await shown(url + given, *names.split()) == [
        *("a&b", "5MB", "7s", url.partition("schema=")[2], "off")
    ]


@pytest.mark.parametrize("keyword", IMPOSSIBLE.split())
def test_what_cannot_be_honoured_is_refused_by_name(keyword):
    with pytest.raises(InvalidArgument, match=keyword.partition("=")[0]) as refusal:
        read_url(f"postgresql://localhost/a?{keyword}")
    assert "hidden" not in str(refusal.value)


async def test_a_misspelt_keyword_is_named(start, url):
    with pytest.raises(JournalError, match="sslmod"):
        await start(url + "&sslmod=require")


@pytest.mark.parametrize("keyword", ["ssl=true", "requiressl=1", "sslrootcert=system"])
async def test_other_ways_to_ask_for_tls_never_fall_back(start, url, keyword):
    with pytest.raises(JournalError, match="rejected SSL"):
        await start(f"{url}&{keyword}")


async def test_hostaddr_is_where_the_connection_goes(url):
    named = url.replace("127.0.0.1", "localhost") + "&hostaddr=127.0.0.1"
    assert "localhost" not in read_url(named).dsn
    assert await shown(named, "jit") == ["off"]
    with pytest.raises(InvalidArgument, match="hostaddr"):
        read_url(named + "&sslmode=verify-full")
    for given, hosts in {
        "a:1,b/db?hostaddr=127.0.0.1,::1": "127.0.0.1:1,[::1]",
        "/db?host=a&port=2&hostaddr=127.0.0.1": "127.0.0.1:2",
    }.items():
        assert read_url(f"postgresql://me@{given}").dsn == f"postgresql://me@{hosts}/db?"


@pytest.mark.slow
@pytest.mark.timeout(8)
async def test_connect_timeout_ends_the_wait_for_a_silent_server(start):
    with socket.create_server(("127.0.0.1", 0)) as silent:
        url = f"postgresql://a@127.0.0.1:{silent.getsockname()[1]}/a?connect_timeout=1"
        with pytest.raises(JournalError, match="did not answer in time"):
            await start(url)


@pytest.mark.slow
def test_the_program_that_opens_the_page_prints_what_the_page_shows(url):
    text = (Path(__file__).parents[3] / "docs/postgres.md").read_text()
    code, expected = re.search(r"```python\n(.*?)```\s*```text\n(.*?)```", text, re.DOTALL).groups()
    settings = os.environ | {"DATABASE_URL": url}
    assert (
        subprocess.check_output([sys.executable, "-c", code], env=settings, text=True) == expected
    )
