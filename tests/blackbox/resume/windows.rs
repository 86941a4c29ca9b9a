//! A window is its subscriber's `SELECT … ORDER BY … LIMIT`, whatever is written, and across cuts.

use belfry_test_support::changes::{ANN, Dice, Stage, all_of, anon, seeds, user};
use belfry_test_support::{Tenant, cases, eventually};
use serde_json::{Value, json};

use super::client::Resumer;

const ROUNDS: usize = 12;

/// Each as a binding has it, and as SQL.
const ORDERS: [(&str, &str); 8] = [
    ("rank", "rank, id"),
    ("rank.desc", "rank desc, id desc"),
    ("at.desc.nullslast", "at desc nulls last, id desc"),
    ("word", "word, id"),
    ("price.desc,rank.asc.nullsfirst", "price desc, rank nulls first, id"),
    ("is_open,ratio.desc", "is_open, ratio desc, id desc"),
    ("mood,at", "mood, at, id"),
    ("id.desc", "id desc"),
];

/// Few values for each column, so that many rows tie.
const VALUES: [(&str, &[&str]); 8] = [
    ("room", &["1", "1", "2", "3"]),
    ("rank", &["null", "-1", "0", "2", "10"]),
    ("at", &["null", "'2026-01-01'", "'2026-01-01 00:00:00.5'", "'1960-05-05'", "'infinity'"]),
    ("word", &["null", "'a'", "'B'", "'é'", "''"]),
    ("price", &["null", "1.0", "1.00", "9", "10"]),
    ("is_open", &["null", "true", "false"]),
    ("ratio", &["null", "0", "'-0'", "-1.5", "'NaN'"]),
    ("mood", &["'sad'", "'glad'"]),
];

cases! {
    mod with_a_database on Stage::with(json!({}), "access_check=100");
    it_equals_the_subscribers_select,
    an_order_that_cannot_be_served_is_refused_by_name,
}

fn window(table: &str, options: Value) -> Value {
    let mut binding = all_of(table);
    (binding["snapshot"], binding["leave"]) = (json!(true), json!(true));
    binding.as_object_mut().unwrap().extend(options.as_object().unwrap().clone());
    binding
}

struct Follower {
    client: Resumer,
    limit: usize,
    /// The subscriber's own query.
    sql: String,
    rows: Vec<Value>,
}

impl Follower {
    async fn draw(dice: &mut Dice, tenant: &Tenant, table: &str, name: usize) -> Self {
        let ((order, by), limit) = (dice.pick(&ORDERS), dice.number(1..=5));
        let (filter, condition) = dice.pick(&[("", "true"), ("rank=gte.0", "rank >= 0")]);
        let binding = window(table, json!({"order": order, "limit": limit, "filter": filter}));
        let config = json!({"postgres_changes": [binding]});
        let mut client = Resumer::start(tenant, &name.to_string(), user(ANN), config).await;
        let sql = format!(
            "select coalesce(json_agg(json_build_array(id, revision)), '[]') from
             (select * from {table} where {condition} and room in (select room from members)
              order by {by} limit {limit}) as rows"
        );
        let mut rows = Vec::new();
        while let Value::Object(data) = client.next_payload().await["data"].take() {
            rows.push(json!([data["record"]["id"], data["record"]["revision"]]));
        }
        Self { client, limit, sql, rows }
    }

    async fn catch_up(&mut self) {
        for payload in self.client.drain().await {
            let data = payload.get("data").unwrap_or_else(|| panic!("{payload}, for {}", self.sql));
            let row = if data["type"] == "DELETE" { &data["old_record"] } else { &data["record"] };
            self.rows.retain(|own| own[0] != row["id"]);
            if let Some(index) = data["index"].as_u64() {
                assert_ne!(row["room"], 3, "she was never in that room");
                self.rows.insert(index as usize, json!([row["id"], row["revision"]]));
            }
            assert!(self.rows.len() <= self.limit);
        }
    }
}

fn draw_write(dice: &mut Dice, table: &str) -> String {
    let id = dice.number(1..=14);
    let is_insert = dice.percent(45);
    let columns = dice.some(if is_insert { 100 } else { 30 }, VALUES);
    let values = Vec::from_iter(columns.iter().map(|(_, values)| dice.pick(values)));
    if is_insert {
        format!("insert into {table} values ({id}, {}) on conflict do nothing", values.join(", "))
    } else if dice.percent(30) {
        format!("delete from {table} where id = {id}")
    } else {
        let set =
            columns.iter().zip(values).map(|((name, _), value)| format!(", {name} = {value}"));
        format!("update {table} set revision = default{} where id = {id}", String::from_iter(set))
    }
}

