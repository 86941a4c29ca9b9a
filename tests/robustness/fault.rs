//! What can be done to a cluster, and whom each thing touches.

use std::time::Duration;

use belfry_shared::timings::Timings;
use belfry_test_support::cluster::{Cut, Damage, Manner, Party};

use crate::cast::{NODES, Node, SEATS, Tenant};

/// Each begins and, some time later, ends: what was stopped is started, and what was cut is mended.
#[derive(Clone, Debug, PartialEq)]
pub(crate) enum Fault {
    /// `kill -9`, or for Postgres a crash.
    Kill(Party),
    /// SIGTERM, which drains a node. Postgres is shut down cleanly.
    Stop(Party),
    Freeze(Party),
    /// By the admin API. It ends with a restart.
    Drain(Node),
    /// Killed, and started on an empty directory.
    Wipe(u16),
    /// The members die at once, and lose what they had not synced.
    PowerCut {
        seats: Vec<u16>,
        seed: u64,
    },
    /// Killed, and started with a damaged file. If it refuses, it is started on an empty directory.
    Damage {
        seat: u16,
        file: &'static str,
        damage: Damage,
        seed: u64,
    },
    /// The member's store cannot be written.
    FullDisk(u16),
    Cut(Cut),
    DropSlot {
        tenant: Tenant,
        worker: &'static str,
    },
    /// A standby is promoted, and the tenants' address leads there. The old primary may run on.
    Failover {
        keeps_old_primary: bool,
    },
    /// The table is rewritten with another column, and the publication is set and set back.
    Migrate(Tenant),
    /// The operator stops the tenant's Connect worker.
    MoveWorkers(Tenant),
    /// A client stops reading, and is sent more than its outbox holds.
    StalledReader {
        tenant: Tenant,
        node: Node,
    },
}

impl Fault {
    /// The processes that it needs to itself.
    pub(crate) fn subjects(&self) -> Vec<Party> {
        match *self {
            Self::Kill(party) | Self::Stop(party) | Self::Freeze(party) => vec![party],
            Self::Drain(node) | Self::StalledReader { node, .. } => vec![Party::Node(node)],
            Self::Wipe(seat) | Self::FullDisk(seat) | Self::Damage { seat, .. } => {
                vec![Party::Member(seat)]
            }
            Self::PowerCut { ref seats, .. } => seats.iter().copied().map(Party::Member).collect(),
            Self::DropSlot { .. } | Self::Failover { .. } | Self::Migrate(_) => {
                vec![Party::Database]
            }
            Self::Cut(_) | Self::MoveWorkers(_) => Vec::new(),
        }
    }

    pub(crate) fn name(&self) -> String {
        let kind = |party: &Party| match party {
            Party::Member(_) => "member",
            Party::Node(_) => "node",
            Party::Database => "database",
        };
        match self {
            Self::Kill(party) => format!("killed {}", kind(party)),
            Self::Stop(party) => format!("stopped {}", kind(party)),
            Self::Freeze(party) => format!("frozen {}", kind(party)),
            Self::Drain(_) => "drained node".into(),
            Self::Wipe(_) => "wiped member".into(),
            Self::PowerCut { seats, .. } if seats.len() == 1 => "power cut of a member".into(),
            Self::PowerCut { .. } => "power cut of all members".into(),
            Self::Damage { file, .. } => format!("damaged {file}"),
            Self::FullDisk(_) => "full disk".into(),
            Self::Cut(cut) => format!("{} cut from {}", kind(&cut.from[0]), kind(&cut.to[0])),
            Self::DropSlot { .. } => "dropped slot".into(),
            Self::Failover { keeps_old_primary: true } => "failover beside the old primary".into(),
            Self::Failover { keeps_old_primary: false } => "failover".into(),
            Self::Migrate(_) => "migration".into(),
            Self::MoveWorkers(_) => "moved workers".into(),
            Self::StalledReader { .. } => "stalled reader".into(),
        }
    }

    /// How long after its end it may first show, although everything seems to work again.
    pub(crate) fn goes_unnoticed(&self, timings: &Timings) -> Duration {
        match self {
            // The old process's feeds stay open beside its successor's.
            Self::Kill(Party::Node(_)) => timings.peer_silent,
            // A call on a mute connection waits for as long as it may.
            Self::Cut(cut) if cut.manner == Manner::Forget => timings.database_call,
            Self::Migrate(_) => timings.publication_check,
            _ => Duration::ZERO,
        }
    }

    pub(crate) fn may_lose_a_disk(&self) -> bool {
        matches!(self, Self::Wipe(_) | Self::Damage { .. })
    }

    pub(crate) fn kills(&self, node: Node) -> bool {
        *self == Self::Kill(Party::Node(node))
    }

    pub(crate) fn freezes(&self, node: Node) -> bool {
        *self == Self::Freeze(Party::Node(node))
    }

    pub(crate) fn restarts(&self, node: Node) -> bool {
        self.kills(node) || [Self::Stop(Party::Node(node)), Self::Drain(node)].contains(self)
    }

    /// In either direction.
    fn cuts(&self, one: Party, other: Party) -> bool {
        matches!(self, Self::Cut(cut) if cut.bars(one, other) || cut.bars(other, one))
    }

    pub(crate) fn separates(&self, one: Node, other: Node) -> bool {
        let is_frozen = self.freezes(one) || self.freezes(other);
        one != other && (is_frozen || self.cuts(Party::Node(one), Party::Node(other)))
    }

    pub(crate) fn cuts_from_members(&self, node: Node) -> bool {
        SEATS.into_iter().any(|seat| self.cuts(Party::Node(node), Party::Member(seat)))
    }

    /// The node is frozen, or cut off from some other node.
    pub(crate) fn isolates(&self, node: Node) -> bool {
        let is_cut_from = |other| self.cuts(Party::Node(node), Party::Node(other));
        self.freezes(node) || NODES.into_iter().any(is_cut_from)
    }

    pub(crate) fn may_move_workers(&self, tenant: Tenant) -> bool {
        let loses =
            |node| self.restarts(node) || self.freezes(node) || self.cuts_from_members(node);
        *self == Self::MoveWorkers(tenant) || NODES.into_iter().any(loses)
    }

    pub(crate) fn drops_slot_of(&self, concerned: Tenant) -> bool {
        matches!(*self, Self::DropSlot { tenant, .. } if tenant == concerned)
            || matches!(self, Self::Failover { .. })
    }

    pub(crate) fn restarts_database(&self) -> bool {
        matches!(self, Self::Kill(Party::Database) | Self::Stop(Party::Database))
    }

    pub(crate) fn troubles_database(&self, tenant: Tenant) -> bool {
        self.drops_slot_of(tenant)
            || self.restarts_database()
            || matches!(self, Self::Cut(cut) if cut.to == [Party::Database])
    }

    pub(crate) fn is_among_members(&self) -> bool {
        let is_member = |party: &Party| matches!(party, Party::Member(_));
        match self {
            Self::Cut(cut) => cut.from.iter().chain(&cut.to).all(is_member),
            _ => self.subjects().iter().any(is_member),
        }
    }
}
