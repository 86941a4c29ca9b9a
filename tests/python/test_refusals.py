import pytest
from realtime import AsyncRealtimeClient
from realtime.exceptions import RealtimeHTTPError
from websockets.exceptions import InvalidStatus

from support.room import Room
from support.tokens import sign


async def test_a_private_channel_without_a_database_is_refused_and_the_client_can_go_on(connect):
    ann = connect()

    error = await Room(ann, "secret", private=True).refusal()

    assert "UnableToConnectToProject" in error
    await Room(ann, "open").join()


async def test_a_postgres_changes_binding_without_a_database_is_refused(connect):
    room = Room(connect(), "todos")
    room.channel.on_postgres_changes("*", print, schema="public", table="todos")

    error = await room.refusal()

    assert "UnableToConnectToProject" in error


async def test_one_channel_too_many_is_refused(server, connect):
    await server.configure(max_channels_per_client=1)
    first = await Room(connect(), "first").join()

    error = await Room(first.client, "second").refusal()

    assert "ChannelRateLimitReached: Too many channels" in error


async def test_a_key_signed_by_someone_else_opens_no_socket_and_sends_nothing(server):
    stranger = AsyncRealtimeClient(server.url, sign("another secret"), auto_reconnect=False)

    with pytest.raises(InvalidStatus, match="HTTP 401"):
        await stranger.connect()
    with pytest.raises(RealtimeHTTPError, match="Unauthorized"):
        await stranger.channel("room").http_send("said", {"n": 1})
