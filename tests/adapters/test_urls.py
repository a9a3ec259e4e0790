"""A URL as people write it works, or gives one message that names the cause and holds no password."""

import logging
import ssl
import traceback
from urllib.parse import quote, urlsplit

import asyncpg
import pytest
import trustme
from durabbit_adapters.amqp import addresses

from durabbit import ConfigurationError, Unavailable
from durabbit.ports import registry
from durabbit.ports.transport import Wiring
from tests.support import servers
from tests.support.proxy import Proxy, changed
from tests.support.waiting import eventually

SECRET = "hunter2"
ODD_PASSWORD = quote(f"{SECRET}@/?#[]:%&+, é{SECRET}", safe="")


async def identity(url):
    store = registry.store_for(url)
    try:
        return await store.open()
    finally:
        await store.close()


@pytest.fixture
def failure(caplog):
    """Checks the class and the text of an error, and that neither it nor the log shows the password."""
    caplog.set_level(logging.INFO)

    async def check(call, kind, cause):
        with pytest.raises(kind, match=cause) as caught:
            await call
        assert SECRET not in "".join(traceback.format_exception(caught.value)) + caplog.text
        assert len(str(caught.value).splitlines()) == 1 and caplog.records == []

    return check


@pytest.mark.parametrize("scheme", ["postgresql", "amqp"])
@pytest.mark.parametrize(
    "rest",
    [
        *(
            f"u:{SECRET}{marks}{SECRET}@127.0.0.1:1/x"
            for marks in ("@", "/", "?", "#", "[", "@a?", "@a/b?c=")
        ),
        *(f"u:123{mark}{SECRET}@127.0.0.1:1/x" for mark in "/?#"),
        *(f"u:{SECRET}@127.0.0.1:{port}/x" for port in ("port", "65536")),
        f"u:{SECRET}",
    ],
)
def test_a_url_that_could_be_misread_is_refused_unshown(scheme, rest):
    url = f"{scheme}://{rest}"
    with pytest.raises(ConfigurationError, match="%40 %2F") as caught:
        registry.store_for(url) if scheme == "postgresql" else registry.transport_for(url, None)
    assert SECRET not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(
    ("url", "shown"),
    [
        ("postgresql://u:a:b,c d%@h:5432/db?sslmode=require", "postgresql://u:***@h:5432/db"),
        ("amqp://u:a;b@one/;amqp://u:c@two/?x=y", "amqp://u:***@one/;amqp://u:***@two/"),
        ("postgresql://:secret@h1:1,h2:2/db", "postgresql://:***@h1:1,h2:2/db"),
        ("postgresql:///db?host=/run/postgresql&password=secret", "postgresql:///db"),
        ("amqps://me%40example.com:99999,@[::1]:5671/%2F", "amqps://me%40example.com:***@[::1]:5671/%2F"),
    ],
)
def test_a_url_is_shown_without_its_password(url, shown):
    assert registry.shown(url, "broker" if url.startswith("amqp") else "store") == shown


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"host=db password={SECRET}", "has no scheme"),
        (f'"postgresql://u:{SECRET}@db/x"', "has no scheme"),
        (f"postgresql://one/x;postgresql://u:{SECRET}@two/x", "not of the form"),
        (f"mysql://u:{SECRET}@db/x", "begins mysql://. Use one of .*postgresql://"),
        (f"amqp://u:{SECRET}@db/x", "no adapter serves a store URL"),
        ("sqlite://durabbit.db", "sqlite:///relative/path.db"),
        ("sqlite:///:memory:", "use memory://"),
    ],
)
async def test_a_store_url_of_the_wrong_form_says_what_to_write(url, cause, failure):
    await failure(identity(url), ConfigurationError, cause)


def test_a_broker_url_that_only_seems_to_ask_for_tls_is_refused():
    with pytest.raises(ConfigurationError, match="amqps:// for TLS"):
        registry.transport_for("amqp+ssl://127.0.0.1:1/", Wiring("app", print, list))


async def test_sqlite_urls_name_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    urls = [
        f"sqlite:///{tmp_path}/my é.db",
        "sqlite:///my é.db",
        " SQLite:///./my%20%C3%A9.db\r\n",
        "sqlite+aiosqlite:///~/my é.db?timeout=5",
    ]
    assert len({await identity(url) for url in urls}) == 1
    assert [path.name for path in tmp_path.iterdir()] == ["my é.db"]
    assert await identity("sqlite:///other.db") != await identity(urls[0])


