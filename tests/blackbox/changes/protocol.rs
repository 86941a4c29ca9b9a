//! The frames of a channel with bindings, and what a new token does to it.

use belfry_test_support::changes::{
    ANN, BOB, CHANNEL, Event, Stage, Subscriber, all_of, anon, filtered, user,
};
use belfry_test_support::{Format, Frame, Socket, cases, topic};
use serde_json::{Value, json};

use super::bindings::NOT_PUBLISHED;

cases! {
    mod channels_speak_the_protocol on Stage::start();
    a_change_has_exactly_these_fields_in_both_formats,
    the_reply_lists_entries_as_sent_and_only_equal_ones_share_an_id,
    entries_with_different_select_get_separate_frames,
    a_first_generation_topic_is_one_binding,
    with_wait_a_final_error_refuses_the_join,
    a_channel_of_bad_bindings_stays_joined_without_an_ok,
    each_channel_of_a_socket_has_its_own_bindings_until_it_leaves,
    a_new_token_applies_before_the_next_change,
    a_new_token_is_checked_against_the_bindings,
    a_private_channel_has_bindings_only_if_it_may_be_joined,
    a_second_join_replaces_the_bindings_of_the_first,
    a_second_join_after_a_final_error_closes_the_first,
    a_tenant_without_a_database_refuses_bindings,
}

fn with_bindings(bindings: &[Value]) -> Value {
    json!({"config": {"postgres_changes": bindings}})
}

async fn system(socket: &mut Socket, name: &str) -> Value {
    socket.payload_of(json!([socket.join_refs[name], null, topic(name), "system"])).await
}

/// Joins without the marks. Returns the reply's entries.
async fn subscribe(socket: &mut Socket, name: &str, payload: Value) -> Value {
    let mut response = socket.ask_to_join(name, payload).await.unwrap();
    let ok = json!({"extension": "postgres_changes", "status": "ok", "channel": name,
                    "message": "Subscribed to PostgreSQL"});
    assert_eq!(system(socket, name).await, ok);
    response["postgres_changes"].take()
}

async fn pushed(socket: &mut Socket, name: &str, event: &str) -> Value {
    socket.payload_of(json!([null, null, topic(name), event])).await
}

async fn a_change_has_exactly_these_fields_in_both_formats(stage: &Stage) {
    stage.table("todos", "id int8 primary key, task text").await;
    let columns = json!([{"name": "id", "type": "int8"}, {"name": "task", "type": "text"}]);
    for format in Format::BOTH {
        let mut socket = stage.project.tenant.connect_as(format).await;
        let entries = subscribe(&mut socket, "list", with_bindings(&[all_of("todos")])).await;
        let before = stage.text("date_trunc('milliseconds', clock_timestamp())").await;
        stage
            .run(
                "insert into todos values (1, 'a'); update todos set task = 'b'; delete from todos",
            )
            .await;
        let after = stage.text("clock_timestamp() + '1 ms'").await;

        for mut data in [
            json!({"type": "INSERT", "record": {"id": 1, "task": "a"}}),
            json!({"type": "UPDATE", "record": {"id": 1, "task": "b"}, "old_record": {"id": 1}}),
            json!({"type": "DELETE", "old_record": {"id": 1}}),
        ] {
            let payload = pushed(&mut socket, "list", "postgres_changes").await;
            let at = payload["data"]["commit_timestamp"].as_str().unwrap();
            let is_the_commits = format!(
                r"'{at}' ~ '^\d{{4}}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{{3}}Z$'
                  and '{at}'::timestamptz between '{before}' and '{after}'"
            );
            assert_eq!(stage.text(&is_the_commits).await, "true", "{before} < {at} < {after}");
            let common = json!({"schema": "public", "table": "todos", "commit_timestamp": at,
                                "errors": null, "columns": columns});
            data.as_object_mut().unwrap().extend(common.as_object().unwrap().clone());
            assert_eq!(payload, json!({"ids": [entries[0]["id"]], "data": data}));
        }
    }
}

async fn the_reply_lists_entries_as_sent_and_only_equal_ones_share_an_id(stage: &Stage) {
    stage.table("echoed", "id int primary key").await;
    let terse = json!({"event": "insert", "table": "echoed", "extra": {"kept": [1]}});
    let bindings = [all_of("echoed"), terse, all_of("echoed"), filtered("echoed", " id=eq.2 ")];
    let mut subscriber = stage.subscribe(anon(), &bindings).await;
    let ids = subscriber.ids.clone();
    assert!(
        ids[0] != ids[1] && ids[0] != ids[3] && ids[1] != ids[3] && ids[0] == ids[2],
        "{ids:?}"
    );

    stage.run("insert into echoed values (1)").await;
    let change = subscriber.next_change().await;
    let is_named: Vec<_> = ids.iter().map(|id| change.ids.contains(id)).collect();
    assert_eq!(is_named, [true, true, true, false], "{change:?}");
    subscriber.expect(&[]).await;
}

