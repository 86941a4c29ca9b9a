//! Changing one thing about a tenant, and nothing else.

use belfry_test_support::cluster::Site;
use belfry_test_support::connect::{Listener, Postgres, Project, SHOP, until_delivered};
use belfry_test_support::{Ask, Dev, run};
use futures_util::future::join_all;
use reqwest::Method;
use serde_json::{Value, json};

async fn settings(dev: &Dev) -> Value {
    dev.admin.get(SHOP).await.json()["data"]["extensions"][0]["settings"].take()
}

#[tokio::test]
async fn what_is_shown_can_be_sent_back_and_one_setting_changes_without_the_password() {
    let postgres = Postgres::start().await;
    let project = Project::open(&postgres).await;
    let Project { dev, tenant } = &project;
    dev.admin.update(SHOP, json!({"jwt_secret_next": "next"})).await;
    let mut listener = Listener::join(tenant).await;
    let (before, worker) = (dev.admin.get(SHOP).await.json(), project.read("placement").await);

    let file = dev.dir.path().join("shop.json");
    let shown = run(&mut dev.client(&["tenant", "show", SHOP, "--json"])).await.success();
    std::fs::write(&file, shown).unwrap();
    run(dev.client(&["tenant", "update", SHOP]).arg("--file").arg(&file)).await.success();
    assert_eq!(dev.admin.get(SHOP).await.json(), before);
    // Nor do keys concern a worker.
    dev.admin.update(SHOP, json!({"jwt_secret_next": "other", "jwt_jwks": {"keys": []}})).await;
    listener.expect_delivery(&postgres, 1).await;
    assert_eq!(project.read("placement").await["connect"]["epoch"], worker["connect"]["epoch"]);

    let mut expected = settings(dev).await;
    expected["db_pool"] = json!(10);
    run(&mut dev.client(&["tenant", "update", SHOP, "--set", "db_pool=10"])).await.success();
    dev.admin.update(SHOP, json!({"database_settings": {"db_pass_realtime": "unused"}})).await;
    assert_eq!(settings(dev).await, expected);
    assert_eq!(project.read("health").await["error"], Value::Null);
    until_delivered(tenant, &postgres).await;
}

#[tokio::test]
async fn concurrent_edits_all_hold_and_the_password_goes_nowhere_else() {
    // Nothing listens at its database's address.
    let (site, _reservation) = Site::reserve();
    let dev = Dev::with_timings("database_job=1").await;
    let database = json!({"db_host": site.0, "db_port": site.database().port(), "db_name": "n",
                          "db_user": "u", "db_password": "p", "region": "r", "ssl_verify": true});
    dev.add_tenant(SHOP, json!({"database_settings": database})).await;
    let change =
        async |changes: Value| dev.admin.put(SHOP, json!({"database_settings": changes})).await;

    let names = ["db_pool", "db_queue_target", "snapshot_max_rows", "poll_max_record_bytes"];
    for answer in join_all(names.map(|name| change(json!({name: 7})))).await {
        answer.assert_status(200);
    }
    let before = settings(&dev).await;
    assert_eq!(names.map(|name| &before[name]), [7; 4]);

    for (name, value) in [
        ("db_host", json!("localhost")),
        ("db_port", json!(site.database().port() + 1)),
        ("db_user", json!("other")),
        ("ssl_enforced", json!(false)),
        ("ssl_verify", Value::Null),
        ("ssl_ca_cert", json!("-----BEGIN CERTIFICATE-----")),
    ] {
        let mut whole = before.clone();
        whole[name] = value.clone();
        let whole = json!({"extensions": [{"type": "postgres", "settings": whole}]});
        for answer in [change(json!({name: value})).await, dev.admin.put(SHOP, whole).await] {
            assert!(answer.assert_status(422).body.contains("db_password must be given again"));
        }
    }
    assert!(change(json!({"db_pol": 2})).await.assert_status(422).body.contains("mean db_pool"));
    change(json!("db_pool")).await.assert_status(422);
    let update = |tenant, set| dev.client(&["tenant", "update", tenant, "--set", set]);
    run(&mut update(SHOP, "db_pool=0")).await.assert_complains_of(&["db_pool", "greater than 0"]);
    run(&mut update("dev", "db_pool=2")).await.assert_complains_of(&["db_host can't be blank"]);
    assert_eq!(settings(&dev).await, before);

    let more = ["--set", "db_password=q", "--set", "db_pool=null"];
    run(update(SHOP, "db_user=other").args(more)).await.success();
    let after = settings(&dev).await;
    assert_eq!((&after["db_user"], after.get("db_pool")), (&json!("other"), None));
}

