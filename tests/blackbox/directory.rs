//! The directory of `belfry dev`: what it holds, what survives in it, and what is wrong with it.

use std::os::unix::fs::PermissionsExt;

use belfry_test_support::{Dev, Tenant, run};
use rustix::process::Signal;
use serde_json::{Value, json};
use tempfile::TempDir;

#[tokio::test]
async fn dev_json_is_private_and_has_keys_that_work() {
    let mut dev = Dev::start().await;
    let mode = std::fs::metadata(dev.dir.path().join("dev.json")).unwrap().permissions().mode();
    assert_eq!(mode & 0o777, 0o600);
    assert_eq!((&dev.info["tenant"], dev.info.get("db_url")), (&json!("dev"), Some(&Value::Null)));
    assert!([&dev.url, &dev.admin.url].iter().all(|url| url.starts_with("http://127.0.0.1:")));

    dev.admin.get("dev").await.assert_status(200);
    let service_key = dev.info["service_role_key"].as_str().unwrap();
    for key in [&dev.tenant.key, service_key, &dev.tenant.token(json!({}))] {
        dev.tenant.with_key(key).joined("room", json!({})).await;
    }

    let has_snippet = |text: &String| text.contains("createClient");
    let welcome = dev.process.until("a snippet", |it| Some(it.stdout()).filter(has_snippet)).await;
    assert!(welcome.contains(&dev.url) && welcome.contains(&dev.tenant.key), "{welcome}");
    assert!(!welcome.contains(&dev.tenant.secret));
    // The console's link has it after the #, which a browser sends nowhere.
    let link = format!("{}/#", dev.admin.url);
    let mut with_token = welcome.split_whitespace().filter(|word| word.contains(&dev.admin.token));
    assert!(with_token.all(|word| word.starts_with(&link)), "{welcome}");
}

#[tokio::test]
async fn tenants_and_keys_survive_a_stop_and_a_kill() {
    let mut dev = Dev::start().await;
    for (id, signal) in [("stopped", Signal::TERM), ("killed", Signal::KILL)] {
        dev.add_tenant("deleted", json!({})).await;
        dev.admin.delete("deleted").await;
        dev.admin.update("dev", json!({"max_payload_size_in_kb": id.len()})).await;
        let (info, own) = (dev.info.clone(), dev.admin.get("dev").await.json());
        let tenant = dev.add_tenant(id, json!({"max_concurrent_users": 7})).await;
        let shown = dev.admin.get(id).await.json();

        dev = dev.restart(signal).await;
        for key in ["admin_token", "jwt_secret", "anon_key", "service_role_key"] {
            assert_eq!(dev.info[key], info[key], "{key}");
        }
        dev.admin.get(id).await.assert_json(200, shown);
        dev.admin.get("dev").await.assert_json(200, own);
        dev.admin.get("deleted").await.assert_status(404);
        Tenant { address: dev.tenant.address, ..tenant }.joined("room", json!({})).await;
    }
}

#[tokio::test]
async fn a_newer_or_damaged_directory_gets_one_line_and_is_left_as_it_is() {
    let dir = Dev::start().await.stop(Signal::TERM).await;
    let newer = br#"{"format": 999}"#;
    for (file, contents, words) in [
        ("secrets.json", &newer[..], &["secrets.json", "newer"][..]),
        ("secrets.json", b"{\"format\": 1, \"crea", &["secrets.json"]),
        ("control-plane/member.json", newer, &["member.json", "newer"]),
        ("control-plane/member.json", b"", &["member.json"]),
        ("control-plane/log.redb", &[7; 8192], &["log.redb"]),
    ] {
        let path = dir.path().join(file);
        let sound = std::fs::read(&path).unwrap();
        std::fs::write(&path, contents).unwrap();
        run(&mut Dev::command(dir.path())).await.assert_complains_of(words);
        assert_eq!(std::fs::read(&path).unwrap(), contents);
        std::fs::write(&path, sound).unwrap();
    }

    std::fs::remove_file(dir.path().join("secrets.json")).unwrap();
    run(&mut Dev::command(dir.path())).await.assert_complains_of(&["secrets.json"]);
}

#[tokio::test]
async fn a_second_server_on_one_directory_gets_one_line_and_disturbs_nothing() {
    let dev = Dev::start().await;
    let dir = dev.dir.path();
    run(&mut Dev::command(dir)).await.assert_complains_of(&[dir.to_str().unwrap()]);
    let info: Value =
        serde_json::from_slice(&std::fs::read(dir.join("dev.json")).unwrap()).unwrap();
    assert_eq!(info, dev.info);
    dev.add_tenant("shop", json!({})).await;
}

#[tokio::test]
async fn a_file_in_place_of_the_directory_gets_one_line() {
    let parent = TempDir::new().unwrap();
    let file = parent.path().join("occupied");
    std::fs::write(&file, "").unwrap();
    run(&mut Dev::command(&file)).await.assert_complains_of(&["occupied"]);
}
