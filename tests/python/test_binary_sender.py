import json

from support.binary_sender import Encoding, binary_sender
from support.room import Room


async def test_json_in_a_binary_frame_arrives_as_an_ordinary_broadcast(server, connect):
    bob = await Room(connect(), "room").join()
    event, payload = 'café "open"', {"text": "naïve 🔔", "list": [1, None]}

    async with binary_sender(server, "room") as ann:
        encoded = json.dumps(payload, ensure_ascii=False).encode()
        assert await ann.send(event, Encoding.JSON, encoded) == "ok"

    await bob.hears(1)
    assert bob.messages == [{"event": event, "payload": payload}]


async def test_bytes_are_skipped_and_the_channel_goes_on(server, connect):
    bob = await Room(connect(), "room").join()

    async with binary_sender(server, "room") as ann:
        assert await ann.send("blob", Encoding.BYTES, b"\x00\xff\x80") == "ok"
        assert await ann.send("said", Encoding.JSON, b'{"n": 1}') == "ok"

    assert await bob.hears(1) == [{"n": 1}]
    assert bob.statuses == ["SUBSCRIBED"]


async def test_broken_json_is_refused_and_never_spliced_into_a_text_frame(server, connect):
    bob = await Room(connect(), "room").join()

    async with binary_sender(server, "room") as ann:
        for broken in (b'{"n":', b'{}, "event": "other"', b'{"text": "\xff"}'):
            assert await ann.send("said", Encoding.JSON, broken) == {"error": "invalid_payload"}
        assert await ann.send("said", Encoding.JSON, b'{"n": 1}') == "ok"

    assert await bob.hears(1) == [{"n": 1}]
