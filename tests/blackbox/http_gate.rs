//! What every client route checks and adds: the tenant, the token, rate headers and CORS.

use belfry_test_support::{Ask, Dev};
use reqwest::Method;
use serde_json::{Value, json};

const ROUTES: [&str; 4] = [
    "/api/broadcast",
    "/api/broadcast/room/events/e",
    "/realtime/v1/api/broadcast",
    "/realtime/v1/api/broadcast/room/events/e",
];

/// Good for both routes.
fn body() -> Value {
    json!({"messages": [{"topic": "room", "event": "e", "payload": {}}]})
}

#[tokio::test]
async fn the_tenant_is_checked_then_the_token_then_suspension() {
    let dev = Dev::start().await;
    dev.admin.delete("dev").await;
    let shop = dev.add_tenant("shop", json!({"suspend": true})).await;
    let nobody = shop.with_host("nobody.belfry.test").with_key("junk");
    for route in ROUTES {
        for (tenant, status, message) in [
            (&nobody, 401, "Tenant not found in database"),
            (&shop.with_key("junk"), 401, "Unauthorized"),
            (&shop, 403, "Tenant is suspended"),
        ] {
            let answer = tenant.post(route).json(&body()).ask().await;
            answer.assert_json(status, json!({"message": message}));
        }
    }

    let ping = shop.anonymous(Method::GET, "/api/ping").ask().await;
    ping.assert_json(200, json!({"message": "Success"}));
    shop.anonymous(Method::HEAD, "/api/ping").ask().await.assert_empty(200);
    for request in [nobody.anonymous(Method::GET, "/api/ping"), nobody.post(ROUTES[0])] {
        let lost = request.ask().await;
        assert_eq!(lost.assert_status(401).header("x-tenant-looked-up"), Some("nobody, dev"));
    }
}

#[tokio::test]
async fn the_token_is_the_bearer_or_else_the_apikey_header() {
    let dev = Dev::start().await;
    let key = dev.tenant.key.as_str();
    let expired = dev.tenant.token(json!({"exp": 1}));
    let roleless = dev.tenant.token(json!({"role": null}));
    for route in ROUTES {
        for (headers, status) in [
            (vec![("apikey", key)], 202),
            (vec![("authorization", &format!("bEARER {key}")), ("apikey", "junk")], 202),
            (vec![("authorization", "Bearer junk"), ("apikey", key)], 401),
            (vec![("authorization", key)], 401),
            (vec![("apikey", &expired)], 401),
            (vec![("apikey", &roleless)], 401),
            (vec![], 401),
        ] {
            // The query's key is never read.
            let mut request = dev.tenant.anonymous(Method::POST, &format!("{route}?apikey={key}"));
            for &(name, value) in &headers {
                request = request.header(name, value);
            }
            assert_eq!(request.json(&body()).ask().await.status, status, "{route} {headers:?}");
        }
    }
}

#[tokio::test]
async fn answers_carry_the_rate_and_allow_any_origin() {
    let dev = Dev::with_timings("rate_tick=600000").await;
    let shop = dev.add_tenant("shop", json!({"max_events_per_second": 77})).await;
    for route in ROUTES {
        for (tenant, status) in [(&shop, 202), (&shop.with_key("junk"), 401)] {
            let request = tenant.post(route).header("origin", "https://app.test");
            let answer = request.json(&body()).ask().await;
            answer.assert_status(status);
            let rate = ["x-rate-rolling", "x-rate-limit", "x-rate-limit-remaining"];
            assert_eq!(rate.map(|name| answer.header(name)), ["0", "77", "77"].map(Some));
            assert_eq!(answer.header("access-control-allow-origin"), Some("*"));
        }
    }
}

#[tokio::test]
async fn a_preflight_needs_no_token_and_allows_the_headers_it_asks_for() {
    let dev = Dev::start().await;
    let asked = "apikey,authorization,content-type,x-client-info";
    for route in ROUTES {
        let answer = dev
            .tenant
            .anonymous(Method::OPTIONS, route)
            .header("origin", "https://app.test")
            .header("access-control-request-method", "POST")
            .header("access-control-request-headers", asked)
            .ask()
            .await;
        assert!(matches!(answer.status, 200 | 204), "{answer:?}");
        assert_eq!(answer.header("access-control-allow-origin"), Some("*"));
        assert_eq!(answer.header("access-control-allow-headers"), Some(asked));
        let methods = answer.header("access-control-allow-methods").unwrap();
        assert!(methods.contains("POST") || methods == "*", "{methods}");
    }
}

#[tokio::test]
async fn bad_json_huge_bodies_and_unknown_routes_have_their_statuses() {
    let dev = Dev::start().await;
    for route in &ROUTES[..2] {
        let post = || dev.tenant.post(route).header("content-type", "application/json");
        post().body("{\"messages\": ").ask().await.assert_status(400);
        post().body(vec![b' '; 8_000_001]).ask().await.assert_status(413);
        dev.tenant.anonymous(Method::GET, route).ask().await.assert_status(404);
    }
    dev.tenant.post("/api/nothing").ask().await.assert_status(404);
}
