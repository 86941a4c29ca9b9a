from support.room import Room


async def test_a_broadcast_reaches_the_others_and_not_the_sender(connect):
    ann = await Room(connect(), "room").join()
    bob = await Room(connect(), "room").join()
    payload = {"text": 'naïve "🔔"\n', "list": [1, -2.5, None, True], "big": 2**63 + 1}

    await ann.channel.send_broadcast("said", payload)
    await ann.flush_to(bob)
    await bob.flush_to(ann)

    assert bob.messages == [{"event": "said", "payload": payload}]
    assert ann.messages == []


async def test_a_broadcast_stays_in_its_channel(connect):
    ann, bob = connect(), connect()
    ann_red, ann_blue = await Room(ann, "red").join(), await Room(ann, "blue").join()
    bob_red, bob_blue = await Room(bob, "red").join(), await Room(bob, "blue").join()

    await ann_red.channel.send_broadcast("said", {"n": 1})
    await ann_blue.flush_to(bob_blue)

    assert await bob_red.hears(1) == [{"n": 1}]
    assert bob_blue.messages == []


async def test_order_is_kept(connect):
    ann = await Room(connect(), "room").join()
    bob = await Room(connect(), "room").join()
    sent = [{"n": n} for n in range(500)]

    for payload in sent:
        await ann.channel.send_broadcast("said", payload)
    await ann.flush_to(bob)

    assert bob.payloads == sent


async def test_a_sender_with_self_has_its_copy_by_the_ack(connect):
    ann = await Room(connect(), "room", ack=True, hear_self=True).join()

    assert await ann.send_for_ack("said", {"n": 1}) == "ok"

    assert ann.payloads == [{"n": 1}]


async def test_an_oversized_broadcast_gets_an_error_code_and_the_channel_lives(server, connect):
    await server.configure(max_payload_size_in_kb=1)
    ann = await Room(connect(), "room", ack=True).join()
    bob = await Room(connect(), "room").join()

    answer = await ann.send_for_ack("said", {"text": "x" * 2000})
    await ann.flush_to(bob)

    assert answer == {"error": "payload_size_exceeded"}
    assert bob.messages == []
    assert ann.statuses == ["SUBSCRIBED"]


async def test_http_send_needs_no_socket(connect):
    bob = await Room(connect(), "team/7").join()
    ann = Room(connect(), "team/7")

    await ann.channel.http_send("said", {"n": 1})

    assert await bob.hears(1) == [{"n": 1}]
    assert not ann.client.is_connected
