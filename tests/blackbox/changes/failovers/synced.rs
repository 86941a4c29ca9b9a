//! From Postgres 17 on, a standby keeps a copy of the slots, and the streams go on there.

use std::net::SocketAddr;

use belfry_test_support::changes::{
    ANN, BOB, Dice, Event, Readers, Received, Stage, Subscriber, TIMINGS, Writer, all_of, anon,
    delete, furnish, seeds, user,
};
use belfry_test_support::cluster::{Cluster, Cut, Everywhere, Manner, Party, Plan};
use belfry_test_support::connect::{Database, Listener, MISSED, Postgres, Relay, SHOP, add_shop};
use belfry_test_support::{Format, eventually};
use rustix::process::Signal;
use serde_json::json;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;

/// The clients are on `a`, and the workers on `c`.
const NODES: &[&str] = &["a", "c"];

/// Quick to follow the address.
const WATCHFUL: &str = "heartbeat=200,node_down=20000,database_check=250,database_job=20000,\
                        database_call=20000,join=25000";

#[derive(Clone, Copy, Debug, PartialEq)]
enum OldPrimary {
    Crashes,
    Stops,
    RunsOn,
    /// Its connections stay open, and never answer.
    Vanishes,
}

struct Scene {
    cluster: Cluster,
    shop: Everywhere,
    /// By way of `relay`.
    database: Database,
    relay: Relay,
    writer: Writer,
    readers: Readers,
    primary: Postgres,
    standby: Postgres,
}

impl Scene {
    /// Returns once the standby has both slots.
    async fn start(is_awaited: bool, old_primary: OldPrimary) -> Self {
        let primary = Postgres::newest().await;
        let relay = Relay::start(primary.address).await;
        let relayed = format!("{}:{}", primary.address.ip(), relay.port);
        let url = furnish(&primary).await.url.replace(&primary.address.to_string(), &relayed);
        let database = Database::at(&url);
        Writer::prepare(&database).await;
        database
            .run(
                "create table drafts as select generate_series(1, 2) as id, bob() as owner;
                 alter table drafts add primary key (id), enable row level security;
                 grant select on drafts to authenticated;
                 create policy own on drafts using (owner = auth.uid());
                 create table lists (id int primary key);
                 alter table lists enable row level security;
                 grant select on lists to authenticated;
                 create function logged(id int) returns bool language plpgsql
                   as $$ begin raise log 'list % is read', id; return true; end $$;
                 create policy open on lists using (logged(id));
                 alter publication supabase_realtime add table drafts, lists",
            )
            .await;
        // So short that clients get a notice if Belfry waits out a server that has vanished.
        let stream_silent = if old_primary == OldPrimary::Vanishes { 14_000 } else { 60_000 };
        let timings = format!("{TIMINGS},{WATCHFUL},stream_silent={stream_silent}");
        let plan = Plan::of(1, NODES).variable("BELFRY_TIMINGS", timings);
        let mut cluster = plan.with_proxies().start().await;
        let proxy = cluster.site.proxy(Party::Database);
        cluster.network.add_proxy(Party::Database, proxy, primary.address).await;
        let address = json!({"db_host": proxy.ip(), "db_port": proxy.port()});
        let shop = add_shop(&cluster, &primary, address).await;
        let readers = Readers::join(&shop.at("a"), &database).await;
        let writer = Writer::start(database.clone());
        let standby = primary.standby_with_slots(2).await;
        if is_awaited {
            primary.set("synchronized_standby_slots", "standby").await;
        }
        Self { cluster, shop, database, relay, writer, readers, primary, standby }
    }

    async fn subscribe(&self, user_id: &str, table: &str) -> Subscriber {
        let (tenant, bindings) = (self.shop.at("a"), [all_of(table)]);
        let mut subscriber =
            Subscriber::connect(&tenant, &self.database, Format::V2, user(user_id), &bindings)
                .await;
        subscriber.join().await;
        subscriber
    }

    async fn query_lists(&self) -> Subscriber {
        let mut live = all_of("lists");
        (live["snapshot"], live["leave"]) = (json!(true), json!(true));
        let (tenant, bindings) = (self.shop.at("a"), [live]);
        let mut subscriber =
            Subscriber::connect(&tenant, &self.database, Format::V2, user(ANN), &bindings).await;
        assert!(subscriber.try_snapshot().await.unwrap().is_empty());
        subscriber
    }

    /// With the standby behind, so that the live query finds a row that the stream never brings.
    async fn verify_lists(&self) {
        let change = "insert into lists values (1); alter policy open on lists using (logged(-id))";
        self.database.run(change).await;
        let has_run =
            async || self.primary.log().contains("list -1 is read").then_some(()).ok_or(());
        eventually("the live query to be verified", has_run).await;
    }

