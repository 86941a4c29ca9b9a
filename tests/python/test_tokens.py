import time

from support.room import Room
from support.tokens import in_seconds, sign


async def test_expiry_interrupts_only_the_channel_that_was_not_renewed(server, connect):
    ann = await Room(connect(), "room", ack=True).join()
    exp = in_seconds(3)
    punctual, late = Room(connect(), "room"), Room(connect(), "room")
    for room in (punctual, late):
        await room.client.set_auth(sign(server.jwt_secret, exp))
        await room.join()
    await punctual.client.set_auth(sign(server.jwt_secret))
    await ann.send_for_ack("said", {"when": "before"})

    await late.reports_error("Token has expired")
    assert time.time() >= exp
    await ann.send_for_ack("said", {"when": "expired"})
    await late.client.set_auth(sign(server.jwt_secret))
    await late.recovers()
    await ann.send_for_ack("said", {"when": "renewed"})

    assert [p["when"] for p in await late.hears(2)] == ["before", "renewed"]
    assert [p["when"] for p in await punctual.hears(3)] == ["before", "expired", "renewed"]
    assert punctual.statuses == ["SUBSCRIBED"]


async def test_a_join_with_a_stale_token_succeeds_once_it_is_renewed(server, connect):
    bob = Room(connect(), "room", hear_self=True)
    await bob.client.set_auth(sign(server.jwt_secret, in_seconds(-60)))

    assert "InvalidJWTToken: Token has expired" in await bob.refusal()
    await bob.client.set_auth(sign(server.jwt_secret))

    await bob.until("a retry to succeed", lambda: "SUBSCRIBED" in bob.statuses)
    await bob.flush_to(bob)


async def test_renewal_with_someone_elses_signature_ends_the_channel(connect):
    bob = await Room(connect(), "room").join()

    await bob.client.set_auth(sign("another secret"))

    await bob.until("the channel to close", lambda: "CLOSED" in bob.statuses)
    assert "Failed to validate JWT signature" in bob.errors[0]