@pytest.mark.parametrize("name", ["absent/durabbit.db", ".", "notes.txt"])
async def test_a_path_that_cannot_be_a_database_is_named(tmp_path, name, failure):
    (tmp_path / "notes.txt").write_text(text := "These are not tables.\n" * 99)
    await failure(
        identity(f"sqlite:///{tmp_path}/{name}"), ConfigurationError, f"{tmp_path}.* cannot be used"
    )
    assert (tmp_path / "notes.txt").read_text() == text


async def test_memory_stores_are_told_apart_by_name():
    assert await identity("memory://a") == await identity("MEMORY://a/") != await identity("memory://b")


async def test_postgres_urls_name_one_database(postgres_url):
    rest = postgres_url.removeprefix("postgresql")
    urls = [
        postgres_url,
        f" POSTGRES{rest}\r\n",
        f"postgresql+asyncpg{rest}&ssl=prefer&statement_cache_size=0",
        f"postgresql+psycopg2{rest}&connect_timeout=0&sslmode=disable",
    ]
    assert len({await identity(url) for url in urls}) == 1


async def test_the_url_may_name_the_connection(postgres_url):
    store = registry.store_for(f"{postgres_url}&application_name={(name := servers.unique('billing'))}")
    await store.open()
    connection = await asyncpg.connect(postgres_url)
    assert await connection.fetchval(
        "SELECT count(*) FROM pg_stat_activity WHERE application_name = $1", name
    )
    await connection.close()
    await store.close()


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"login": f"nobody:{ODD_PASSWORD}"}, r'nobody:\*\*\*@.* refused: .*"nobody"'),
        ({"path": "/absent"}, 'database "absent" does not exist'),
        ({"query": f"colour=blue&password={SECRET}"}, 'parameter "colour"'),
        ({"query": "work_mem=lots"}, 'parameter "work_mem"'),
        ({"query": "max_connections=5"}, 'parameter "max_connections"'),
        ({"query": "sslmode=always"}, "sslmode"),
        ({"query": "target_session_attrs=best"}, "target_session_attrs"),
        ({"query": "connect_timeout=soon"}, "connect_timeout must be a whole number"),
        ({"query": "pgbouncer=maybe"}, "pgbouncer must be true or false"),
        ({"query": "gssencmode=require"}, "not supported"),
        *(({"query": f"schema={name}"}, "schema must be") for name in ("a%22b", "a.b", "pg_x", "x" * 64)),
        ({"query": "sslmode=verify-full&sslrootcert=/absent.pem"}, "sslrootcert"),
    ],
)
async def test_a_wrong_postgres_url_names_the_cause(postgres_url, changes, cause, failure):
    await failure(identity(changed(postgres_url, **changes)), ConfigurationError, cause)


async def test_an_unreachable_postgres_is_named(postgres_url, closed_port, failure):
    url = changed(postgres_url, login=f"u:{ODD_PASSWORD}", port=closed_port)
    await failure(identity(url), Unavailable, rf":\*\*\*@127.0.0.1:{closed_port}/\w+ cannot be reached")


async def test_amqp_urls_name_one_virtual_host(amqp):
    base = servers.broker_url().removeprefix("amqp").rstrip("/")
    listener = await amqp.join()
    urls = [f"amqp{base}", f"amqp{base}//", f" AMQP{base}/%2f\n", f"amqp{base}/%2F?heartbeat=30"]
    for url in urls:
        await (await amqp.join(url)).send(listener, url.encode())
    await eventually(lambda: len(listener.received) == len(urls))


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"login": f"nobody:{ODD_PASSWORD}"}, r"nobody:\*\*\*@.*Login was refused"),
        ({"path": "/absent"}, "/absent cannot be used: the virtual host does not exist"),
        ({"scheme": "amqps", "query": "cafile=/absent.pem"}, "cafile"),
    ],
)
async def test_a_wrong_amqp_url_names_the_cause(amqp, changes, cause, failure):
    await failure(amqp.join(changed(servers.broker_url(), **changes)), ConfigurationError, cause)


async def test_an_unreachable_broker_is_named_in_the_log(amqp, closed_port, caplog):
    await amqp.join(changed(servers.broker_url(), login=f"u:{ODD_PASSWORD}", port=closed_port))
    [message] = caplog.messages
    assert f"waiting for the broker: RabbitMQ at amqp://u:***@127.0.0.1:{closed_port}/" in message
    assert SECRET not in message


