//! An `Authorization` header that holds no bearer token.

use belfry_test_support::{Ask, BYTES, Dev, kind_4, topic};
use serde_json::json;

#[tokio::test]
async fn a_mangled_header_is_401_despite_a_good_apikey_but_another_scheme_is_passed_over() {
    let dev = Dev::start().await;
    let mut ann = dev.tenant.joined("room", json!({})).await;
    let post = async |authorization: &str, body: &'static str| {
        let request = dev.tenant.post("/api/broadcast/room/events/e").body(body);
        let request = request.header("content-type", "application/octet-stream");
        request.header("authorization", authorization).ask().await
    };

    let key = &dev.tenant.key;
    for mangled in [key, &format!("Bearer{key}"), "Bearer", "Bearer ", "junk"] {
        post(mangled, "refused").await.assert_json(401, json!({"message": "Unauthorized"}));
    }
    // As a proxy in front of the server may add.
    post("Basic dXNlcjpwYXNz", "marker").await.assert_empty(202);
    ann.expect_frame(kind_4(&topic("room"), "e", BYTES, b"marker")).await;
}
