//! "No more than a `SELECT`", against Postgres itself. Each seed draws tables, policies, grants,
//! memberships, identities, bindings and writes. Every subscriber must get exactly the row versions and columns
//! that its own `SELECT` returned, or be told of a gap where a version could not be judged.

mod audit;
mod binding;
mod columns;
mod due;
mod filter;
mod identity;
mod live;
mod oracle;
mod policies;
mod setting;
mod snapshot;
mod table;
mod verdict;
mod watcher;
mod world;
mod writes;

use belfry_test_support::changes::seeds;

use audit::{Fault, Tally, audit};
use live::LiveQuery;
use policies::TERMS;
use setting::Servers;
use snapshot::audit_snapshot;
use verdict::Wrong;
use world::World;
use writes::LARGE;

const SEEDS: u64 = 12;
const ROUNDS: usize = 12;

/// `sabotage` is SQL that runs first.
async fn play(
    servers: &Servers,
    seed: u64,
    sabotage: &str,
    tally: &mut Tally,
) -> Result<(), Fault> {
    eprintln!("BELFRY_TEST_SEEDS={seed}");
    let name = format!("seed{seed}x{}", rand::random::<u16>());
    let mut world = World::create(servers, &name, seed).await;
    world.oracle.run(sabotage).await;
    let mut outcome = Ok(());
    for round in 0..ROUNDS {
        let live_query = LiveQuery::draw(&mut world).await.filter(|_| sabotage.is_empty());
        let changes = world.play_round().await;
        outcome = audit(&mut world, &changes, tally).await;
        if outcome.is_ok() {
            outcome = audit_snapshot(&mut world, tally).await;
        }
        if let Some(live_query) = live_query {
            Box::pin(live_query.audit(&mut world, tally)).await;
        }
        if let Err(fault) = &mut outcome {
            fault.story.insert_str(0, &format!("In round {round} of seed {seed}: "));
            break;
        }
    }
    drop(world);
    servers.remove(&name).await;
    outcome
}

#[tokio::test]
async fn subscribers_get_what_their_own_select_returns() {
    let (servers, mut tally) = (Servers::start("").await, Tally::default());
    let (seeds, mut failed) = (seeds(SEEDS), Vec::new());
    for seed in seeds.clone() {
        if let Err(fault) = Box::pin(play(&servers, seed, "", &mut tally)).await {
            eprintln!("{}\n", fault.story.replace(&"x".repeat(LARGE), "…"));
            failed.push(seed);
        }
    }
    eprintln!("{tally:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");

    if seeds.count() as u64 >= SEEDS {
        // Each telling had an excuse, and excuses must be rare enough to leave something to compare.
        assert!(tally.told * 6 < tally.channels && tally.lost * 4 < tally.delivered);
        let Tally { deletes, large_values, in_snapshots, lists_kept, lists_corrected, .. } = tally;
        assert!(
            [deletes, large_values, in_snapshots, lists_kept, lists_corrected]
                .iter()
                .all(|&it| it > 5)
        );
        for (path, _) in TERMS {
            let counts = tally.paths.get(path).copied().unwrap_or_default();
            assert!(counts.iter().all(|count| *count > 0), "{path:?} was hardly drawn: {counts:?}");
        }
    }
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn moves_between_the_lanes_change_nothing() {
    // A move cancels a live query's verification, so a stay must be long enough for one.
    let servers = Servers::start("quick_check=4,slow_lane=1500,policy_backoff=20").await;
    for seed in seeds(3) {
        // A limit this short can cancel the worker's own reads of the catalog, which it reports.
        let mut story = None;
        for _ in 0..3 {
            let outcome = Box::pin(play(&servers, seed, "", &mut Tally::default())).await;
            story = outcome.err().map(|fault| fault.story.replace(&"x".repeat(LARGE), "…"));
            let is_timeout = |it: &String| it.contains("NeedlessTelling") && it.contains("57014");
            if !story.as_ref().is_some_and(is_timeout) {
                break;
            }
        }
        assert_eq!(story, None);
    }
    assert!(servers.moves_to_the_slow_lane().await > 0.0);
}

#[tokio::test]
async fn a_broken_check_is_caught() {
    let servers = Servers::start("").await;
    let all = "array(select generate_series(1, jsonb_array_length(inputs[who]::jsonb))::text)";
    let breakages = [
        (all, "failure", Wrong::TooMuch),
        ("'{}'", "failure", Wrong::TooLittle),
        ("answer", "'XX000'", Wrong::NeedlessTelling),
    ];
    for (answer, failure, expected) in breakages {
        // Statements that do not answer with the numbers of rows are no policies, and stay honest.
        let is_policy = "(select statement ~ 'array_agg.belfry_n' and statement !~ 'belfry_live' from pg_prepared_statements where name = $2)";
        let sabotage = format!(
            "alter function realtime.belfry_check rename to honest_check;
             create function realtime.belfry_check(
                 role_name text, statement text, replans boolean, claims text[], inputs text[]
             ) returns table (who integer, answer text[], failure text, seconds float8) language sql as $$
                 select who, case when {is_policy} then {answer} else answer end,
                             case when {is_policy} then {failure} else failure end, seconds
                 from realtime.honest_check(role_name, statement, replans, claims, inputs)
             $$"
        );
        let mut found = Vec::new();
        for seed in 0..SEEDS {
            let outcome = Box::pin(play(&servers, seed, &sabotage, &mut Tally::default())).await;
            found.extend(outcome.err().map(|fault| fault.wrong));
            if found.contains(&expected) {
                break;
            }
        }
        assert!(found.contains(&expected), "{expected:?} went unnoticed, with {found:?}");
    }
}
