//! What an operator reads on standard error.

use belfry_test_support::{Dev, Format};
use serde_json::{Value, json};

fn lines_with(dev: &Dev, code: &str) -> Vec<Value> {
    let log = dev.process.log();
    let lines = log.lines().map(|line| serde_json::from_str::<Value>(line).unwrap());
    lines.filter(|line| line["code"] == code).collect()
}

#[tokio::test]
async fn a_json_line_names_the_tenant_and_the_code_and_no_token() {
    let dev = Dev::with_flags(&["--log-format", "JSON"]).await;
    let shop = dev.add_tenant("shop", json!({"private_only": true})).await;
    let forged = shop.with_key(&dev.tenant.key);

    shop.connect().await.refused_join("room", json!({})).await;
    assert_eq!(forged.try_connect(Format::V2).await.err().unwrap().status, 401);

    for code in ["PrivateOnly", "JwtSignatureError"] {
        let [line]: [Value; 1] = lines_with(&dev, code).try_into().unwrap();
        assert_eq!([&line["level"], &line["tenant"]], ["INFO", "shop"]);
        assert!(line["timestamp"].as_str().unwrap().parse::<jiff::Timestamp>().is_ok(), "{line}");
    }
    assert!(!dev.process.log().contains("eyJ"));
}

#[tokio::test]
async fn a_client_that_keeps_failing_gets_ten_lines_and_silences_no_other_tenant() {
    let dev = Dev::with_flags(&["--log-format", "json"]).await;
    let fields = json!({"private_only": true, "max_joins_per_second": 100_000});
    for (id, joins) in [("noisy", 200), ("quiet", 1)] {
        let mut socket = dev.add_tenant(id, fields.clone()).await.connect().await;
        for _ in 0..joins {
            socket.refused_join("room", json!({})).await;
        }
    }

    let lines = lines_with(&dev, "PrivateOnly");
    let count = |tenant: &str| lines.iter().filter(|line| line["tenant"] == tenant).count();
    assert_eq!([count("noisy"), count("quiet")], [10, 1]);
    let errors = dev.metrics().await.value("realtime_channel_error", &[r#"tenant="noisy""#]);
    assert_eq!(errors, Some(200.0));
}
