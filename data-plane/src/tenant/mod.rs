//! A tenant as one node serves it: its settings, its sockets, its hub and its usage.
//!
//! No topic, presence key or counter exists outside one of these, which keeps tenants apart.

mod directory;
mod rates;
mod usage;

use std::collections::HashMap;
use std::sync::Arc;

use belfry_proto as proto;
use belfry_shared::jwt::{Claims, Keyring, TokenError, unix_now};
use belfry_shared::tenant::{TenantId, TenantSettings};
use parking_lot::{Mutex, RwLock};

use crate::hub::{Hub, Notice, Publication, Reader, ReaderId};
use crate::metrics::MessageType;
use crate::node::Node;

pub(crate) use directory::{Directory, LookupError};
pub(crate) use rates::Rate;
pub(crate) use usage::{Count, Seat, Usage};

pub(crate) struct Tenant {
    pub(crate) id: TenantId,
    pub(crate) node: Arc<Node>,
    pub(crate) hub: Hub,
    pub(crate) usage: Arc<Usage>,
    config: RwLock<Arc<Config>>,
    sockets: Mutex<Sockets>,
}

/// What the control plane last said.
pub(crate) struct Config {
    pub(crate) settings: TenantSettings,
    keyring: Keyring,
    pub(crate) sockets_generation: u64,
}

struct Sockets {
    open: HashMap<ReaderId, Arc<Reader>>,
    /// `None` once the tenant is deleted.
    generation: Option<u64>,
}

impl From<proto::Tenant> for Config {
    fn from(tenant: proto::Tenant) -> Self {
        let jwks = tenant.jwt_jwks.and_then(|json| serde_json::from_str(&json).ok());
        Self {
            settings: tenant.settings.map(Into::into).unwrap_or_default(),
            keyring: Keyring::new(tenant.jwt_secret.as_deref(), jwks.as_ref()),
            sockets_generation: tenant.sockets_generation,
        }
    }
}

impl Tenant {
    fn start(id: TenantId, config: Config, node: Arc<Node>) -> Arc<Self> {
        let usage = Arc::new(Usage::new(id.clone(), &node));
        let (hub, task) =
            Hub::new(usage.clone(), node.budget.clone(), node.settings.timings.clone());
        node.hubs.spawn(task);
        let sockets = Sockets { open: HashMap::new(), generation: Some(config.sockets_generation) };
        let (config, sockets) = (RwLock::new(Arc::new(config)), Mutex::new(sockets));
        Arc::new(Self { id, node, hub, usage, config, sockets })
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    pub(crate) fn is_oversized(&self, payload_bytes: usize) -> bool {
        let is_oversized = self.config.read().settings.is_oversized(payload_bytes);
        self.usage.note_limit_if(is_oversized, "max_payload_size_in_kb")
    }

    pub(crate) fn verify(&self, token: &str) -> Result<Claims, TokenError> {
        self.config().keyring.verify(token, &self.node.settings.claim_validators, unix_now())
    }

    /// The one way in for broadcasts. Returns whether their source has room for more.
    pub(crate) fn publish(&self, publication: Publication) -> bool {
        self.usage.add(Count::Events, 1);
        self.usage.observe_payload(MessageType::Broadcast, publication.broadcast.size());
        self.hub.publish(publication)
    }

    /// Lists a socket that was admitted under `generation`. If the tenant has changed since, or the
    /// node is stopping, it is told at once what the others were told.
    pub(crate) fn add_socket(&self, reader: &Arc<Reader>, generation: u64) {
        let mut sockets = self.sockets.lock();
        sockets.open.insert(reader.id, reader.clone());
        if sockets.generation != Some(generation) {
            reader.notify(Notice::Disconnect);
        } else if self.node.stopping.is_cancelled() {
            reader.notify(Notice::Restart);
        }
    }

    pub(crate) fn remove_socket(&self, reader: ReaderId) {
        self.sockets.lock().open.remove(&reader);
    }

    pub(crate) fn notify_sockets(&self, notice: &Notice) {
        self.sockets.lock().open.values().for_each(|reader| reader.notify(notice.clone()));
    }

    /// `None` when the tenant was deleted.
    fn update(&self, config: Option<Config>) {
        let generation = config.as_ref().map(|config| config.sockets_generation);
        if let Some(config) = config {
            self.usage.judge_rates(&config.settings);
            *self.config.write() = Arc::new(config);
        }
        if std::mem::replace(&mut self.sockets.lock().generation, generation) != generation {
            self.notify_sockets(&Notice::Disconnect);
        }
    }
}
