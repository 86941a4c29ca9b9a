//! `numbers: "text"`: the types that a double would round come as strings.

use belfry_test_support::changes::{Stage, all_of, anon};
use serde_json::json;

use super::with;

#[tokio::test]
async fn big_numbers_come_as_text_to_those_who_ask() {
    let stage = Stage::start().await;
    stage.run("create domain cents as int8").await;
    let columns = "id int8 primary key, price numeric, nothing numeric, paid cents, ids int8[], \
                   small int, ratio float8, data jsonb";
    stage.table("ledger", columns).await;
    let mut both = stage
        .subscribe(anon(), &[with("ledger", json!({"numbers": "text"})), all_of("ledger")])
        .await;
    stage
        .run(
            r#"insert into ledger values (9007199254740993, 123456789012345678901234567890.10, null,
                   5, '{9007199254740993,NULL}', 1, 0.5, '{"n": 1}')"#,
        )
        .await;

    let record = json!({
        "id": "9007199254740993", "price": "123456789012345678901234567890.10", "nothing": null,
        "paid": "5", "ids": ["9007199254740993", null], "small": 1, "ratio": 0.5, "data": {"n": 1},
    });
    let mut changes = both.changes().await;
    changes.sort_by_key(|change| change.ids != both.ids[..1]);
    let [as_text, as_numbers] = &changes[..] else { panic!("{changes:?}") };
    assert_eq!(as_text.data["record"], record);
    let types: Vec<_> =
        as_text.data["columns"].as_array().unwrap().iter().map(|it| &it["type"]).collect();
    assert_eq!(
        json!(types),
        json!(["text", "text", "text", "text", "_text", "int4", "float8", "jsonb"])
    );
    assert_eq!(as_numbers.data["record"]["id"], 9_007_199_254_740_993_u64);

    // So they do in a snapshot and in an old key, and a filter still compares them as numbers.
    let options = json!({"numbers": "text", "snapshot": true, "filter": "id=gt.99"});
    let mut list = stage.client(anon(), &[with("ledger", options)]).await;
    assert_eq!(list.try_snapshot().await.unwrap()[0].data["record"], record);
    stage.run("delete from ledger").await;
    assert_eq!(list.next_change().await.data["old_record"], json!({"id": "9007199254740993"}));
}