async fn entries_with_different_select_get_separate_frames(stage: &Stage) {
    stage.table("split", "id int primary key, a int, b int").await;
    let selecting = |event, column| json!({"event": event, "table": "split", "select": [column]});
    let bindings = [selecting("*", "a"), selecting("*", "b"), selecting("INSERT", "a")];
    let mut subscriber = stage.subscribe(anon(), &bindings).await;

    stage.run("insert into split values (1, 2, 3)").await;
    let mut changes = subscriber.changes().await;
    changes.sort_by_key(|change| change.ids.len());
    let [with_b, with_a] = &changes[..] else { panic!("{changes:?}") };
    let ids = &subscriber.ids;
    assert_eq!((&with_b.ids[..], &with_b.data["record"]), (&ids[1..2], &json!({"id": 1, "b": 3})));
    assert!(with_a.ids == [ids[0], ids[2]] || with_a.ids == [ids[2], ids[0]], "{with_a:?}");
    assert_eq!(with_a.data["record"], json!({"id": 1, "a": 2}));
}

async fn a_first_generation_topic_is_one_binding(stage: &Stage) {
    stage.table("elder", "id int primary key, at text").await;
    let names = ["*", "public", "public:elder", "public:elder:at=eq.12:30"];
    for (name, format) in names.into_iter().zip(Format::BOTH.into_iter().cycle()) {
        let mut socket = stage.project.tenant.connect_as(format).await;
        assert!(subscribe(&mut socket, name, json!({})).await.is_array());
        stage
            .run(
                "alter table elder replica identity full;
                 insert into elder values (1, '12'); update elder set at = '12:30'; delete from elder",
            )
            .await;
        let skipped = usize::from(name.contains('='));
        for event in &["INSERT", "UPDATE", "DELETE"][skipped..] {
            let data = pushed(&mut socket, name, event).await;
            assert_eq!((&data["type"], &data["table"]), (&json!(event), &json!("elder")), "{data}");
            let record = if *event == "DELETE" { "old_record" } else { "record" };
            assert_eq!(data[record]["id"], 1, "{data}");
        }
    }
}

async fn with_wait_a_final_error_refuses_the_join(stage: &Stage) {
    stage.table("awaited", "id int primary key").await;
    let waiting = async |bindings: &[Value]| {
        let mut client = stage.client(anon(), bindings).await;
        client.payload["config"]["postgres_changes_options"] = json!({"wait": true});
        client
    };
    for (bad, error) in [
        (all_of("forgotten"), NOT_PUBLISHED),
        (filtered("awaited", "undefined"), "Error parsing `filter` params: [\"undefined\"]"),
    ] {
        let mut refused = waiting(&[all_of("awaited"), bad]).await;
        let reason = refused.try_join().await.unwrap_err();
        let start = format!("RealtimeDisabledForConfiguration: {error}");
        assert!(reason.starts_with(&start), "{reason}");
        refused.socket.expect_quiet().await;
    }

    let mut served = waiting(&[all_of("awaited")]).await;
    served.join().await;
    stage.run("insert into awaited values (1)").await;
    served.expect_rows(&[1]).await;
}

async fn a_channel_of_bad_bindings_stays_joined_without_an_ok(stage: &Stage) {
    let mut socket = stage.project.tenant.connect().await;
    let mut payload = with_bindings(&[all_of("forgotten")]);
    payload["config"]["broadcast"] = json!({"self": true});
    socket.ask_to_join("lone", payload).await.unwrap();
    let error = system(&mut socket, "lone").await;
    assert_eq!([&error["extension"], &error["status"]], ["postgres_changes", "error"]);

    socket.say("lone", "still here").await;
    socket.hear("lone", "still here").await;
}

async fn each_channel_of_a_socket_has_its_own_bindings_until_it_leaves(stage: &Stage) {
    stage.table("parity", "id int primary key").await;
    let mut socket = stage.project.tenant.connect().await;
    let only = |ids| with_bindings(&[filtered("parity", &format!("id=in.({ids})"))]);
    subscribe(&mut socket, "odd", only("1,3,5")).await;
    subscribe(&mut socket, "even", only("2,4,6")).await;
    let next_id = async |socket: &mut Socket, name| {
        pushed(socket, name, "postgres_changes").await["data"]["record"]["id"].take()
    };

    stage.run("insert into parity values (1)").await;
    assert_eq!(next_id(&mut socket, "odd").await, 1);
    socket.leave("odd").await;
    stage.run("insert into parity values (3), (2)").await;
    assert_eq!(next_id(&mut socket, "even").await, 2);
    socket.expect_quiet().await;
}

