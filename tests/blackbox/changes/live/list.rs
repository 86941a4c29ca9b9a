//! Lists kept from events alone, while writers race and things go wrong around them. Each event must
//! follow from the list as it stands, and each list must end equal to its owner's own `SELECT`.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::time::Duration;

use belfry_test_support::changes::{
    ANN, BOB, Change, Dice, Event, Subscriber, TIMINGS, furnish, seeds, user,
};
use belfry_test_support::cluster::Cluster;
use belfry_test_support::connect::{Database, Postgres, SHOP, start_cluster};
use belfry_test_support::{Format, Tenant, eventually};
use futures_util::future::join_all;
use rustix::process::Signal;
use serde_json::{Value, json};
use sqlx::{AssertSqlSafe, Executor};
use tokio::time::sleep;

use super::with;

const TABLE: &str = "
    create table todos (id int primary key, owner uuid, data jsonb, rev int not null default 0);
    alter table todos replica identity full, enable row level security;
    create policy own on todos using (owner = auth.uid());
    grant select on todos to authenticated;
    alter publication supabase_realtime add table todos;
    create sequence writes";

/// As a binding and as SQL write them.
const FILTERS: &[(&str, &str)] = &[
    ("", "true"),
    ("data->>list=eq.1", "data ->> 'list' = '1'"),
    ("or=(id.lt.10,data->>list.neq.0)", "id < 10 or data ->> 'list' <> '0'"),
];

const ROWS: usize = 60;
const WRITERS: u64 = 3;

/// Leaves the machine time for the rest.
const PACE: Duration = Duration::from_millis(4);

#[derive(Clone, Copy, Debug)]
enum Trouble {
    RefreshedToken,
    OtherUser,
    DroppedSocket,
    MovedWorker(Signal),
}

struct List {
    user: &'static str,
    filter: (&'static str, &'static str),
    subscriber: Subscriber,
    rows: BTreeMap<u64, Value>,
    joins: usize,
    /// Changes applied, snapshots aside.
    changes: usize,
}

impl List {
    async fn connect(
        scene: &Scene,
        id: &'static str,
        filter: (&'static str, &'static str),
    ) -> Self {
        let bindings =
            [with("todos", json!({"snapshot": true, "leave": true, "filter": filter.0}))];
        let subscriber =
            Subscriber::connect(&scene.tenant, &scene.database, Format::V2, user(id), &bindings)
                .await;
        let mut list =
            Self { user: id, filter, subscriber, rows: BTreeMap::new(), joins: 0, changes: 0 };
        list.join().await;
        list
    }

    async fn join(&mut self) {
        self.joins += 1;
        self.rows.clear();
        for row in self.subscriber.try_snapshot().await.unwrap() {
            self.apply(&row);
        }
    }

    /// Applies all that is committed, and rejoins if it is told to.
    async fn catch_up(&mut self) {
        for event in self.subscriber.events().await {
            match event {
                Event::Change(change) => {
                    self.changes += 1;
                    self.apply(&change);
                }
                Event::Interrupted(_) => self.join().await,
                other => assert_eq!(other, Event::Subscribed),
            }
        }
    }

    fn apply(&mut self, change: &Change) {
        let (new, old) = (&change.data["record"], &change.data["old_record"]);
        let id = |row: &Value| row["id"].as_u64().unwrap();
        if new.is_null() {
            self.rows.remove(&id(old));
            return;
        }
        assert_eq!(new["owner"], self.user);
        match self.rows.insert(id(new), new.clone()) {
            Some(held) => assert_eq!(&held, old, "{change:?} does not follow from the list"),
            // Without a filter, the list holds every row whose old version it may be shown.
            None if self.filter.0.is_empty() && old["id"] == new["id"] => {
                assert_eq!(*old, json!({"id": old["id"]}), "the list lacked the row of {change:?}");
            }
            None => {}
        }
    }

    async fn assert_true(&self, database: &Database) {
        let mut connection = database.connect().await.unwrap();
        let identity =
            format!("set role authenticated; set request.jwt.claims = '{}'", user(self.user));
        connection.execute(AssertSqlSafe(identity)).await.unwrap();
        let query =
            format!("select to_jsonb(todos)::text from todos where {} order by id", self.filter.1);
        let rows: Vec<String> =
            sqlx::query_scalar(AssertSqlSafe(query)).fetch_all(&mut connection).await.unwrap();
        let rows: Vec<Value> = rows.iter().map(|row| serde_json::from_str(row).unwrap()).collect();
        assert_eq!(json!(self.rows.values().collect::<Vec<_>>()), json!(rows), "{:?}", self.filter);
    }

    /// Returns how often that should make it join again.
    async fn suffer(&mut self, scene: &Scene, trouble: Trouble) -> usize {
        match trouble {
            Trouble::RefreshedToken => {
                let claims =
                    json!({"role": "authenticated", "sub": self.user, "iat": self.changes});
                self.subscriber.renew(claims).await;
                0
            }
            Trouble::OtherUser => {
                let other = if self.user == ANN { BOB } else { ANN };
                self.subscriber.renew(user(other)).await;
                while !matches!(self.subscriber.next().await, Event::Interrupted(_)) {}
                self.user = other;
                self.join().await;
                1
            }
            Trouble::DroppedSocket => {
                self.subscriber.socket = scene.tenant.connect().await;
                self.join().await;
                1
            }
            Trouble::MovedWorker(_) => 0,
        }
    }
}