async fn it_equals_the_subscribers_select(stage: &Stage) {
    let tenant = &stage.project.tenant;
    stage.run("create type mood as enum ('sad', 'glad')").await;
    stage.table("members", "room int primary key").await;
    stage.run("insert into members values (1)").await;
    for seed in seeds(3) {
        eprintln!("BELFRY_TEST_SEEDS={seed}");
        let (mut dice, table) = (Dice::new(seed), format!("cards_{seed}"));
        let columns =
            "id int primary key, room int, rank int, at timestamptz, word text collate linguistic,
                         price numeric, is_open bool, ratio float8, mood mood, revision serial";
        stage.table(&table, columns).await;
        stage.protect(&table, "room in (select room from members)").await;
        let mut followers = Vec::new();
        for name in 0..8 {
            stage.run(&[(); 3].map(|()| draw_write(&mut dice, &table)).join(";")).await;
            followers.push(Follower::draw(&mut dice, tenant, &table, name).await);
        }
        for _ in 0..ROUNDS {
            dice.some(25, &mut followers).into_iter().for_each(|it| it.client.cut());
            for _ in 0..dice.number(1..=3) {
                let writes = (0..dice.number(1..=4)).map(|_| draw_write(&mut dice, &table));
                stage.run(&Vec::from_iter(writes).join(";")).await;
            }
            if dice.percent(35) {
                // A version whose policy's answer changes as it is replaced would be a gap.
                stage.watch(anon(), &table).await.events().await;
                let room = dice.number(1..=2);
                let toggle = format!(
                    "with gone as (delete from members where room = {room} returning 1)
                     insert into members select {room} where not exists (table gone)"
                );
                stage.run(&toggle).await;
                stage.watch(anon(), &table).await;
            }
            for follower in &mut followers {
                if follower.client.socket.is_none() {
                    assert_eq!(follower.client.rejoin(tenant).await, "resumed");
                }
                let expected: Value =
                    serde_json::from_str(&stage.text(&follower.sql).await).unwrap();
                eventually(&format!("{expected} from {}", follower.sql), async || {
                    follower.catch_up().await;
                    (expected == json!(follower.rows)).then_some(()).ok_or(json!(follower.rows))
                })
                .await;
            }
        }
    }
}

/// It has a server of its own, since it counts that server's snapshots.
#[tokio::test]
async fn rows_that_come_first_cost_no_query_and_later_ones_are_not_sent() {
    let stage = Stage::start().await;
    stage.table("log", "id int primary key, at timestamptz").await;
    stage.run("insert into log select n, to_timestamp(n) from generate_series(1, 50000) n; create index on log (at)").await;
    let binding = window("log", json!({"order": "at.desc", "limit": 2, "select": ["id"]}));
    let config = json!({"postgres_changes": [binding]});
    let mut ann = Resumer::start(&stage.project.tenant, "log", anon(), config).await;
    ann.expect(json!([["INSERT", 50000], ["INSERT", 49999], "Snapshot complete"])).await;
    let snapshots =
        async || stage.project.dev.metrics().await.value("belfry_snapshots_total", &[]).unwrap();
    let before = snapshots().await;

    stage.run("delete from log where id = 7; insert into log values (0, to_timestamp(0)), (50001, now())").await;
    ann.expect(json!([["DELETE", 49999], ["INSERT", 50001]])).await;
    assert_eq!(snapshots().await, before);
    stage.run("delete from log where id = 50001").await;
    ann.expect(json!([["DELETE", 50001], ["INSERT", 49999]])).await;
    ann.expect_quiet().await;
}

async fn an_order_that_cannot_be_served_is_refused_by_name(stage: &Stage) {
    stage.table("odd", "id int primary key, data json, secret int").await;
    stage.run("revoke select on odd from anon; grant select (id, data) on odd to anon").await;
    for (options, words) in [
        (json!({"order": "secret"}), "invalid column for order secret"),
        (json!({"order": "id; drop table odd"}), "invalid column for order id; drop"),
        (json!({"order": "id,"}), "Error parsing `order` params"),
        (json!({"limit": 0}), "Error parsing `limit` params"),
        (json!({"limit": 5, "leave": false}), "they need `snapshot` and `leave`"),
    ] {
        let error = stage.error_of(anon(), window("odd", options)).await;
        assert!(error.contains(words), "{error}");
    }
    let config = json!({"postgres_changes": [window("odd", json!({"order": "data"}))]});
    let error = Resumer::start(&stage.project.tenant, "odd", anon(), config).await.next().await;
    assert!(error.as_str().unwrap().contains("cannot be sorted by `order`"), "{error}");
}
