//! A drawn binding's snapshot, against the same identity's `SELECT` with the same filter.

use belfry_test_support::Format;
use belfry_test_support::changes::Subscriber;
use serde_json::{Value, json};

use super::audit::{Fault, Tally};
use super::binding::Binding;
use super::columns::identifiers;
use super::identity::draw_claims;
use super::verdict::Wrong;
use super::world::World;

pub(super) async fn audit_snapshot(world: &mut World, tally: &mut Tally) -> Result<(), Fault> {
    let claims = draw_claims(&mut world.dice);
    let access = &world.grants[claims["role"].as_str().unwrap()];
    let mut binding = Binding::draw(&mut world.dice, &world.tables, access);
    let Some(number) = binding.table else { return Ok(()) };
    let (table, access) = (&world.tables[number], &access[number]);
    binding.entry["event"] = json!("*");
    binding.entry["snapshot"] = json!(true);

    let mut columns: Vec<_> = access.columns.iter().map(String::as_str).collect();
    columns.retain(|column| binding.selects(table, column) && !table.unpublished.contains(column));
    let query = format!(
        "select coalesce(jsonb_agg(seen), '[]') from (select {} from {} where {}) seen",
        identifiers(columns),
        table.path(),
        binding.filter.sql()
    );
    let selected = world.oracle.ask(vec![(claims.clone(), query.clone())]).await.remove(0);

    let all = format!("select jsonb_build_array(count(*)) from {}", table.path());
    let unfiltered = world.oracle.ask(vec![(claims.clone(), all)]).await.remove(0);

    let entries = [binding.entry.clone()];
    let (tenant, database) = (&world.tenant, &world.database);
    let mut subscriber =
        Subscriber::connect(tenant, database, Format::V2, claims.clone(), &entries).await;
    let snapshot = subscriber.try_snapshot().await;
    let rows = snapshot.map(|rows| sorted(rows.into_iter().map(|it| it.data["record"].clone())));
    let expected = selected.as_array().filter(|_| access.has_key(table));
    let wrong = match (&rows, expected.map(|rows| sorted(rows.iter().cloned()))) {
        (Ok(rows), Some(expected)) if *rows == expected => {
            tally.in_snapshots += rows.len();
            return Ok(());
        }
        (Err(_), None) => return Ok(()),
        // Whether a policy raises for a row that the filter leaves out is up to the plan.
        (Err(cause), Some(_)) if cause.contains("SQLSTATE 22") && !unfiltered.is_array() => {
            return Ok(());
        }
        (Err(_), Some(_)) => Wrong::NeedlessTelling,
        (Ok(rows), Some(expected)) if rows.iter().all(|row| expected.contains(row)) => {
            Wrong::TooLittle
        }
        (Ok(_), _) => Wrong::TooMuch,
    };
    let story = format!(
        "{wrong:?} in the snapshot of {}\nclaims: {claims}\ngot: {}\n{query}\ngave: {selected}\n{}",
        binding.entry,
        json!(rows),
        world.describe(claims["role"].as_str().unwrap()),
    );
    Err(Fault { wrong, story })
}

fn sorted(rows: impl Iterator<Item = Value>) -> Vec<Value> {
    let mut rows: Vec<_> = rows.collect();
    rows.sort_by_key(|row| (row["id"].to_string(), row["shard"].to_string()));
    rows
}
