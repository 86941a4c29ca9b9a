//! Sockets that are silent or unused are closed, in a way that brings a live client back.

use belfry_test_support::{Dev, Frame};
use serde_json::json;

#[tokio::test]
async fn a_silent_socket_is_pinged_and_then_closed_unless_it_pongs() {
    let dev = Dev::with_timings("ping_after=100,silence=1500").await;
    let mut hidden_tab = dev.tenant.joined("room", json!({})).await;
    let mut dead = dev.tenant.joined("room", json!({})).await;

    // The tab has sent no message for longer than the dead socket, but it reads, and so pongs.
    let ponging = async {
        loop {
            assert_eq!(hidden_tab.next_or_ping().await, Frame::Ping);
        }
    };
    // A pong would go out only with the next read or write.
    let dying = async {
        assert_eq!(dead.next_or_ping().await, Frame::Ping);
        dead.play_dead().await
    };
    let bytes = tokio::select! {
        bytes = dying => bytes,
        () = ponging => unreachable!(),
    };
    let (close, code) = (0x88, 1013_u16.to_be_bytes());
    assert_eq!((bytes[0], &bytes[2..4]), (close, &code[..]));
    hidden_tab.expect_quiet().await;
}

#[tokio::test]
async fn a_socket_without_a_channel_is_closed() {
    let dev = Dev::with_flags(&["--no-channel-timeout-in-ms", "1500"]).await;
    let mut member = dev.tenant.joined("room", json!({})).await;
    let mut leaver = dev.tenant.joined("room", json!({})).await;
    leaver.leave("room").await;
    let mut lurker = dev.tenant.connect().await;

    assert_ne!(leaver.expect_close(1013).await, "");
    assert_ne!(lurker.expect_close(1013).await, "");
    member.expect_quiet().await;
}