struct Scene {
    tenant: Tenant,
    database: Database,
}

impl Scene {
    /// Until `is_over`, and one row to a statement or many.
    async fn write(&self, mut dice: Dice, is_over: &Cell<bool>) {
        let mut connection = self.database.connect().await.unwrap();
        while !is_over.get() {
            let statements: Vec<_> =
                (0..dice.number(1..=3)).map(|_| draw_write(&mut dice)).collect();
            // The pause keeps transactions open across the start of a snapshot.
            let sql =
                format!("{}; select nextval('writes'), pg_sleep(0.004)", statements.join(";"));
            if let Err(error) = connection.execute(AssertSqlSafe(sql)).await {
                // Racing writers deadlock, and take each other's keys.
                let code = error.as_database_error().and_then(|error| error.code());
                assert!(matches!(code.as_deref(), Some("40P01" | "23505")), "{error}");
            }
            sleep(PACE).await;
        }
    }

    async fn until_more_writes(&self) {
        let count = self.database.text("select last_value from writes").await;
        self.database.until(&format!("select last_value > {count} + 60 from writes")).await;
    }
}

fn draw_write(dice: &mut Dice) -> String {
    let (id, other) = (dice.number(0..=ROWS), dice.number(0..=ROWS));
    let owner = dice.pick(&["ann()", "bob()"]);
    let data = format!(r#"'{{"list": {}}}'"#, dice.number(0..=2));
    let update = |set: String| format!("update todos set rev = rev + 1, {set} where id = {id}");
    match dice.number(1..=10) {
        1..=3 => format!("insert into todos values ({id}, {owner}, {data}) on conflict do nothing"),
        4 => format!("delete from todos where id = {id}"),
        5 | 6 => update(format!("owner = {owner}")),
        7 | 8 => update(format!("data = {data}")),
        9 => update(format!("id = {other}")),
        _ => format!("update todos set rev = rev + 1 where id between {id} and {id} + 5"),
    }
}

async fn move_worker(cluster: &mut Cluster, signal: Signal) {
    let node_of = async |cluster: &Cluster| cluster.placement(SHOP).await["changes"]["node"].take();
    let node = node_of(cluster).await;
    cluster.stop_node(node.as_str().unwrap(), signal).await;
    eventually("another worker", async || match node_of(cluster).await {
        next if next.is_string() && next != node => Ok(()),
        same => Err(same),
    })
    .await;
}

async fn play(seed: u64) {
    eprintln!("BELFRY_TEST_SEEDS={seed}");
    let mut dice = Dice::new(seed);
    let postgres = Postgres::with_settings(&["deadlock_timeout=20ms"]).await;
    let database = furnish(&postgres).await;
    database.run(TABLE).await;
    // The clients are on `a`, and the worker on one of the others.
    let timings = format!("{TIMINGS},heartbeat=200,node_down=3000");
    let mut cluster = start_cluster(&["a", "c", "d"], &timings).await;
    let tenant = cluster.add_tenant(SHOP, postgres.fields(json!({}))).await.at("a");
    let scene = Scene { tenant, database };

    let mut troubles =
        [Trouble::RefreshedToken, Trouble::OtherUser, Trouble::DroppedSocket].repeat(2);
    troubles.push(Trouble::MovedWorker(dice.pick(&[Signal::KILL, Signal::TERM])));
    dice.shuffle(&mut troubles);
    let mut lists = Vec::new();
    for filter in FILTERS {
        lists.push(List::connect(&scene, ANN, *filter).await);
        lists.push(List::connect(&scene, BOB, *filter).await);
    }

    for trouble in troubles {
        eprintln!("{trouble:?}");
        let is_over = Cell::new(false);
        let writers =
            (0..WRITERS).map(|_| scene.write(Dice::new(dice.number(0..=1 << 30) as u64), &is_over));
        let troubling = async {
            scene.until_more_writes().await;
            if let Trouble::MovedWorker(signal) = trouble {
                move_worker(&mut cluster, signal).await;
            }
            let mut joins = Vec::new();
            for list in &mut lists {
                list.catch_up().await;
                joins.push(list.joins + list.suffer(&scene, trouble).await);
            }
            scene.until_more_writes().await;
            is_over.set(true);
            joins
        };
        let (_, joins) = tokio::join!(join_all(writers), Box::pin(troubling));

        for (list, joins) in lists.iter_mut().zip(joins) {
            list.catch_up().await;
            // A needless snapshot would hide whatever was wrong before it.
            assert_eq!(list.joins, joins);
            list.assert_true(&scene.database).await;
        }
    }
    assert!(lists.iter().all(|list| list.joins == 5 && list.changes > 100));
}

#[tokio::test]
async fn a_list_kept_from_events_equals_its_query() {
    for seed in seeds(1) {
        Box::pin(play(seed)).await;
    }
}
