//! Nothing that one identity's check leaves behind reaches another's, on any path.

use belfry_test_support::Ask;
use belfry_test_support::changes::{Stage, all_of};
use belfry_test_support::connect::private;
use serde_json::{Value, json};

/// Each defines `my_team()`.
const KEEPERS: [(&str, &str); 9] = [
    (
        "an immutable function behind a quoted name",
        r#"create function frozen() returns text language sql immutable as $$ select auth.jwt() ->> 'team' $$;
         create view "my team" as select frozen() as team;
         create function my_team() returns text language plpgsql stable security definer as $$
           begin return (select team from "my team"); end $$"#,
    ),
    (
        "an immutable function behind an operator",
        "create function frozen(int) returns text language plpgsql immutable as $$
           begin return auth.jwt() ->> 'team'; end $$;
         create operator @@@ (rightarg = int, function = frozen);
         create function my_team() returns text language plpgsql stable as $$ begin return @@@ 1; end $$",
    ),
    (
        "an immutable function behind a cast",
        "create function frozen(point) returns text language plpgsql immutable as $$
           begin return auth.jwt() ->> 'team'; end $$;
         create cast (point as text) with function frozen(point);
         create function my_team() returns text language plpgsql stable as $$
           begin return '(1,1)'::point::text; end $$",
    ),
    (
        "a local setting",
        "create function my_team() returns text language plpgsql stable as $$ begin
           return coalesce(nullif(current_setting('app.team', true), ''),
                           set_config('app.team', auth.jwt() ->> 'team', true)); end $$",
    ),
    (
        "a session's setting",
        "create function my_team() returns text language sql as $$
           select coalesce(nullif(current_setting('app.team', true), ''),
                           set_config('app.team', auth.jwt() ->> 'team', false)) $$",
    ),
    (
        "an immutable function",
        "create function my_team() returns text language plpgsql immutable as $$
           begin return auth.jwt() ->> 'team'; end $$",
    ),
    (
        "an immutable function behind a stable one",
        "create function frozen() returns text language sql immutable as $$ select auth.jwt() ->> 'team' $$;
         create function my_team() returns text language plpgsql stable security definer as $$
           begin return Frozen(); end $$",
    ),
    (
        "an immutable function beside the claims",
        "create function frozen() returns text language plpgsql immutable as $$
           begin return auth.jwt() ->> 'team'; end $$;
         create function my_team() returns text language sql stable as $$
           select coalesce(current_setting('request.jwt.claim.team', true), frozen()) $$",
    ),
    (
        "an immutable function behind a view",
        "create function frozen() returns text language sql immutable as $$ select auth.jwt() ->> 'team' $$;
         create view mine as select frozen() as team;
         create function my_team() returns text language plpgsql stable security definer as $$
           begin return (select team from mine); end $$",
    ),
];

const FORGET: &str = "drop function if exists my_team, frozen cascade";

fn of_team(team: &str) -> Value {
    json!({"role": "authenticated", "team": team})
}

#[tokio::test]
async fn changes_and_snapshots_are_each_subscribers_own() {
    let stage = Stage::start().await;
    for (number, (what, definition)) in KEEPERS.into_iter().enumerate() {
        eprintln!("with {what}");
        stage.run(&format!("{FORGET}; {definition}")).await;
        // The second is judged by selecting the live row.
        for (kind, policy) in
            ["team = my_team()", "tableoid <> 0 and team = my_team()"].iter().enumerate()
        {
            let table = format!("docs_{number}_{kind}");
            stage.table(&table, "id int primary key, team text").await;
            stage.protect(&table, policy).await;
            let mut red = stage.watch(of_team("red"), &table).await;
            let mut blue = stage.watch(of_team("blue"), &table).await;
            for id in [1, 3] {
                stage
                    .run(&format!("insert into {table} values ({id}, 'red'), ({id} + 1, 'blue')"))
                    .await;
                red.expect_rows(&[id]).await;
                blue.expect_rows(&[id + 1]).await;
            }
            let mut live = all_of(&table);
            live["snapshot"] = json!(true);
            for (team, ids) in [("red", [1, 3]), ("blue", [2, 4]), ("red", [1, 3])] {
                let rows = stage
                    .client(of_team(team), &[live.clone()])
                    .await
                    .try_snapshot()
                    .await
                    .unwrap();
                assert_eq!(
                    Vec::from_iter(rows.iter().map(|row| row.data["record"]["id"].clone())),
                    ids
                );
            }
        }
    }
}

#[tokio::test]
async fn private_channels_are_each_users_own_alone_and_in_a_crowd() {
    let stage = Stage::start().await;
    stage.until("to_regclass('realtime.messages') is not null").await;
    let tenant = &stage.project.tenant;
    for (what, definition) in KEEPERS {
        stage
            .run(&format!(
                "{FORGET}; {definition};
                 create policy teams on realtime.messages using (realtime.topic() = my_team())"
            ))
            .await;
        let may_use_red = async |(number, team): (usize, &str)| {
            let user = tenant.with_key(
                &tenant.token(json!({"role": "authenticated", "team": team, "n": number})),
            );
            let joined = user.connect().await.try_join("red", json!({"config": private()})).await;
            let sent = user.post("/api/broadcast/red/events/e?private=true").ask().await;
            assert_eq!(
                (joined.is_ok(), sent.status == 202),
                (team == "red", team == "red"),
                "{what}"
            );
        };
        let teams = || ["red", "blue"].into_iter().cycle().enumerate();
        for user in teams().take(4) {
            may_use_red(user).await;
        }
        futures_util::future::join_all(teams().take(24).map(may_use_red)).await;
    }
}
