from uuid import uuid4

import pytest

from support.room import Room
from support.tokens import sign

ANN, BOB = str(uuid4()), str(uuid4())


@pytest.fixture(autouse=True)
async def todos(database):
    await database.execute("""
        create table todos (id bigint primary key, owner uuid, task text);
        alter table todos enable row level security;
        create policy readers on todos for select using (owner = auth.uid());
        alter publication supabase_realtime add table todos""")


def bind(room, event="*", **binding):
    """Returns the list that the binding's changes are put in."""
    changes = []
    room.channel.on_postgres_changes(event, lambda it: changes.append(it["data"]), **binding)
    return changes


def gists(changes):
    return [(it["type"], (it.get("record") or it["old_record"])["id"]) for it in changes]


async def room_of(user, server, connect):
    room = Room(connect(), "todos")
    await room.client.set_auth(sign(server.jwt_secret, sub=user))
    return room


async def test_a_user_gets_each_change_to_their_own_rows(server, connect, database):
    ann = await room_of(ANN, server, connect)
    changes = bind(ann, table="todos")
    await ann.join()
    big = 2**53 + 1

    await database.execute("insert into todos values (1, %s), (%s, %s)", [BOB, big, ANN])
    await database.execute("update todos set task = 'dry'")
    await database.execute("delete from todos where id = %s", [big])

    await ann.until("three changes", lambda: len(changes) >= 3)
    assert gists(changes) == [("INSERT", big), ("UPDATE", big), ("DELETE", big)]
    assert changes[1] == {
        "schema": "public",
        "table": "todos",
        "type": "UPDATE",
        "commit_timestamp": changes[1]["commit_timestamp"],
        "errors": None,
        "columns": [
            {"name": "id", "type": "int8"},
            {"name": "owner", "type": "uuid"},
            {"name": "task", "type": "text"},
        ],
        "record": {"id": big, "owner": ANN, "task": "dry"},
        "old_record": {"id": big},
    }


async def test_each_binding_of_a_channel_gets_its_own(server, connect, database):
    ann = await room_of(ANN, server, connect)
    filtered = bind(ann, table="todos", filter="task=in.(wash,dry)")
    narrow = bind(ann, "INSERT", table="todos", select=["task"])
    deletes = bind(ann, "DELETE", schema="public")
    await ann.join()

    await database.execute("insert into todos values (1, %s, 'wash'), (2, %s, 'iron')", [ANN, ANN])
    await database.execute("delete from todos where id = 2")

    await ann.until("the delete", lambda: deletes)
    assert gists(filtered) == [("INSERT", 1)]
    assert [it["record"] for it in narrow] == [{"id": 1, "task": "wash"}, {"id": 2, "task": "iron"}]
    assert gists(deletes) == [("DELETE", 2)]


async def test_a_new_token_changes_what_arrives(server, connect, database):
    room = await room_of(ANN, server, connect)
    changes, notices = bind(room, table="todos"), []
    room.channel.on_system(lambda notice: notices.append(notice.message))
    await room.join()

    await room.client.set_auth(sign(server.jwt_secret, sub=BOB))
    await room.until("the new subscription", lambda: notices == ["Subscribed to PostgreSQL"] * 2)
    await database.execute("insert into todos values (1, %s), (2, %s)", [ANN, BOB])

    await room.until("a change", lambda: changes)
    assert gists(changes) == [("INSERT", 2)]


async def test_a_change_that_cannot_be_judged_makes_the_client_rejoin(server, connect, database):
    await database.execute("create policy fussy on todos as restrictive using (1 / id >= 0)")
    ann = await room_of(ANN, server, connect)
    changes = bind(ann, table="todos")
    await ann.join()

    await database.execute("insert into todos values (0, %s)", [ANN])
    await ann.recovers()
    await database.execute("insert into todos values (1, %s)", [ANN])

    await ann.until("a change", lambda: changes)
    assert "SQLSTATE 22012" in ann.errors[0]
    assert gists(changes) == [("INSERT", 1)]