/// Returns once the server has read the token, which may be before it has answered.
async fn renew_and_hurry(subscriber: &mut Subscriber, claims: Value) -> usize {
    subscriber.renew(claims).await;
    let frames = subscriber.socket.drain().await;
    frames.iter().filter(|frame| frame.payload()["message"] == "Subscribed to PostgreSQL").count()
}

async fn a_new_token_applies_before_the_next_change(stage: &Stage) {
    stage.owned_table("diaries", "owner = auth.uid()").await;
    let mut subscriber = stage.watch(user(ANN), "diaries").await;
    for (round, name) in [BOB, ANN].into_iter().cycle().take(6).enumerate() {
        let mut oks = renew_and_hurry(&mut subscriber, user(name)).await;
        let rows = format!("({round} * 2, ann()), ({round} * 2 + 1, bob())");
        stage.run(&format!("insert into diaries values {rows}")).await;

        let mut owners = Vec::new();
        for event in subscriber.events().await {
            match event {
                Event::Subscribed => oks += 1,
                Event::Change(change) => owners.push(change.data["record"]["owner"].clone()),
                other => panic!("{other:?}"),
            }
        }
        assert_eq!((oks, json!(owners)), (1, json!([name])));
    }
}

async fn a_new_token_is_checked_against_the_bindings(stage: &Stage) {
    stage.table("wages", "id int primary key, pay int").await;
    stage.run("revoke select on wages from anon; grant select (id) on wages to anon").await;
    let mut subscriber = stage.subscribe(user(ANN), &[filtered("wages", "pay=gt.0")]).await;

    subscriber.renew(anon()).await;
    let event = subscriber.next().await;
    let cause = "invalid column for filter pay";
    assert!(matches!(&event, Event::Failed(error) if error.ends_with(cause)), "{event:?}");
    assert_eq!(subscriber.next().await, Event::Subscribed);
    stage.run("insert into wages values (1, 10)").await;
    subscriber.expect(&[]).await;

    subscriber.renew_and_wait(user(BOB)).await;
    stage.run("insert into wages values (2, 10)").await;
    subscriber.expect_rows(&[2]).await;
}

async fn a_private_channel_has_bindings_only_if_it_may_be_joined(stage: &Stage) {
    stage.table("minutes", "id int primary key").await;
    let mut subscriber = stage.client(user(ANN), &[all_of("minutes")]).await;
    subscriber.payload["config"]["private"] = json!(true);
    let reason = subscriber.try_join().await.unwrap_err();
    assert!(reason.starts_with("Unauthorized: "), "{reason}");
    stage.run("insert into minutes values (1)").await;

    stage.allow_all().await;
    subscriber.join().await;
    stage.run("insert into minutes values (2)").await;
    subscriber.expect_rows(&[2]).await;
}

async fn a_second_join_replaces_the_bindings_of_the_first(stage: &Stage) {
    stage.table("swapped", "id int primary key").await;
    let mut subscriber = stage.subscribe(anon(), &[filtered("swapped", "id=eq.1")]).await;

    subscriber.payload["config"]["postgres_changes"][0] = filtered("swapped", "id=eq.2");
    subscriber.join().await;
    stage.run("insert into swapped values (1), (2)").await;
    subscriber.expect_rows(&[2]).await;
}

/// The Python client rejoins on the error, and would do so for ever without the close.
async fn a_second_join_after_a_final_error_closes_the_first(stage: &Stage) {
    let mut socket = stage.project.tenant.connect().await;
    let payload = with_bindings(&[all_of("forgotten")]);
    socket.ask_to_join("lone", payload.clone()).await.unwrap();
    assert_eq!(system(&mut socket, "lone").await["status"], "error");
    let first = socket.join_refs["lone"].clone();

    socket.ask_to_join("lone", payload).await.unwrap();
    let frames = socket.drain().await;
    let close = Frame::Text(json!([first, first, topic("lone"), "phx_close", {}]));
    assert!(frames.contains(&close), "{frames:?}");
}

async fn a_tenant_without_a_database_refuses_bindings(stage: &Stage) {
    let mut socket = stage.project.dev.tenant.connect().await;
    let reason = socket.ask_to_join(CHANNEL, with_bindings(&[all_of("todos")])).await.unwrap_err();
    assert!(reason.starts_with("UnableToConnectToProject: "), "{reason}");
}
