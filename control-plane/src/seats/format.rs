//! The gate for new commands: the leader proposes one only once every member reads its format.
//!
//! That they do is itself written to the log, so a member that is down later holds nothing up, and
//! one of an older release is not let in.

use futures_util::future::join_all;
use tokio::time::sleep;

use crate::member::{Member, WriteError};
use crate::state::{Command, FORMAT};

impl Member {
    /// Returns once the cluster has this release's format.
    pub(crate) async fn raise_format_when_possible(&self) {
        while self.require_format(FORMAT).await.is_err() {
            sleep(self.settings.timings.heartbeat).await;
        }
    }

    /// Raises the cluster's format to `format` if it is lower, or names the member in the way.
    pub(crate) async fn require_format(&self, format: u32) -> Result<(), WriteError> {
        if self.replica.state().format() >= format {
            return Ok(());
        }
        let (members, own) = (self.membership(), self.identity.read().raft_id);
        let others = members.nodes().filter(|&(&id, _)| id != own);
        let obstacles = others.map(async |(&id, seat)| match self.probe(&seat.address).await {
            Ok(found) if found.raft_id == id && found.format >= format => None,
            Ok(found) if found.raft_id == id => Some((seat.number, "runs an older release")),
            _ => Some((seat.number, "does not answer")),
        });
        if let Some((seat, obstacle)) = join_all(obstacles).await.into_iter().flatten().next() {
            return Err(WriteError::Refused(format!(
                "This needs every member to run this release, and member {seat} {obstacle}; finish the upgrade first"
            )));
        }
        let _members_stay = self.lock_seats().await?;
        if self.membership() != members {
            return Err(WriteError::Refused("The members have just changed; try again".into()));
        }
        self.propose(Command::RaiseFormat { to: format }).await.map(drop)
    }
}