#[tokio::test]
async fn a_new_tenant_is_told_its_limits_and_its_json_may_have_a_byte_order_mark() {
    let dev = Dev::start().await;
    let told = run(&mut dev.client(&["tenant", "create", "blog"])).await.success();
    assert!(told.contains("100 events a second") && told.contains("--set max_events"), "{told}");

    let create = ["tenant", "create", SHOP, "--json", "--set", "max_events_per_second=5"];
    let outcome = run(&mut dev.client(&create)).await;
    assert!(outcome.stderr.contains(" 5 events a second"), "{outcome:?}");
    let shown: Value = serde_json::from_str(&outcome.success()).unwrap();
    assert_eq!(shown["max_events_per_second"], 5);

    let request = dev.admin.request(Method::PUT, "/api/tenants/shop");
    let answer = request.body("\u{feff}{\"tenant\": {\"name\": \"Shop\"}}\r\n").ask().await;
    assert_eq!(answer.assert_status(200).json()["data"]["name"], "Shop");
}

#[tokio::test]
async fn a_slip_removes_no_key_and_lifts_no_limit() {
    let dev = Dev::start().await;
    let fields = json!({"jwt_secret_next": "next", "jwt_jwks_url": dev.url, "max_client_events_per_second": 5});
    let shop = dev.add_tenant(SHOP, fields).await;
    let before = dev.admin.get(SHOP).await.json();
    for (field, value, fault) in [
        ("jwt_secret", json!(" "), "can't be blank"),
        ("jwt_secret_next", json!(""), "can't be blank"),
        ("jwt_jwks_url", json!("\n"), "can't be blank"),
        ("jwt_jwks", json!({"keys": [{"kty": "RSA", "kid": "k"}]}), "has no usable key"),
    ] {
        let errors = dev.admin.put(SHOP, json!({field: value})).await.assert_status(422).json();
        assert!(errors["errors"][field][0].as_str().unwrap().starts_with(fault), "{errors}");
    }
    let update = ["tenant", "update", SHOP, "--secret", " "];
    run(&mut dev.client(&update)).await.assert_complains_of(&["jwt_secret", "blank"]);
    for slip in ["max_client_events_per_second=0", "client_presence_window_ms=-5"] {
        let update = ["tenant", "update", SHOP, "--set", slip];
        run(&mut dev.client(&update)).await.assert_complains_of(&["must be greater than 0"]);
    }
    dev.admin.get(SHOP).await.assert_json(200, before);
    shop.joined("room", json!({})).await;
    let unset = dev.admin.put(SHOP, json!({"max_client_events_per_second": 0})).await;
    assert_eq!(
        unset.assert_status(200).json()["data"]["max_client_events_per_second"],
        json!(null)
    );

    dev.admin.update(SHOP, json!({"jwt_jwks_url": null, "jwt_jwks": {"keys": []}})).await;
    let set = json!({"jwt_secret": true, "jwt_secret_next": true, "jwt_jwks": false, "jwt_jwks_url": false});
    let keys = dev.admin.request(Method::GET, "/api/tenants/shop/keys").ask().await;
    keys.assert_json(200, json!({"data": set}));
    let stranded = dev.admin.put(SHOP, json!({"jwt_secret": null, "jwt_secret_next": null})).await;
    assert!(stranded.assert_status(422).body.contains("has no usable key"));
}

#[tokio::test]
async fn a_tenant_is_created_with_its_name_or_not_at_all() {
    let dev = Dev::start().await;
    let create =
        |name: &str| dev.client(&["tenant", "create", SHOP, "--set", &format!("name={name}")]);
    run(&mut create(&"x".repeat(5000))).await.assert_complains_of(&["name", "too large"]);
    dev.admin.get(SHOP).await.assert_status(404);
    run(&mut create("The shop")).await.success();
    assert_eq!(dev.admin.get(SHOP).await.json()["data"]["name"], "The shop");

    let request = dev.admin.request(Method::PUT, "/api/tenants/mill").header("if-none-match", "*");
    let created = request.json(&json!({"tenant": {"jwt_secret": "s", "name": "Mill"}})).ask().await;
    assert_eq!(created.assert_status(201).json()["data"]["name"], "mill");
}