async def test_amqps_checks_the_broker_and_shows_a_client_certificate(amqp, tmp_path, failure):
    authority, context = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(context)
    authority.configure_trust(context)
    context.verify_mode = ssl.CERT_REQUIRED
    client = authority.issue_cert("worker")
    files = {
        "cafile": authority.cert_pem,
        "certfile": client.cert_chain_pems[0],
        "keyfile": client.private_key_pem,
    }
    for name, blob in files.items():
        blob.write_to_path(tmp_path / name)
    async with Proxy(servers.broker_url(), tls=context) as proxy:
        url = changed(proxy.url, scheme="amqps")
        await failure(amqp.join(url), ConfigurationError, "certificate verify failed")
        ada = await amqp.join(changed(url, query="&".join(f"{name}={tmp_path / name}" for name in files)))
        await ada.send(ada, b"over TLS")
        await eventually(lambda: ada.received == [b"over TLS"])
        await ada.close()


@pytest.mark.parametrize(
    ("url", "nodes"),
    [
        ("pyamqp://guest@localhost//", ["amqp://guest@localhost//"]),
        ("amqp://", ["amqp://localhost"]),
        ("amqp://u:p@:5673/", ["amqp://u:p@localhost:5673/"]),
        ("amqp://u:a;b,c@one,[::1]:2/v", ["amqp://u:a;b,c@one/v", "amqp://u:a;b,c@[::1]:2/v"]),
        ("amqp://u:p@one/v; AMQPS://w:q@two/v;", ["amqp://u:p@one/v", "amqps://w:q@two/v"]),
        ("amqp://h/v?ssl=True&ssl_ca_certs=%2Fca.pem", ["amqps://h/v?cafile=%2Fca.pem"]),
        ("amqps://h/v?ssl=0&auth_mechanism=external", ["amqps://h/v?auth=external"]),
    ],
)
def test_a_broker_url_names_these_nodes(url, nodes):
    assert addresses.of(url) == nodes


@pytest.mark.parametrize(
    ("url", "cause"),
    [
        (f"amqp://u:{SECRET}@h/?cacertfile=ca.pem", "must begin amqps://"),
        (f"amqp://u:{SECRET}@one/;redis://:{SECRET}@two/", "must begin amqp://"),
        (f"amqp://u:{SECRET}@one/;u:{SECRET}@two/", "not of the form"),
        (f"amqp://u:{SECRET};amqp://{SECRET}@two/", "not of the form"),
    ],
)
def test_a_broker_url_that_would_mislead_is_refused(url, cause):
    with pytest.raises(ConfigurationError, match=cause) as caught:
        registry.transport_for(url, Wiring("app", print, list))
    assert SECRET not in str(caught.value)


async def test_postgres_urls_as_hosts_and_other_clients_write_them(postgres_url, closed_port):
    parts = urlsplit(postgres_url)
    live, dead = f"{parts.hostname}:{parts.port}", f"{parts.hostname}:{closed_port}"
    urls = [
        postgres_url,
        f"{postgres_url}&pgbouncer=TRUE&connection_limit=1&pool_timeout=20&schema=durabbit",
        f"{postgres_url}&supa=base-pooler.x&pgbouncer=false&sslmode=Prefer",
        f"{postgres_url}&keepalives=1&keepalives_idle=30&gssencmode=disable&channel_binding=prefer",
        f"{postgres_url}&options=-c%20search_path%3Dother&prepared_statement_cache_size=0&ssl=false",
        f"postgresql://{parts.username}@{dead},{live}{parts.path}?target_session_attrs=primary",
        f"postgresql://{parts.username}@{dead},{live}{parts.path}",
        f"postgresql+psycopg_async://{parts.username}@{parts.path}?host={dead}&host={live}&host={dead}",
    ]
    assert len({await identity(url) for url in urls}) == 1


async def test_each_schema_is_a_store_and_the_tables_of_others_are_left_alone(failure):
    async with servers.database() as url:
        names = ["shop", "Shop", "shop-eu", "order", "x" * 63]
        assert len({await identity(f"{url}?schema={name}") for name in [*names, *names]}) == len(names)
        connection = await asyncpg.connect(url)
        assert not await connection.fetchval("SELECT to_regnamespace('durabbit')")
        for table in ("tasks (title text)", "meta (version int)"):
            await connection.execute(f"CREATE TABLE {table}")
            await failure(identity(f"{url}?schema=public"), ConfigurationError, "a schema of its own")
        tables = await connection.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
        await connection.close()
        assert {row[0] for row in tables} == {"tasks", "meta"}
