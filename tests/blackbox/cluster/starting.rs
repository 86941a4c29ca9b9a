//! Mistakes in how a member or a node is started.

use std::process::Command;

use belfry_test_support::cluster::{OTHER_SECRET, Plan, US};
use belfry_test_support::{Ask, Process, get, run};
use rustix::process::Signal;
use serde_json::json;

async fn until_logged(command: &mut Command, words: &str) -> Process {
    let mut process = Process::spawn(command);
    process.until(words, |it| it.log().contains(words).then_some(())).await;
    process
}

#[tokio::test]
async fn a_missing_or_short_secret_is_named() {
    let cluster = Plan::of(1, &[]).start().await;
    for name in ["API_JWT_SECRET", "BELFRY_CLUSTER_SECRET", "BELFRY_ENCRYPTION_KEY"] {
        run(cluster.member_command(2).env_remove(name)).await.assert_complains_of(&[name]);
    }
    for name in ["BELFRY_CLUSTER_SECRET", "BELFRY_ENCRYPTION_KEY"] {
        run(cluster.member_command(2).env(name, "short")).await.assert_complains_of(&[name, "32"]);
    }
    assert!(!cluster.data_dir(2).exists());

    let mut node = cluster.node_command("a");
    node.env_remove("BELFRY_CLUSTER_SECRET");
    run(&mut node).await.assert_complains_of(&["BELFRY_CLUSTER_SECRET"]);
    node.env("BELFRY_CLUSTER_SECRET_FILE", "absent");
    run(&mut node).await.assert_complains_of(&["BELFRY_CLUSTER_SECRET_FILE", "absent"]);
}

#[tokio::test]
async fn a_bad_flag_is_named() {
    let cluster = Plan::of(1, &[]).start().await;
    let (taken, ip) = (cluster.site.member(1), cluster.site.0);
    let member = "control-plane --id 1 --data-dir data --admin-listen 127.0.0.1:0";
    let node = format!("data-plane --region r --listen {ip}:0 --control-plane {taken}");
    for (line, words) in [
        ("control-plane --id 1".into(), &["--data-dir"][..]),
        (format!("{member} --listen {taken}"), &["--listen"]),
        (format!("{member} --listen {ip}:0 --peers 2={taken}"), &["--peers", "seat 1"]),
        (format!("{member} --listen {ip}:0 --peers 1={ip}"), &["--peers", "HOST:PORT"]),
        (format!("{member} --listen {ip}:0 --peers 1={ip}:1,1={ip}:2"), &["--peers", "twice"]),
        (format!("{member} --listen {ip}:0 --region-mapping []"), &["--region-mapping"]),
        (format!("{node} --peer-listen {ip}:0"), &["--name"]),
        (format!("{node} --peer-listen {ip}:0 --name a/b"), &["--name", "a/b"]),
        (format!("{node} --peer-listen {taken} --name a"), &["--peer-listen"]),
        (format!("{node} --peer-listen {ip}:0 --name a --tls-cert cert.pem"), &["--tls-key"]),
    ] {
        let args: Vec<_> = line.split(' ').collect();
        run(&mut cluster.command(&args)).await.assert_complains_of(words);
    }
}

#[tokio::test]
async fn a_process_with_a_wrong_secret_or_key_says_which_and_changes_nothing() {
    let mut cluster = Plan::of(3, &["a"]).start().await;
    let outcome = run(cluster.node_command("b").env("BELFRY_CLUSTER_SECRET", OTHER_SECRET)).await;
    assert_eq!(outcome.status.code(), Some(1));
    assert!(
        outcome.stderr.lines().last().unwrap().contains("BELFRY_CLUSTER_SECRET"),
        "{outcome:?}"
    );

    // An empty member has only its peers to tell it.
    let seat = cluster.follower().await;
    cluster.stop_member(seat, Signal::KILL).await;
    std::fs::remove_dir_all(cluster.data_dir(seat)).unwrap();
    let mut member = cluster.member_command(seat);
    member.env("BELFRY_CLUSTER_SECRET", OTHER_SECRET);
    let outsider = until_logged(&mut member, "BELFRY_CLUSTER_SECRET").await;
    get(&format!("{}/readyz", cluster.admin_at(seat).url)).ask().await.assert_status(503);
    drop(outsider);

    std::fs::remove_dir_all(cluster.data_dir(seat)).unwrap();
    let outcome =
        run(cluster.member_command(seat).env("BELFRY_ENCRYPTION_KEY", OTHER_SECRET)).await;
    assert_eq!(outcome.status.code(), Some(1));
    assert!(
        outcome.stderr.lines().last().unwrap().contains("BELFRY_ENCRYPTION_KEY"),
        "{outcome:?}"
    );

    assert_eq!(cluster.column("members", "id").await, json!([1, 2, 3]));
    assert_eq!(cluster.column("nodes", "name").await, json!(["a"]));
    cluster.add_tenant("shop", json!({})).await.at("a").joined("room", json!({})).await;
}

#[tokio::test]
async fn a_second_node_with_a_taken_name_waits_until_the_first_has_gone() {
    let mut cluster = Plan::of(1, &["a"]).start().await;
    let shop = cluster.add_tenant("shop", json!({})).await;
    let mut ann = shop.at("a").joined("room", json!({})).await;
    let site = cluster.site;
    let mut command = cluster.command(&["data-plane", "--name", "A", "--region", US]);
    command.args(["--listen", &site.clients("b").to_string()]);
    command.args(["--peer-listen", &site.peers("b").to_string()]);
    command.args(["--control-plane", &site.member(1).to_string()]);
    let _namesake = until_logged(&mut command, "--name").await;

    get(&format!("http://{}/readyz", site.clients("b"))).ask().await.assert_status(503);
    assert_eq!(cluster.column("nodes", "address").await, json!([site.peers("a")]));
    ann.expect_quiet().await;

    drop(ann);
    cluster.stop_node("a", Signal::TERM).await;
    cluster.until_column("nodes", "address", json!([site.peers("b")])).await;
    shop.at("b").joined("room", json!({})).await;
}
