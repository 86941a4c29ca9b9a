//! What the admin API does to a tenant's database, and a worker that nobody needs.

use belfry_test_support::connect::{
    Listener, Postgres, Project, SHOP, add_shop, start_cluster, until_worker,
};
use belfry_test_support::{Ask, eventually, run, sign};
use reqwest::Method;
use serde_json::{Value, json};

const HAS_NO_SLOT: &str = "not exists (select from pg_replication_slots)";
const HAS_NO_CONNECTION: &str =
    "not exists (select from pg_stat_activity where application_name like 'belfry%')";

#[tokio::test]
async fn creating_a_tenant_migrates_and_so_does_health() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({})), "").await;
    assert_eq!(postgres.text("to_regclass('realtime.messages')").await, "realtime.messages");
    postgres.until(HAS_NO_CONNECTION).await;

    postgres.run_until_no_deadlock("drop schema realtime cascade").await;
    let idle = json!({"healthy": true, "db_connected": false, "replication_connected": false,
                      "connected_cluster": 0, "region": null, "node": null});
    assert_eq!(project.read("health").await, idle);
    assert_eq!(postgres.text("to_regclass('realtime.messages')").await, "realtime.messages");
}

#[tokio::test]
async fn health_names_the_workers_node_and_counts_the_clients_of_all() {
    let postgres = Postgres::start().await;
    let cluster = start_cluster(&["a", "c"], "").await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await;
    let _clients = (Listener::join(&tenant.at("a")).await, Listener::join(&tenant.at("c")).await);

    let expected = json!({"healthy": true, "db_connected": true, "replication_connected": true,
                          "connected_cluster": 2, "region": "eu-west-2", "node": "c"});
    eventually("health to count both", async || {
        let health = cluster.read("/api/tenants/shop/health").await;
        if health == expected { Ok(()) } else { Err(health) }
    })
    .await;
}

#[tokio::test]
async fn the_anon_role_may_ask_for_health_but_not_learn_the_cause() {
    let postgres = Postgres::start().await;
    let project = Project::start(postgres.fields(json!({"db_name": "mistaken"})), "").await;
    let mut health = project.read("health").await;
    let error = health.as_object_mut().unwrap().remove("error").unwrap();
    assert!(error.as_str().unwrap().ends_with("check db_name"), "{error}");
    assert_eq!(health["healthy"], false);

    let secrets = std::fs::read(project.dev.dir.path().join("secrets.json")).unwrap();
    let secrets: Value = serde_json::from_slice(&secrets).unwrap();
    let anon = sign(&json!({"role": "anon"}), secrets["api_jwt_secret"].as_str().unwrap());
    let ask = |method, path| project.dev.admin.anonymous(method, path).bearer_auth(&anon).ask();
    ask(Method::GET, "/api/tenants/shop/health").await.assert_json(200, json!({"data": health}));
    ask(Method::POST, "/api/tenants/shop/shutdown").await.assert_status(403);
}

#[tokio::test]
async fn after_shutdown_a_joined_channel_gets_a_new_worker_and_loses_nothing() {
    let postgres = Postgres::start().await;
    let cluster = start_cluster(&["a", "c"], "").await;
    let tenant = add_shop(&cluster, &postgres, json!({})).await;
    let mut listener = Listener::join(&tenant.at("a")).await;
    let (_, epoch) = until_worker(&cluster, &postgres, 0).await;

    let shutdown =
        |id| cluster.admin().request(Method::POST, &format!("/api/tenants/{id}/shutdown"));
    shutdown(SHOP).ask().await.assert_empty(204);
    listener.expect_delivery(&postgres, 1).await;
    until_worker(&cluster, &postgres, epoch).await;
    shutdown("unknown").ask().await.assert_status(404);
}

#[tokio::test]
async fn deleting_a_tenant_drops_its_slot_and_leaves_its_messages() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let mut listener = Listener::join(&project.tenant).await;
    listener.expect_delivery(&postgres, 1).await;
    assert_eq!(postgres.text("select temporary from pg_replication_slots").await, "false");

    let deleted = project.dev.admin.request(Method::DELETE, "/api/tenants/shop").ask().await;
    assert_eq!(deleted.assert_status(204).header("x-drop-slots"), None);
    postgres.until(HAS_NO_CONNECTION).await;
    assert_eq!(postgres.text(HAS_NO_SLOT).await, "true");
    assert_eq!(postgres.text("select count(*) from realtime.messages").await, "1");
}

