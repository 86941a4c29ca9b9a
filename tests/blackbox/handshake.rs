//! Who gets a socket, and of which tenant.

use belfry_test_support::{Ask, Dev, Format};
use reqwest::Method;
use serde_json::json;

const NOT_A_JWT: &str = "The token provided is not a valid JWT";

#[tokio::test]
async fn both_paths_serve_both_formats_to_any_origin() {
    let dev = Dev::start().await;
    for path in ["/socket/websocket", "/realtime/v1/websocket"] {
        for query in ["", "&vsn=1.0.0", "&vsn=1.0.3", "&vsn=2.0.0", "&log_level=loud&vsndate=1"] {
            let target = format!("{path}?apikey={}{query}", dev.tenant.key);
            let origin = [("origin", "https://elsewhere.test")];
            let mut socket = dev.tenant.handshake(&target, &origin).await.expect(&target);
            socket.join("room", json!({})).await;
        }
    }
}

#[tokio::test]
async fn refusals_come_in_order() {
    let dev = Dev::start().await;
    // Without a default tenant, a host can name none.
    dev.admin.delete("dev").await;
    let fields = json!({"suspend": true, "max_concurrent_users": 0, "max_joins_per_second": 0});
    let shop = dev.add_tenant("shop", fields).await;
    let nobody = shop.with_host("nobody.belfry.test");
    let error = |text| json!({"error": text});

    // Each request has every later fault too: none is even an upgrade.
    nobody.anonymous(Method::POST, "/socket/websocket?vsn=3.0.0").ask().await.assert_empty(400);
    nobody.anonymous(Method::GET, "/socket/websocket?vsn=3.0.0").ask().await.assert_empty(403);
    let lost = nobody.anonymous(Method::GET, "/socket/websocket").ask().await;
    lost.assert_json(404, error("Tenant not found"));
    assert_eq!(lost.header("x-tenant-looked-up"), Some("nobody, dev"));
    assert!(dev.process.log().contains("nobody, dev"));

    let ask = async |query: &str| {
        shop.anonymous(Method::GET, &format!("/socket/websocket?{query}")).ask().await
    };
    let key = format!("apikey={}", shop.key);
    ask("").await.assert_json(403, error("Realtime was disabled for this tenant"));
    dev.admin.update("shop", json!({"suspend": false})).await;
    ask("").await.assert_json(401, error("API key is missing"));
    ask("apikey=junk").await.assert_json(401, error(NOT_A_JWT));
    ask(&key).await.assert_json(429, error("Too many connected users"));
    dev.admin.update("shop", json!({"max_concurrent_users": 1})).await;
    ask(&key).await.assert_json(429, error("Too many joins per second"));
    dev.admin.update("shop", json!({"max_joins_per_second": 100})).await;
    ask(&key).await.assert_status(400);
    shop.joined("room", json!({})).await;
}

#[tokio::test]
async fn the_key_is_the_x_api_key_header_or_else_the_query() {
    let dev = Dev::start().await;
    let (tenant, key) = (&dev.tenant, dev.tenant.key.as_str());
    tenant.handshake("/socket/websocket?apikey=junk", &[("x-api-key", key)]).await.unwrap();

    let target = format!("/socket/websocket?apikey={key}");
    let overruled = tenant.handshake(&target, &[("x-api-key", "junk")]).await.unwrap_err();
    overruled.assert_json(401, json!({"error": NOT_A_JWT}));

    let unread = [("apikey", key), ("authorization", &format!("Bearer {key}"))];
    let keyless = tenant.handshake("/socket/websocket", &unread).await.unwrap_err();
    keyless.assert_json(401, json!({"error": "API key is missing"}));
}

#[tokio::test]
async fn the_first_label_of_the_host_names_the_tenant_and_other_hosts_get_the_default() {
    let dev = Dev::start().await;
    let shop = dev.add_tenant("shop", json!({})).await;
    for host in ["shop", "shop:4000", "shop.example.test", "SHOP.a.b.test:443"] {
        shop.with_host(host).try_connect(Format::V2).await.expect(host);
        dev.tenant.with_host(host).expect_refusal(401, "Failed to validate JWT signature").await;
    }

    // These must not capture the addresses that begin like them.
    dev.add_tenant("127", json!({})).await;
    dev.add_tenant("localhost", json!({})).await;
    for host in ["127.0.0.1:80", "[::1]:80", "localhost:80", "dev.test", "www.shop.test"] {
        dev.tenant.with_host(host).try_connect(Format::V2).await.expect(host);
    }
}

#[tokio::test]
async fn a_tenant_is_found_as_soon_as_it_is_created_though_it_was_just_unknown() {
    let dev = Dev::with_timings("unknown_tenant=600000").await;
    dev.admin.delete("dev").await;
    dev.tenant.with_host("shop.belfry.test").expect_refusal(404, "Tenant not found").await;
    dev.add_tenant("shop", json!({})).await.joined("room", json!({})).await;
}

#[tokio::test]
async fn the_connection_header_may_come_on_two_lines() {
    use tokio::io::{AsyncReadExt, AsyncWriteExt};
    let dev = Dev::start().await;
    let mut stream = tokio::net::TcpStream::connect(dev.tenant.address).await.unwrap();
    let request = format!(
        "GET /socket/websocket?apikey={} HTTP/1.1\r\nHost: localhost\r\nConnection: keep-alive\r\n\
         Connection: Upgrade\r\nUpgrade: websocket\r\nSec-WebSocket-Version: 13\r\n\
         Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n",
        dev.tenant.key
    );
    stream.write_all(request.as_bytes()).await.unwrap();
    let mut status = [0; 12];
    stream.read_exact(&mut status).await.unwrap();
    assert_eq!(str::from_utf8(&status), Ok("HTTP/1.1 101"));
}
