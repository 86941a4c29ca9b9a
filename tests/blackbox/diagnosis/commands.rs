//! The two commands, as a developer uses them.

use belfry_test_support::connect::{Database, take_turn};
use belfry_test_support::{Dev, belfry, run};
use serde_json::Value;
use tempfile::TempDir;
use tokio::net::TcpListener;
use tokio::task::JoinSet;

#[tokio::test]
async fn a_fresh_dev_passes_and_the_printed_lines_cure_its_first_table() {
    let _turn = take_turn().await;
    let dir = TempDir::new().unwrap();
    let mut command = belfry(&["dev", "--port", "0", "--admin-port", "0"]);
    command.arg("--dir").arg(dir.path());
    command.envs(std::env::vars_os().filter(|(name, _)| name == "BELFRY_PG_BIN" || name == "PATH"));
    let dev = Dev::launch(&mut command, dir).await;
    let database = Database::at(dev.info["db_url"].as_str().expect("no Postgres was found"));
    let statement = |output: &str, start: &str| {
        let line = output.lines().map(str::trim).find(|line| line.starts_with(start));
        line.unwrap_or_else(|| panic!("no {start} in {output}")).to_owned()
    };
    let doctor = async || run(&mut dev.client(&["doctor"])).await;
    let output = doctor().await.success();
    assert!(output.ends_with("No table can be followed: the publication is empty.\n"), "{output}");

    database
        .run("create table todos (id int, task text); insert into todos values (1, 'a=b')")
        .await;
    let explain = async |flags: &[&str]| {
        let mut command = dev.client(&["explain", "--token", &dev.tenant.key]);
        run(command.args(flags)).await
    };
    let todos = ["--table", "public.todos", "--row", "task=a=b", "--filter", "id=eq.1"];
    let output = explain(&todos).await.success();
    assert!(output.ends_with("The change does not arrive.\n"), "{output}");
    database.run(&statement(&output, "alter publication")).await;

    let outcome = doctor().await;
    assert_eq!(outcome.status.code(), Some(1), "{outcome:?}");
    assert_eq!(outcome.stderr, "belfry: 1 fault in the database of dev\n");
    assert!(outcome.stdout.ends_with("\n1 fault.\n"), "{outcome:?}");
    let as_json = run(&mut dev.client(&["doctor", "--json"])).await;
    let report: Value = serde_json::from_str(&as_json.stdout).unwrap();
    assert!(as_json.status.code() == Some(1) && report["findings"][0]["code"] == "primary_key");
    database.run(&statement(&outcome.stdout, "alter table")).await;
    assert!(doctor().await.success().ends_with("No faults.\n"));

    database
        .run(
            "create table notes (id int primary key); insert into notes values (1);
             alter table notes enable row level security; create policy odd on notes using (id = 2);
             alter publication supabase_realtime add table notes",
        )
        .await;
    let output = explain(&["--table", "notes"]).await.success();
    assert!(output.ends_with("It depends on the row. This user can select 0 rows.\n"), "{output}");
    let output = explain(&["--table", "*"]).await.success();
    for line in [
        "public.notes: It depends on the row. This user can select 0 rows.",
        "public.todos: The change arrives, whatever the row.",
        "Of 2 tables, changes arrive from 1; it depends on the row in 1.",
    ] {
        assert!(output.lines().any(|it| it == line), "{output}");
    }

    let output =
        explain(&[&todos[..], &["--json", "--snapshot", "--select", "id,task"]].concat()).await;
    assert_eq!(serde_json::from_str::<Value>(&output.success()).unwrap()["arrives"], true);
    let output = explain(&["--topic", "room"]).await.success();
    assert!(output.ends_with("This user cannot join the channel.\n"), "{output}");
    dev.stop(rustix::process::Signal::TERM).await;
}

#[tokio::test]
async fn an_answer_without_a_summary_still_ends_with_a_verdict() {
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    let answer = r#"{"data": {"findings": [], "slots": [], "steps": [], "arrives": false}}"#;
    let router = axum::Router::new().fallback(async move || answer);
    let mut server = JoinSet::new();
    server.spawn(async { axum::serve(listener, router).await });
    for (words, verdict) in [
        (&["doctor"][..], "No faults.\n"),
        (&["explain", "--token", "a", "--topic", "a"], "A step stops it.\n"),
    ] {
        let output = run(belfry(words).args(["--admin-url", &url, "--admin-token", "a"])).await;
        assert!(output.success().ends_with(verdict), "{words:?}");
    }
}

#[tokio::test]
async fn mistakes_are_named_and_a_tenant_may_have_no_database() {
    let dev = Dev::start().await;
    let output = run(&mut dev.client(&["doctor"])).await.success();
    assert!(output.contains("no_database"), "{output}");
    assert!(output.ends_with("There is no database to check.\n"), "{output}");
    let explain = async |flags: &[&str]| {
        let mut command = dev.client(&["explain", "--token", &dev.tenant.key]);
        run(command.args(flags)).await
    };
    assert!(explain(&["--table", "a"]).await.success().contains("has no database"));
    explain(&[]).await.assert_complains_of(&["--table"]);
    explain(&["--table", "a", "--row", "1"]).await.assert_complains_of(&["COLUMN=VALUE"]);
    explain(&["--topic", "a", "--leave"]).await.assert_complains_of(&["--topic", "--leave"]);
    explain(&["--table", "a", "--tenant", "b"])
        .await
        .assert_complains_of(&["no tenant b", "--tenant"]);
}
