//! What befalls members and their disks, and what an operator does about it.

use rustix::process::Signal;
use serde_json::json;

use super::disk::Disk;
use super::network::Party;
use super::servers::Cluster;
use crate::eventually;

impl Cluster {
    /// Of all `seats` at once. See [`Disk::lose_power`] for the seed.
    pub async fn cut_power(&mut self, seats: &[u16], seed: u64) {
        for &seat in seats {
            self.process(Party::Member(seat)).signal(Signal::KILL);
        }
        for &seat in seats {
            self.until_ended(Party::Member(seat)).await;
            self.alter_disk(seat, move |disk| disk.lose_power(seed)).await;
        }
    }

    /// On another thread. This one carries the proxies, so work on it is an outage of the network.
    pub async fn alter_disk(&self, seat: u16, alter: impl FnOnce(&Disk) + Send + 'static) {
        let disk = self.disk(seat);
        tokio::task::spawn_blocking(move || alter(&disk)).await.unwrap();
    }

    /// Starts a member whose `file` is damaged. If it refuses, it must name the file, and is then
    /// started on an empty directory. Returns whether it was.
    pub async fn restart_or_replace(&mut self, seat: u16, file: &str) -> bool {
        let member = Party::Member(seat);
        self.launch(member, self.outliving_file_limits(seat));
        let process = self.process(member);
        let has_refused = eventually("the member to listen or to end", async || {
            let has_ended = process.has_ended();
            (has_ended || process.log().contains("is listening")).then_some(has_ended).ok_or(())
        })
        .await;
        if has_refused {
            self.until_ended(member).await.assert_complains_of(&[file]);
            self.alter_disk(seat, Disk::wipe).await;
            self.spawn_member(seat).await;
        }
        has_refused
    }

    /// Of three members. It is left with one that lacks a write, and so cannot be elected.
    pub async fn make_leader(&mut self, seat: u16) {
        let (behind, other) = (seat % 3 + 1, (seat + 1) % 3 + 1);
        self.stop_member(behind, Signal::KILL).await;
        eventually("a write", async || {
            let fields = json!({"jwt_secret": rand::random::<u64>().to_string()});
            let answer = self.admin_at(seat).put("latest", fields).await;
            if answer.status < 300 { Ok(()) } else { Err(answer) }
        })
        .await;
        self.stop_member(other, Signal::KILL).await;
        self.start_members(&[behind]).await;
        assert_eq!(self.leader().await, seat);
        self.start_members(&[other]).await;
    }
}
