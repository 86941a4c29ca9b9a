"""One channel of a stock client, and all that the client told the app about it."""

import asyncio
from collections.abc import Callable
from itertools import groupby
from typing import Any, Self
from uuid import uuid4

from realtime import AsyncRealtimeClient, RealtimeAcknowledgementStatus, RealtimeSubscribeStates
from realtime.types import BroadcastPayload, RealtimeChannelConfig

from support.wait import DEADLINE_SECONDS, until

MARKER = "marker"

Roster = dict[str, list[dict[str, Any]]]


class Room:
    def __init__(
        self,
        client: AsyncRealtimeClient,
        topic: str,
        *,
        ack: bool = False,
        hear_self: bool = False,
        key: str | None = None,
        private: bool = False,
    ) -> None:
        """Presence is on only with a `key`."""
        config: RealtimeChannelConfig = {
            "broadcast": {"ack": ack, "self": hear_self} if ack or hear_self else None,
            "presence": None if key is None else {"key": key, "enabled": True},
            "private": private,
        }
        self.client = client
        self.channel = client.channel(topic, {"config": config})
        self.channel.on_broadcast("*", self._handle_broadcast)
        self.statuses: list[str] = []
        self.errors: list[str] = []
        self.messages: list[BroadcastPayload] = []
        self._markers: set[str] = set()

    @property
    def payloads(self) -> list[dict[str, Any]]:
        return [message["payload"] for message in self.messages]

    @property
    def roster(self) -> Roster:
        """Who is present: for each key, what was tracked under it."""
        return {
            key: [{k: v for k, v in meta.items() if k != "presence_ref"} for meta in metas]
            for key, metas in self.channel.presence_state().items()
        }

    async def join(self) -> Self:
        """Subscribes, and expects to be let in at the first try."""
        assert await self._subscribe() == "SUBSCRIBED", self.errors
        return self

    async def refusal(self) -> str:
        """Subscribes, and returns the error that came instead."""
        assert await self._subscribe() == "CHANNEL_ERROR", self.statuses
        return self.errors[0]

    async def send_for_ack(self, event: str, payload: dict[str, Any]) -> object:
        """Returns "ok" or the error's response, which `send_broadcast` would not wait for."""
        answers: list[object] = []
        message = {"type": "broadcast", "event": event, "payload": payload}
        push = await self.channel.push("broadcast", message)
        push.receive(RealtimeAcknowledgementStatus.Ok, lambda _: answers.append("ok"))
        push.receive(RealtimeAcknowledgementStatus.Error, answers.append)
        await self.until("an ack", lambda: answers)
        return answers[0]

    async def flush_to(self, listener: Self) -> None:
        """Sends a marker and waits for it. What was sent before, and is unheard, is not coming."""
        marker = str(uuid4())
        await self.channel.send_broadcast(MARKER, {"id": marker})
        await listener.until("the marker", lambda: marker in listener._markers)

    async def hears(self, count: int) -> list[dict[str, Any]]:
        """Returns the payloads heard, once there are `count` or more."""
        await self.until(f"{count} broadcasts", lambda: len(self.messages) >= count)
        return self.payloads

    async def sees(self, roster: Roster) -> None:
        await self.until(f"the roster {roster}", lambda: self.roster == roster)

    async def reports_error(self, text: str) -> None:
        await self.until(f"the error {text!r}", lambda: any(text in e for e in self.errors))

    async def recovers(self) -> None:
        """Waits for a second SUBSCRIBED, which must come without the channel ever closing."""
        await self.until("the channel to rejoin", lambda: "SUBSCRIBED" in self.statuses[1:])
        changes = [status for status, _ in groupby(self.statuses)]
        assert changes == ["SUBSCRIBED", "CHANNEL_ERROR", "SUBSCRIBED"], self.statuses

    async def until(self, what: str, check: Callable[[], object]) -> None:
        await until(f"{what} on {self.channel.topic}", check, self._seen)

    def _seen(self) -> dict[str, object]:
        return {
            "statuses": self.statuses,
            "errors": self.errors,
            "roster": self.roster,
            "broadcasts": len(self.messages),
            "last broadcasts": self.messages[-5:],
        }

    async def _subscribe(self) -> str:
        await asyncio.wait_for(self.channel.subscribe(self._handle_status), DEADLINE_SECONDS)
        await self.until("an answer to the join", lambda: self.statuses)
        return self.statuses[0]

    def _handle_status(self, status: RealtimeSubscribeStates, error: Exception | None) -> None:
        self.statuses.append(status.name)
        if error is not None:
            self.errors.append(str(error))

    def _handle_broadcast(self, message: BroadcastPayload) -> None:
        if message["event"] == MARKER:
            self._markers.add(message["payload"]["id"])
        else:
            self.messages.append(message)
