"""A sender of protocol 2.0.0's binary frames, which supabase-js uses and this client does not."""

import asyncio
import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from enum import IntEnum

from websockets.asyncio.client import ClientConnection, connect

from support.server import Server
from support.wait import DEADLINE_SECONDS

BROADCAST_PUSH = 3
REF = "1"


class Encoding(IntEnum):
    BYTES = 0
    JSON = 1


class BinarySender:
    def __init__(self, socket: ClientConnection, topic: str) -> None:
        self._socket = socket
        self._topic = f"realtime:{topic}"

    async def join(self) -> None:
        payload = {"config": {"broadcast": {"ack": True}}}
        assert await self._ask(json.dumps([REF, REF, self._topic, "phx_join", payload])) == "ok"

    async def send(self, event: str, encoding: Encoding, payload: bytes) -> object:
        """Returns "ok", or the error's response."""
        join_ref, metadata = REF, ""
        fields = [text.encode() for text in (join_ref, REF, self._topic, event, metadata)]
        header = bytes([BROADCAST_PUSH, *map(len, fields), encoding])
        return await self._ask(b"".join([header, *fields, payload]))

    async def _ask(self, frame: str | bytes) -> object:
        await self._socket.send(frame)
        answer = await asyncio.wait_for(self._socket.recv(), DEADLINE_SECONDS)
        *_, event, reply = json.loads(answer)
        assert event == "phx_reply", answer
        return "ok" if reply["status"] == "ok" else reply["response"]


@asynccontextmanager
async def binary_sender(server: Server, topic: str) -> AsyncIterator[BinarySender]:
    address = server.url.replace("http", "ws", 1)
    async with connect(f"{address}/websocket?vsn=2.0.0&apikey={server.anon_key}") as socket:
        sender = BinarySender(socket, topic)
        await sender.join()
        yield sender
