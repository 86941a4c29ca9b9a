from support.room import Room


async def test_track_and_untrack_fire_join_leave_and_sync(connect):
    events = []
    watcher = Room(connect(), "room", key="watcher")
    watcher.channel.on_presence_sync(lambda: events.append("sync"))
    watcher.channel.on_presence_join(lambda key, *_: events.append(f"{key} joins"))
    watcher.channel.on_presence_leave(lambda key, *_: events.append(f"{key} leaves"))
    await watcher.join()
    ann = await Room(connect(), "room", key="ann").join()

    await ann.channel.track({"mood": "ok"})
    await watcher.sees({"ann": [{"mood": "ok"}]})
    await ann.channel.untrack()
    await watcher.sees({})

    assert events == ["sync", "ann joins", "sync", "ann leaves", "sync"]


async def test_a_new_payload_replaces_the_old_also_for_a_later_joiner(connect):
    ann = await Room(connect(), "room", key="ann").join()

    await ann.channel.track({"mood": "ok", "typing": True})
    await ann.sees({"ann": [{"mood": "ok", "typing": True}]})
    await ann.channel.track({"mood": "busy"})
    await ann.sees({"ann": [{"mood": "busy"}]})

    late = await Room(connect(), "room", key="late").join()
    await late.sees({"ann": [{"mood": "busy"}]})


async def test_a_shared_key_keeps_the_entry_of_the_client_that_stays(connect):
    phone = await Room(connect(), "room", key="ann").join()
    laptop = await Room(connect(), "room", key="ann").join()
    await phone.channel.track({"on": "phone"})
    await laptop.sees({"ann": [{"on": "phone"}]})
    await laptop.channel.track({"on": "laptop"})
    await laptop.sees({"ann": [{"on": "phone"}, {"on": "laptop"}]})

    for n in range(3):
        await phone.channel.track({"on": "phone", "n": n})
    await phone.client.close()

    await laptop.sees({"ann": [{"on": "laptop"}]})


async def test_leaving_a_channel_removes_the_entry(connect):
    watcher = await Room(connect(), "room", key="watcher").join()
    ann = await Room(connect(), "room", key="ann").join()
    await ann.channel.track({})
    await watcher.sees({"ann": [{}]})

    await ann.channel.unsubscribe()

    await watcher.sees({})
    await ann.until("the channel to close", lambda: "CLOSED" in ann.statuses)