#[tokio::test]
async fn slots_that_could_not_be_dropped_are_reported_with_sql_that_drops_them() {
    let mut postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    postgres.run("create table notes (id int primary key); create publication supabase_realtime for table notes").await;
    let long = "a-tenant-whose-id-is-longer-than-a-slots-name-takes";
    let mut clients = vec![];
    let mut tenants = vec![project.tenant.clone()];
    for id in [long, "mill"] {
        tenants.push(project.dev.add_tenant(id, postgres.fields(json!({}))).await);
    }
    let binding = json!([{"event": "*", "schema": "public", "table": "notes"}]);
    for tenant in &tenants {
        clients.push(Listener::join(tenant).await);
    }
    let mut changes = project.tenant.connect().await;
    changes.ask_to_join("notes", json!({"config": {"postgres_changes": binding}})).await.unwrap();
    postgres
        .until(
            "(select count(confirmed_flush_lsn) from pg_replication_slots where not temporary) = 4",
        )
        .await;
    postgres.stop().await;

    let deleted = project.dev.admin.request(Method::DELETE, "/api/tenants/shop").ask().await;
    let by_api = deleted.assert_status(204).header("x-drop-slots").unwrap();
    let outcome = run(&mut project.dev.client(&["tenant", "delete", long, "--json"])).await;
    assert!(
        outcome.stderr.contains(&format!("{}/postgres remain", postgres.address)),
        "{outcome:?}"
    );
    let by_command: Value = serde_json::from_str(&outcome.success()).unwrap();
    let moved =
        run(&mut project.dev.client(&["tenant", "update", "mill", "--set", "extensions=[]"])).await;

    project.dev.add_tenant("farm", postgres.fields(json!({}))).await;
    let import = project.dev.admin.request(Method::POST, "/api/tenants/farm/import");
    let imported =
        import.json(&json!({"tenant": {"extensions": []}, "overwrite": true})).ask().await;
    let sql = imported.assert_status(200).json()["data"]["drop_slots"].take();
    assert!(sql.as_str().unwrap().contains("'belfry_changes_farm_"));

    postgres.resume(&[]).await;
    assert_eq!(postgres.text("select count(*) from pg_replication_slots").await, "4");
    for sql in
        [by_api, by_command["drop_slots"].as_str().unwrap(), moved.stderr.lines().last().unwrap()]
    {
        postgres.run(sql).await;
    }
    assert_eq!(postgres.text(HAS_NO_SLOT).await, "true");
}

#[tokio::test]
async fn an_idle_worker_stops_drops_its_slot_and_comes_back_when_needed() {
    let postgres = Postgres::start().await;
    let timings = "worker_idle=1000,route_cooldown=100,heartbeat=200";
    let project = Project::start(postgres.fields(json!({})), timings).await;
    postgres.allow_all().await;
    let listener = Listener::join(&project.tenant).await;
    assert_eq!(postgres.text("select temporary from pg_replication_slots").await, "false");

    drop(listener);
    postgres.until(&format!("{HAS_NO_SLOT} and {HAS_NO_CONNECTION}")).await;
    eventually("the worker to be released", async || {
        let placement = project.read("placement").await;
        if placement["connect"].is_null() { Ok(()) } else { Err(placement) }
    })
    .await;

    postgres.send(1).await;
    Listener::join(&project.tenant).await.expect_delivery(&postgres, 2).await;
}

#[tokio::test]
async fn a_worker_is_not_idle_while_a_call_waits() {
    let postgres = Postgres::start().await;
    let timings = "worker_idle=500,route_cooldown=100,heartbeat=200";
    let project = Project::start(postgres.fields(json!({})), timings).await;
    postgres.allow_all().await;
    postgres
        .run("alter policy everyone on realtime.messages with check (pg_sleep(2) is not null)")
        .await;

    // Over HTTP, since a socket would keep the worker in any case.
    let broadcast = project.tenant.post("/api/broadcast/room/events/count?private=true");
    broadcast.json(&json!({})).ask().await.assert_status(202);
}