    /// Returns a number that is committed on the primary alone.
    async fn leave_standby_behind(&self) -> u64 {
        self.standby.set("primary_conninfo", "").await;
        self.standby.until("not exists (select from pg_stat_wal_receiver)").await;
        self.writer.until_more(3).await
    }

    async fn lose_primary(&mut self, old_primary: OldPrimary) {
        match old_primary {
            OldPrimary::Crashes => self.primary.end(Signal::QUIT).await,
            OldPrimary::Stops => self.primary.stop().await,
            OldPrimary::RunsOn => {}
            OldPrimary::Vanishes => {
                let (from, to) = (vec![Party::Node("c")], vec![Party::Database]);
                let cut = Cut { from, to, is_one_way: false, manner: Manner::Forget };
                self.cluster.network.cut(cut.clone());
                self.writer.until_more(2).await;
                self.cluster.network.mend(&cut);
            }
        }
    }

    /// The app moves to the standby. Belfry's address does not.
    async fn promote(&self) {
        self.standby.run("select pg_promote()").await;
        self.relay.lead_to(self.standby.address);
        self.relay.set_cut(true);
        let is_cut = async || self.database.connect().await.err().ok_or("a connection");
        eventually("the relay to break its connections", is_cut).await;
        self.relay.set_cut(false);
    }

    fn lead_belfry_to_standby(&self) {
        self.cluster.network.lead(Party::Database, self.standby.address);
    }

    /// All that the promoted standby has, up to `last`.
    async fn committed(&self, last: u64) -> Vec<u64> {
        let ids = format!("select json_agg(id order by id) from notes where id <= {last}");
        serde_json::from_str(&self.standby.text(&ids).await).unwrap()
    }

    async fn expect_everything(&mut self) {
        let last = self.writer.until_more(5).await;
        self.readers.read_to(last).await;
        let whole = Received { numbers: self.committed(last).await, notice: None };
        assert_eq!(self.readers.rows, whole);
        assert_eq!(self.readers.broadcasts, whole);
    }
}

async fn notice_of(subscriber: &mut Subscriber) -> String {
    match subscriber.events().await.pop() {
        Some(Event::Interrupted(text)) => text,
        last => panic!("it was not told, and its last event was {last:?}"),
    }
}

async fn fail_over_to_an_awaited_standby(seed: u64, old_primary: OldPrimary, is_behind: bool) {
    println!(
        "seed {seed}: the old primary {old_primary:?}, and the standby is behind: {is_behind}"
    );
    let (mut scene, mut dice) = (Scene::start(true, old_primary).await, Dice::new(seed));
    let mut live_query = scene.query_lists().await;
    let mut bob = scene.subscribe(BOB, "drafts").await;
    // The standby has all that Bob's join has seen once this arrives.
    scene.readers.read_to(scene.writer.until_more(dice.number(2..=50)).await).await;
    let mut latecomer = None;
    if is_behind {
        scene.leave_standby_behind().await;
        scene.verify_lists().await;
        latecomer = Some(scene.subscribe(ANN, "notes").await);
    }
    scene.lose_primary(old_primary).await;
    let is_address_early = seed.is_multiple_of(2);
    if is_address_early {
        scene.lead_belfry_to_standby();
        let is_refused = |(_, log): &(_, String)| log.contains("db_host names a standby");
        let has_tried =
            async || scene.cluster.logs().iter().any(is_refused).then_some(()).ok_or(());
        eventually("Belfry to try the standby", has_tried).await;
    }
    scene.promote().await;
    if !is_address_early {
        scene.standby.run("delete from drafts where id = 1").await;
        scene.writer.until_more(dice.number(1..=50)).await;
        scene.lead_belfry_to_standby();
    }
    scene.expect_everything().await;

    if !is_address_early {
        assert!(notice_of(&mut bob).await.contains("a row's earlier state was gone"));
        bob.recover().await;
    }
    // Its fetch may have had rows that are lost, and their transactions' ids are used again.
    if let Some(latecomer) = &mut latecomer {
        assert_eq!(notice_of(latecomer).await, MISSED.replace("Messages", "Changes"));
    }
    let holders = "select from pg_stat_activity where application_name like 'belfry past %'";
    scene.standby.until(&format!("exists ({holders})")).await;
    scene.standby.run("delete from drafts where id = 2").await;
    bob.expect(&[delete(json!({"id": 2}))]).await;

    // A successor takes the positions from after the failover.
    assert_eq!(scene.cluster.placement(SHOP).await["changes"]["node"], "c");
    scene.cluster.stop_node("c", Signal::TERM).await;
    scene.expect_everything().await;
    scene.standby.run("insert into lists values (2)").await;
    live_query.expect_rows(&[2]).await;
}

