"""Each test has a server of its own, so that it may change limits or restart it."""

import os
from collections.abc import AsyncIterator, Callable
from pathlib import Path

import pytest
from psycopg import AsyncConnection
from realtime import AsyncRealtimeClient

from support.server import Server

# The client's libraries would send even loopback traffic through a configured proxy.
os.environ["no_proxy"] = "127.0.0.1"


@pytest.fixture
async def server(tmp_path: Path, request: pytest.FixtureRequest) -> AsyncIterator[Server]:
    server = Server(tmp_path, has_postgres="database" in request.fixturenames)
    try:
        await server.start()
        yield server
    finally:
        try:
            await server.stop()
        finally:
            # pytest shows this only for a test that failed.
            print(f"The server's log:\n{server.log}")


@pytest.fixture
async def database(server: Server) -> AsyncIterator[AsyncConnection]:
    """The tenant's, as its owner. Only a test that asks for it has one."""
    async with await AsyncConnection.connect(server.db_url, autocommit=True) as connection:
        yield connection


@pytest.fixture
async def connect(
    server: Server, caplog: pytest.LogCaptureFixture
) -> AsyncIterator[Callable[[], AsyncRealtimeClient]]:
    """Makes stock clients, and fails a test in which one of them could not read a frame."""
    clients: list[AsyncRealtimeClient] = []

    def new_client() -> AsyncRealtimeClient:
        client = AsyncRealtimeClient(
            server.url, server.anon_key, initial_backoff=0.2, max_retries=8
        )
        clients.append(client)
        return client

    yield new_client
    for client in clients:
        await client.close()
    logged = [record.getMessage() for record in caplog.get_records("call")]
    assert [line for line in logged if line.startswith("Unrecognized message")] == []
