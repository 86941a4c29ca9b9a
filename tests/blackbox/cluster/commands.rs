//! `belfry tenant` and `belfry cluster`. Members and backups have stories of their own.

use belfry_test_support::cluster::{Cluster, EU, Everywhere, Plan};
use belfry_test_support::{Ask, belfry, eventually, run};
use reqwest::Method;
use rustix::process::Signal;
use serde_json::{Value, json};

async fn table(cluster: &Cluster, line: &str) -> String {
    run(&mut cluster.client(&line.split(' ').collect::<Vec<_>>())).await.success()
}

async fn json_of(cluster: &Cluster, line: &str) -> Value {
    serde_json::from_str(&table(cluster, &format!("{line} --json")).await).unwrap()
}

fn has_row(table: &str, cells: &[&str]) -> bool {
    table.lines().any(|row| cells.iter().all(|cell| row.split_whitespace().any(|it| it == *cell)))
}

#[tokio::test]
async fn a_tenant_is_created_shown_changed_and_deleted() {
    let cluster = Plan::of(1, &["a"]).start().await;
    let created = json_of(&cluster, "tenant create shop --set max_concurrent_users=77").await;
    let secret = created["jwt_secret"].as_str().unwrap().to_owned();
    let shop = Everywhere { id: "shop".into(), secret, site: cluster.site };
    let mut ann = shop.at("a").joined("room", json!({})).await;
    cluster.until_routes("shop", &["a"]).await;

    assert!(has_row(&table(&cluster, "tenant list").await, &["shop", "77"]));
    table(&cluster, "tenant update shop --set max_concurrent_users=78").await;
    let shown = json_of(&cluster, "tenant show shop").await;
    assert_eq!(shown["max_concurrent_users"], 78);
    assert_eq!(shown["placement"]["routes"], json!(["a"]));
    assert!(!shown.to_string().contains(&shop.secret));

    for (args, words) in [
        (&["tenant", "create", "shop"][..], &["shop", "exists"][..]),
        (&["tenant", "show", "typo"], &["typo"]),
        (&["tenant", "delete", "typo"], &["typo"]),
        (&["tenant", "update", "typo", "--set", "suspend=true"], &["typo"]),
        (&["tenant", "update", "shop", "--set", "colour=red"], &["colour"]),
        (&["tenant", "update", "shop", "--set", "suspend=maybe"], &["suspend"]),
    ] {
        run(&mut cluster.client(args)).await.assert_complains_of(words);
    }
    ann.expect_quiet().await;

    table(&cluster, "tenant delete shop").await;
    ann.expect_disconnect("room").await;
    assert_eq!(json_of(&cluster, "tenant list").await, json!([]));
}

#[tokio::test]
async fn a_secret_is_taken_without_the_end_of_its_line() {
    let cluster = Plan::of(1, &["a"]).start().await;
    table(&cluster, "tenant create shop --secret one\r").await;
    table(&cluster, "tenant create mill --set jwt_secret=two\n").await;
    let made = json_of(&cluster, "tenant create farm --set jwt_jwks=null").await;
    for (id, secret) in
        [("shop", "one"), ("mill", "two"), ("farm", made["jwt_secret"].as_str().unwrap())]
    {
        let tenant = Everywhere { id: id.into(), secret: secret.into(), site: cluster.site };
        tenant.at("a").joined("room", json!({})).await;
    }
}

#[tokio::test]
async fn status_shows_members_and_a_drained_node_and_fails_without_a_leader() {
    let mut cluster = Plan::of(3, &["a", "c"]).start().await;
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    table(&cluster, "cluster drain c").await;
    run(&mut cluster.client(&["cluster", "drain", "typo"])).await.assert_complains_of(&["typo"]);

    let status = table(&cluster, "cluster status").await;
    assert!(has_row(&status, &[&cluster.site.member(leader).to_string(), "leader"]), "{status}");
    assert!(has_row(&status, &["a", "up"]) && has_row(&status, &["c", EU, "draining"]), "{status}");
    assert_eq!(json_of(&cluster, "cluster status").await["leader"], leader);

    let other = (1..=3).find(|seat| ![leader, follower].contains(seat)).unwrap();
    cluster.stop_member(other, Signal::KILL).await;
    let status = eventually("the member to be missed", async || {
        let status = table(&cluster, "cluster status").await;
        if status.contains(&format!("degraded: member {other} is down")) {
            Ok(status)
        } else {
            Err(status)
        }
    })
    .await;
    assert!(has_row(&status, &[&cluster.site.member(other).to_string(), "down"]), "{status}");

    cluster.stop_member(leader, Signal::KILL).await;
    let outcome = eventually("the leader to be missed", async || {
        let outcome = run(&mut cluster.client(&["cluster", "status"])).await;
        if outcome.status.success() { Err(outcome) } else { Ok(outcome) }
    })
    .await;
    assert!(outcome.stderr.contains("no leader"), "{outcome:?}");
    assert!(has_row(&outcome.stdout, &["c", EU, "unknown"]), "{outcome:?}");
    assert!(!has_row(&outcome.stdout, &["a", "0"]), "{outcome:?}");

    let (_, unread) = std::io::pipe().unwrap();
    let piped = cluster.client(&["cluster", "status"]).stdout(unread).output().unwrap();
    assert_eq!(piped.status.code(), Some(1), "{piped:?}");
}

#[tokio::test]
async fn a_leader_that_dies_after_a_write_loses_no_secret_and_hides_no_slot() {
    let mut cluster = Plan::of(3, &["a"]).start().await;
    // It takes connections and says nothing, so the leader waits after each write.
    let silent = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = silent.local_addr().unwrap().port();
    let settings = json!({"db_host": "127.0.0.1", "db_port": port, "db_name": "d", "db_user": "u", "db_password": "p", "region": EU});
    let extensions = json!([{"type": "postgres_cdc_rls", "settings": settings}]);
    let (leader, follower) = (cluster.leader().await, cluster.follower().await);
    let admin = cluster.admin_at(follower);
    let import = admin.request(Method::POST, "/api/tenants/shop/import");
    let shop = json!({"tenant": {"jwt_secret": "s", "extensions": extensions}});
    import.json(&shop).ask().await.assert_status(200);

    let server = ["--admin-url", &admin.url, "--admin-token", &admin.token];
    let set = format!("extensions={extensions}");
    let [mut create, mut delete] =
        [&["create", "blog", "--json", "--set", &set][..], &["delete", "shop"]]
            .map(|args| belfry(&[&["tenant"], args, &server].concat()));
    let killing = async {
        eventually("both writes", async || {
            let status = admin.get("blog").await.status;
            let is_logged =
                cluster.logs().iter().any(|(_, log)| log.contains("'belfry_changes_shop_"));
            if status == 200 && is_logged { Ok(()) } else { Err((status, is_logged)) }
        })
        .await;
        cluster.stop_member(leader, Signal::KILL).await;
    };
    let (created, deleted, ()) = tokio::join!(run(&mut create), run(&mut delete), killing);

    assert!(deleted.stderr.contains(&format!("127.0.0.1:{port}/d may remain")), "{deleted:?}");
    assert!(!created.status.success(), "{created:?}");
    assert!(created.stderr.contains("may or may not have applied"), "{created:?}");
    let printed: Value = serde_json::from_str(&created.stdout).unwrap();
    let secret = printed["jwt_secret"].as_str().unwrap().to_owned();
    let blog = Everywhere { id: "blog".into(), secret, site: cluster.site };
    blog.at("a").joined("room", json!({})).await;
}