async fn fail_over_to_a_standby_that_lacks_what_was_sent(seed: u64, old_primary: OldPrimary) {
    println!("seed {seed}: the old primary {old_primary:?}");
    let (mut scene, mut dice) = (Scene::start(false, old_primary).await, Dice::new(seed));
    scene.writer.until_more(dice.number(1..=50)).await;
    let lost = scene.leave_standby_behind().await;
    scene.readers.read_to(lost).await;
    scene.lose_primary(old_primary).await;
    scene.promote().await;
    if seed.is_multiple_of(2) {
        // The new WAL grows past all that was read of the old.
        scene.standby.run("create table filler as select generate_series(1, 50000)").await;
    }
    let first_new = scene.writer.until_more(dice.number(2..=50)).await;
    scene.lead_belfry_to_standby();

    scene.readers.read_to(u64::MAX).await;
    let Readers { rows, broadcasts, .. } = &scene.readers;
    // A gap in the broadcasts interrupts every channel, and either stream may be the first.
    assert_eq!(rows.notice.as_ref().unwrap().replace("Changes", "Messages"), MISSED);
    assert_eq!(broadcasts.notice.as_deref(), Some(MISSED));
    assert!(!scene.committed(first_new).await.contains(&lost));
    assert!(rows.numbers.iter().copied().eq(1..=rows.numbers.len() as u64), "{rows:?}");
    assert!(rows.numbers.last() < Some(&first_new), "{rows:?}");
    assert!(broadcasts.numbers.is_sorted_by(|one, next| one < next), "{broadcasts:?}");

    // If the changes are second, their gap is still to come. A change or a notice shows it is past.
    scene.subscribe(ANN, "notes").await.next().await;
    let mut readers = Readers::join(&scene.shop.at("a"), &scene.database).await;
    let last = scene.writer.until_more(3).await;
    readers.read_to(last).await;
    for Received { numbers, notice } in [readers.rows, readers.broadcasts] {
        assert!(numbers.ends_with(&[last - 1, last]) && notice.is_none(), "{numbers:?} {notice:?}");
    }
}

#[tokio::test]
async fn a_failover_to_an_awaited_standby_loses_nothing() {
    fail_over_to_an_awaited_standby(1, OldPrimary::Crashes, true).await;
}

#[tokio::test]
async fn a_failover_to_a_standby_that_lacks_what_was_sent_is_a_gap() {
    fail_over_to_a_standby_that_lacks_what_was_sent(0, OldPrimary::Crashes).await;
}

#[tokio::test]
#[ignore = "takes minutes; tests/run --all has it"]
async fn no_kind_of_failover_loses_anything_silently() {
    use OldPrimary::{Crashes, RunsOn, Stops, Vanishes};
    for seed in seeds(8) {
        let old_primary = [Crashes, Stops, RunsOn, Vanishes][seed as usize / 2 % 4];
        fail_over_to_an_awaited_standby(seed, old_primary, Dice::new(seed).percent(50)).await;
        fail_over_to_a_standby_that_lacks_what_was_sent(seed, old_primary).await;
    }
}

/// With the slot of a standby that is down.
async fn stage_with_notes(timings: &str) -> (Stage, Relay, Subscriber, Listener) {
    let postgres = Postgres::newest().await;
    let relay = Relay::start(postgres.address).await;
    let stage = Stage::on(postgres, json!({"db_port": relay.port}), timings).await;
    stage.allow_all().await;
    stage.table("notes", "id int primary key").await;
    stage.run("select pg_create_physical_replication_slot('standby', true)").await;
    let listener = Listener::join(&stage.project.tenant).await;
    let subscriber = stage.watch(anon(), "notes").await;
    (stage, relay, subscriber, listener)
}

async fn until_held_back(stage: &Stage) {
    stage.postgres.set("synchronized_standby_slots", "standby").await;
    let waiting = "pg_stat_activity where wait_event = 'WaitForStandbyConfirmation'";
    stage.run("create table filler ()").await;
    stage.until(&format!("(select count(*) from {waiting}) = 2")).await;
}

