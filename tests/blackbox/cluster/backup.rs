//! A backup, and the clusters that take it or refuse it.

use std::path::Path;

use belfry_test_support::cluster::{
    Cluster, Everywhere, NODES, OTHER_SECRET, Plan, chatter_during,
};
use belfry_test_support::run;
use serde_json::json;
use tempfile::TempDir;

/// `action` is `backup` or `restore`.
fn command(cluster: &Cluster, action: &str, file: &Path) -> std::process::Command {
    cluster.client(&["cluster", action, file.to_str().unwrap()])
}

#[tokio::test]
async fn a_backup_restores_into_a_new_cluster_where_the_old_tokens_work() {
    let dir = TempDir::new().unwrap();
    let file = dir.path().join("backup");
    let old = Plan::full().start().await;
    let shop = old.add_tenant("shop", json!({"max_channels_per_client": 7})).await;
    old.add_tenant("closed", json!({"suspend": true})).await;
    let tenants = old.read("/api/tenants").await;
    run(&mut command(&old, "backup", &file)).await.success();
    assert!(!std::fs::read_to_string(&file).unwrap().contains(&shop.secret));
    drop(old);

    let plan = Plan::full().timings("receipt=20000");
    let new = plan.variable("BELFRY_CLUSTER_SECRET", OTHER_SECRET).start().await;
    let shop = Everywhere { site: new.site, ..shop };
    // A node that has found the tenant missing must hear that it is there.
    shop.at("a").expect_refusal(404, "Tenant not found").await;
    run(&mut command(&new, "restore", &file)).await.success();
    assert_eq!(new.read("/api/tenants").await, tenants);
    assert!(chatter_during(&shop, &NODES, async {}).await.is_empty());
}

#[tokio::test]
async fn a_backup_that_does_not_fit_is_refused_and_changes_nothing() {
    let dir = TempDir::new().unwrap();
    let [file, cut] = ["backup", "cut"].map(|name| dir.path().join(name));
    let old = Plan::of(1, &[]).start().await;
    old.add_tenant("shop", json!({})).await;
    run(&mut command(&old, "backup", &file)).await.success();
    let link = dir.path().join("link");
    std::os::unix::fs::symlink(&file, &link).unwrap();
    for special in [&link, Path::new("-")] {
        run(&mut command(&old, "backup", special)).await.assert_complains_of(&["regular file"]);
    }
    let bytes = std::fs::read(&file).unwrap();
    std::fs::write(&cut, &bytes[..bytes.len() - 10]).unwrap();

    old.admin().delete("shop").await;
    run(&mut command(&old, "restore", &cut)).await.assert_complains_of(&["damaged"]);
    old.add_tenant("other", json!({})).await;
    run(&mut command(&old, "restore", &file)).await.assert_complains_of(&["new cluster"]);
    old.admin().get("shop").await.assert_status(404);
    drop(old);

    let new = Plan::of(1, &[]).variable("BELFRY_ENCRYPTION_KEY", OTHER_SECRET).start().await;
    run(&mut command(&new, "restore", &file)).await.assert_complains_of(&["ENCRYPTION_KEY"]);
    assert_eq!(new.read("/api/tenants").await, json!([]));
}
