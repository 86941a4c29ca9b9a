import pytest

from support.room import Room


async def restart(server):
    await server.stop()
    await server.start()


async def reload_tenant(server):
    await server.reload_tenant()


@pytest.mark.parametrize("disturb", [restart, reload_tenant])
async def test_clients_come_back_by_themselves(server, connect, disturb):
    ann = await Room(connect(), "room", key="ann").join()
    bob = await Room(connect(), "room", key="bob").join()
    await ann.channel.track({"visit": 1})
    await bob.channel.track({"visit": 1})
    await bob.sees({"ann": [{"visit": 1}], "bob": [{"visit": 1}]})

    await disturb(server)

    await ann.recovers()
    await bob.recovers()
    await ann.channel.send_broadcast("said", {"n": 1})
    assert await bob.hears(1) == [{"n": 1}]
    # Only Ann tracks again, so Bob's entry goes.
    await ann.channel.track({"visit": 2})
    await bob.sees({"ann": [{"visit": 2}]})


async def test_a_channel_that_tracks_too_often_is_told_and_resumes(server, connect):
    await server.configure(max_client_presence_events_per_window=None)
    ann = await Room(connect(), "room", key="ann").join()
    bob = await Room(connect(), "room").join()

    for n in range(6):
        await ann.channel.track({"n": n})

    await ann.recovers()
    assert "Client presence rate limit exceeded" in ann.errors[0]
    await bob.flush_to(ann)