#[tokio::test]
async fn a_plain_slot_becomes_a_failover_slot_and_outlasts_a_shutdown_without_its_standby() {
    let (mut stage, relay, mut subscriber, mut listener) = stage_with_notes("").await;
    let slots = "from pg_replication_slots where slot_type = 'logical'";
    relay.set_cut(true);
    stage.until(&format!("not exists (select {slots} and active)")).await;
    for slot in stage.text(&format!("select string_agg(slot_name, ' ') {slots}")).await.split(' ') {
        // A copy is no failover slot.
        for (from, to) in [(slot, "copy"), ("copy", slot)] {
            stage.run(&format!("select pg_copy_logical_replication_slot('{from}', '{to}')")).await;
            stage.run(&format!("select pg_drop_replication_slot('{from}')")).await;
        }
    }
    assert_eq!(stage.text(&format!("select bool_or(failover) {slots}")).await, "false");
    relay.set_cut(false);
    stage.until(&format!("select bool_and(failover and active) {slots}")).await;

    until_held_back(&stage).await;
    stage.run("insert into notes values (1)").await;
    stage.send(1).await;
    stage.postgres.restart(&["synchronized_standby_slots="]).await;
    subscriber.expect_rows(&[1]).await;
    listener.hear(1).await;
}

#[tokio::test]
async fn a_shutdown_that_waits_for_a_slot_that_is_gone_is_no_fault_of_a_row() {
    let (mut stage, _relay, mut subscriber, mut listener) = stage_with_notes("").await;
    until_held_back(&stage).await;
    stage.postgres.run("select pg_drop_replication_slot('standby')").await;
    stage.run("insert into notes values (1)").await;
    stage.send(1).await;
    stage.postgres.restart(&["synchronized_standby_slots="]).await;
    subscriber.expect_rows(&[1]).await;
    listener.hear(1).await;
    let log = stage.project.dev.process.log();
    assert!(log.contains("shutting down without a standby"), "{log}");
    assert!(!log.contains("cannot send a change"), "{log}");
}

/// Passes connections on to `server`, with these commands in lower case, which it does not know.
async fn garble(listener: TcpListener, server: SocketAddr, commands: [&'static str; 2]) {
    let mut tasks = JoinSet::new();
    while let Ok((client, _)) = listener.accept().await {
        let (mut requests, mut to_client) = client.into_split();
        let (mut answers, mut to_server) = TcpStream::connect(server).await.unwrap().into_split();
        tasks.spawn(async move { tokio::io::copy(&mut answers, &mut to_client).await.map(drop) });
        tasks.spawn(async move {
            let mut bytes = Vec::new();
            while requests.read_buf(&mut bytes).await? > 0 {
                for command in commands.map(str::as_bytes) {
                    if let Some(at) = bytes.windows(command.len()).position(|it| it == command) {
                        bytes[at..at + command.len()].make_ascii_lowercase();
                    }
                }
                to_server.write_all(&std::mem::take(&mut bytes)).await?;
            }
            Ok(())
        });
    }
}

#[tokio::test]
async fn the_streams_start_though_the_commands_for_a_failover_are_refused() {
    let mut postgres = Postgres::newest().await;
    postgres.begin_timeline().await;
    let listener = TcpListener::bind((postgres.address.ip(), 0)).await.unwrap();
    let settings = json!({"db_port": listener.local_addr().unwrap().port()});
    let commands = ["TIMELINE_HISTORY", "ALTER_REPLICATION_SLOT"];
    let mut tasks = JoinSet::new();
    tasks.spawn(garble(listener, postgres.address, commands));
    let stage = Stage::on(postgres, settings, "").await;
    stage.table("notes", "id int primary key").await;
    let mut subscriber = stage.watch(anon(), "notes").await;
    stage.run("insert into notes values (1)").await;
    subscriber.expect_rows(&[1]).await;

    for command in commands {
        assert!(
            stage.postgres.log().contains(&command.to_lowercase()),
            "{command} was not refused"
        );
    }
    assert!(stage.project.dev.process.log().contains("cannot make the slot a failover slot"));
}

#[tokio::test]
async fn a_standby_that_holds_the_streams_back_is_named() {
    let (stage, _relay, mut subscriber, mut listener) =
        stage_with_notes("stream_silent=11000").await;
    until_held_back(&stage).await;
    stage.run("insert into notes values (1)").await;
    assert!(matches!(subscriber.next().await, Event::Interrupted(_)));
    assert!(listener.0.interrupted("room").await.ends_with("stream has stopped"));
    let health = stage.project.read("health").await;
    assert_eq!(health["healthy"], false, "{health}");
    assert!(health["error"].as_str().unwrap().contains("synchronized_standby_slots"), "{health}");

    stage.postgres.set("synchronized_standby_slots", "").await;
    subscriber.recover().await;
    eventually("the tenant to be healthy", async || {
        let health = stage.project.read("health").await;
        if health["healthy"] == true { Ok(()) } else { Err(health) }
    })
    .await;
}
