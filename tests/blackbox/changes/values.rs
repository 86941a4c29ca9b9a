//! The cases of `tests/vectors/postgres-changes.json`, and values under a database's own settings.

use std::collections::BTreeMap;

use belfry_test_support::changes::{Change, Event, Stage, anon, filtered, insert};
use belfry_test_support::connect::Postgres;
use serde_json::value::RawValue;
use serde_json::{Value, json};

/// JSON whose numbers keep their digits.
#[derive(Debug, PartialEq)]
enum Exact {
    Object(BTreeMap<String, Exact>),
    Array(Vec<Exact>),
    String(String),
    Literal(String),
}

impl Exact {
    fn parse(json: &str) -> Self {
        match json.as_bytes()[0] {
            b'{' => {
                let fields: BTreeMap<String, &RawValue> = serde_json::from_str(json).unwrap();
                let exact = |(key, value): (_, &RawValue)| (key, Self::parse(value.get()));
                Self::Object(fields.into_iter().map(exact).collect())
            }
            b'[' => {
                let items: Vec<&RawValue> = serde_json::from_str(json).unwrap();
                Self::Array(items.iter().map(|item| Self::parse(item.get())).collect())
            }
            b'"' => Self::String(serde_json::from_str(json).unwrap()),
            _ => Self::Literal(json.into()),
        }
    }

    fn record_of(change: &Change) -> Self {
        let Self::Array(mut frame) = Self::parse(&change.text) else { panic!("{change:?}") };
        ["data", "record"].iter().fold(frame.remove(4), |value, &key| match value {
            Self::Object(mut fields) => fields.remove(key).unwrap(),
            _ => panic!("{change:?}"),
        })
    }
}

/// With a table `v_N (id, v)` for the case numbered N.
async fn stage_for(section: &str) -> (Stage, Vec<Value>) {
    let vectors: Value =
        serde_json::from_str(include_str!("../../vectors/postgres-changes.json")).unwrap();
    let cases = vectors[section].as_array().unwrap().clone();
    assert!(!cases.is_empty());
    let postgres = Postgres::with_settings(&["timezone=UTC"]).await;
    let stage = Stage::on(postgres, json!({}), "").await;
    for statement in vectors["setup"].as_array().unwrap() {
        stage.run(text(statement)).await;
    }
    for (number, case) in cases.iter().enumerate() {
        let columns = format!("id integer primary key, v {}", text(&case["type"]));
        stage.table(&format!("v_{number}"), &columns).await;
    }
    (stage, cases)
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}

/// Belfry's answer where it differs on purpose, or else upstream's.
fn answer<'a>(case: &'a Value, key: &str) -> &'a str {
    text(case.get("belfry").unwrap_or(&case[key]))
}

#[tokio::test]
async fn every_value_is_on_the_wire_as_its_vector_says() {
    let (stage, cases) = stage_for("values").await;
    let mut subscriber = stage.subscribe(anon(), &[json!({"schema": "public"})]).await;
    let mut wrong = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        stage.run(&format!("insert into v_{number} values (1, {})", text(&case["sql"]))).await;
        let record = Exact::parse(&format!(r#"{{"id": 1, "v": {}}}"#, answer(case, "wire")));
        let columns =
            json!([{"name": "id", "type": "int4"}, {"name": "v", "type": case["reported"]}]);
        match &subscriber.events().await[..] {
            [Event::Change(change)]
                if Exact::record_of(change) == record && change.data["columns"] == columns => {}
            other => {
                wrong.push(format!("{case}\n  got {other:?}"));
                subscriber.recover().await;
            }
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

fn is_the_error_of(case: &Value, error: &str) -> bool {
    match case["stage"].as_str() {
        Some("parse") => error == case["error"],
        Some("subscribe") => error.split_once("]. Exception: ERROR ").is_some_and(|(_, cause)| {
            let message = cause.split("\n\n").next().unwrap();
            message.starts_with(&format!("{} (", text(&case["code"])))
                && message.ends_with(&format!(") {}", text(&case["error"])))
        }),
        // Upstream accepts these, so it has no text to match.
        _ => error.starts_with("Unable to subscribe to changes with given parameters."),
    }
}

#[tokio::test]
async fn every_filter_decides_as_its_vector_says() {
    let (stage, cases) = stage_for("filters").await;
    let mut wrong = Vec::new();
    for (number, case) in cases.iter().enumerate() {
        let binding = filtered(&format!("v_{number}"), text(&case["filter"]));
        let mut subscriber = stage.client(anon(), &[binding]).await;
        let errors = subscriber.join_with_errors().await;
        stage.run(&format!("insert into v_{number} values (1, {})", text(&case["sql"]))).await;
        let events = subscriber.events().await;
        let result = match (&errors[..], &events[..]) {
            ([], [Event::Change(change)]) if change.ids == subscriber.ids => "match",
            ([], []) => "no match",
            ([error], []) if is_the_error_of(case, error) => "error",
            _ => "none of these",
        };
        if result != answer(case, "result") {
            wrong.push(format!("{case}\n  got {errors:?} and {events:?}"));
        }
    }
    assert!(wrong.is_empty(), "{}", wrong.join("\n"));
}

#[tokio::test]
async fn values_survive_a_database_with_settings_of_its_own() {
    let postgres = Postgres::with_settings(&[
        "timezone=Asia/Kolkata",
        "datestyle=SQL,DMY",
        "intervalstyle=sql_standard",
        "bytea_output=escape",
        "extra_float_digits=-3",
    ])
    .await;
    let stage = Stage::on(postgres, json!({}), "").await;
    let columns = "id int primary key, at timestamptz, day date, span interval, bytes bytea, \
                   sum float8";
    stage.table("styled", columns).await;
    let policy = "at = '2024-02-01 11:14:15Z' and day = '2024-02-01' and span = '-1 day -2 hours'
                  and bytes = '\\x01ff' and sum > 0.3::float8";
    stage.protect("styled", policy).await;
    let mut subscriber = stage.subscribe(anon(), &[filtered("styled", "day=eq.2024-02-01")]).await;

    stage
        .run(
            "insert into styled values (1, '2024-02-01 13:14:15+02', '2024-02-01',
               '-1 day -2 hours', '\\x01ff', 0.1::float8 + 0.2::float8)",
        )
        .await;
    let record = json!({"id": 1, "at": "2024-02-01T16:44:15+05:30", "day": "2024-02-01",
                        "span": "-1 days -02:00:00", "bytes": "01ff", "sum": 0.1 + 0.2});
    subscriber.expect(&[insert(record)]).await;
}

#[tokio::test]
async fn big_numbers_keep_every_digit_and_filters_tell_them_apart() {
    const DIGITS: &str = "123456789012345678901234567890";
    let stage = Stage::start().await;
    stage.table("big", "id int8 primary key, amount numeric").await;
    let mut all = stage.watch(anon(), "big").await;
    let mut one = stage.subscribe(anon(), &[filtered("big", "id=eq.9007199254740993")]).await;

    let ids = [9_007_199_254_740_992, 9_007_199_254_740_993];
    stage.run(&format!("insert into big select unnest(array{ids:?}), {DIGITS}")).await;
    let found: Vec<_> = all.changes().await.iter().map(Exact::record_of).collect();
    assert_eq!(
        found,
        ids.map(|id| Exact::parse(&format!(r#"{{"id": {id}, "amount": {DIGITS}}}"#)))
    );
    one.expect_rows(&ids[1..]).await;
}
