//! A cluster of the last release is upgraded one process at a time, under traffic of every kind.

use std::path::PathBuf;
use std::process::Command;

use belfry_test_support::changes::{Readers, Received, Writer, furnish};
use belfry_test_support::cluster::Party::{self, Member, Node};
use belfry_test_support::cluster::{
    Cluster, Editor, Everywhere, Plan, Roster, chatter_during, lost_tenants,
};
use belfry_test_support::connect::{Database, Postgres, add_shop};
use rustix::process::Signal;
use serde_json::json;

/// The workers run on `c` or `d`.
const NODES: &[&str] = &["a", "c", "d"];

#[derive(Clone, Copy, Debug)]
enum Release {
    Earlier,
    /// It can talk to the earlier one.
    WithCleartext,
    Current,
}

struct Scene {
    cluster: Cluster,
    shop: Everywhere,
    database: Database,
    writer: Writer,
    editor: Editor,
    _postgres: Postgres,
}

fn earlier_binary() -> PathBuf {
    let given = std::env::var_os("BELFRY_TEST_EARLIER_BINARY").filter(|given| !given.is_empty());
    let given = given.expect("set BELFRY_TEST_EARLIER_BINARY to the last release's belfry");
    std::fs::canonicalize(given).expect("BELFRY_TEST_EARLIER_BINARY names no file")
}

async fn spawn(cluster: &mut Cluster, party: Party, release: Release) {
    let mut command = match party {
        Member(seat) => cluster.member_command(seat),
        Node(name) => cluster.node_command(name),
        Party::Database => unreachable!(),
    };
    match release {
        Release::Earlier => {
            let mut earlier = Command::new(earlier_binary());
            earlier.args(command.get_args()).env_clear();
            earlier.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
            command = earlier;
        }
        Release::WithCleartext => _ = command.arg("--allow-cleartext"),
        Release::Current => {}
    }
    cluster.spawn(party, command).await;
}

async fn until_whole(cluster: &Cluster) {
    cluster.until_members_ready().await;
    cluster
        .until_column("nodes", "state", json!(NODES.iter().map(|_| "up").collect::<Vec<_>>()))
        .await;
    for node in NODES {
        cluster.until_metric(node, "belfry_peers_linked", NODES.len() - 1).await;
    }
}

/// It has had every number from one that is at most `first` to `last`, in order and once.
#[track_caller]
fn assert_whole(received: &Received, first: u64, last: u64) {
    let from = received.numbers.first().map_or(first, |&number| number.min(first));
    assert_eq!(*received, Received { numbers: (from..=last).collect(), notice: None });
}

impl Scene {
    async fn start(parties: &[Party], is_promoted: bool) -> Self {
        earlier_binary();
        let mut postgres = Postgres::newest().await;
        if is_promoted {
            postgres.begin_timeline().await;
        }
        let database = furnish(&postgres).await;
        Writer::prepare(&database).await;
        let mut cluster = Plan::of(3, NODES).variable("BELFRY_SNAPSHOT_EVERY", 50).prepare().await;
        for &party in parties {
            spawn(&mut cluster, party, Release::Earlier).await;
        }
        until_whole(&cluster).await;
        let shop = add_shop(&cluster, &postgres, json!({})).await;
        // The earlier release makes the slots.
        Readers::join(&shop.at("a"), &database).await;
        let writer = Writer::start(database.clone());
        let editor = Editor::start([1, 2].map(|seat| cluster.admin_at(seat)));
        Self { cluster, shop, database, writer, editor, _postgres: postgres }
    }

    /// No client of another node may notice.
    async fn replace(&mut self, party: Party, release: Release) {
        println!("{party:?} becomes {release:?}");
        let Self { cluster, shop, database, writer, editor, .. } = self;
        let lobby = cluster.add_tenant(&format!("lobby-{}", writer.last()), json!({})).await;
        let node = if let Node(node) = party { Some(node) } else { None };
        let (mut readers, mut rosters, mut present) = (Vec::new(), Vec::new(), Vec::new());
        for &other in NODES.iter().filter(|&&other| Some(other) != node) {
            readers.push(Readers::join(&shop.at(other), database).await);
            let mut roster = Roster::enter(&lobby.at(other), other).await;
            roster.track("calm").await;
            rosters.push(roster);
            present.push(format!("{other}:calm"));
        }
        let first = writer.until_more(2).await;
        let replacing = async {
            cluster.stop(party, Signal::TERM).await;
            editor.until_more(2).await;
            spawn(cluster, party, release).await;
            until_whole(cluster).await;
        };
        assert_eq!(chatter_during(shop, NODES, replacing).await, Vec::from_iter(node));

        let last = writer.until_more(2).await;
        for readers in &mut readers {
            readers.read_to(last).await;
            assert_whole(&readers.rows, first, last);
            assert_whole(&readers.broadcasts, first, last);
        }
        if let Some(node) = node {
            rosters.push(Roster::enter(&lobby.at(node), node).await);
        }
        for roster in &mut rosters {
            roster.sees(&Vec::from_iter(present.iter().map(String::as_str))).await;
        }
    }
}

async fn upgrade(parties: [Party; 6], is_promoted: bool) {
    let mut scene = Scene::start(&parties, is_promoted).await;
    for release in [Release::WithCleartext, Release::Current] {
        for party in parties {
            scene.replace(party, release).await;
        }
    }
    let admin = scene.cluster.admin();
    assert_eq!(lost_tenants(&admin, &scene.editor.stop().await).await, [""; 0]);
    // Only the newer stored format has this field.
    admin.update("shop", json!({"max_client_events_per_second": 100})).await;
    let slots = "select string_agg(failover::text, ' ') from pg_replication_slots";
    assert_eq!(scene.database.text(slots).await, "true true");
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn nothing_is_lost_when_members_and_then_nodes_are_upgraded() {
    upgrade([Member(1), Member(2), Member(3), Node("c"), Node("d"), Node("a")], false).await;
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn nothing_is_lost_when_members_and_nodes_take_turns_on_a_promoted_database() {
    upgrade([Node("a"), Member(3), Node("d"), Member(2), Node("c"), Member(1)], true).await;
}
