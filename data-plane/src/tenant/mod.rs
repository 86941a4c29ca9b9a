//! A tenant as one node serves it: its settings, sockets, hub, usage and part of the mesh.
//!
//! No topic, presence key or counter exists outside one of these, which keeps tenants apart.

mod directory;
mod generation;
mod project_keys;
mod published_keys;

use std::collections::HashMap;
use std::sync::Arc;

use belfry_accounting::{Budget, Count, MessageType, Rate, Sender, Usage};
use belfry_fanout::{Connection, ConnectionId, Hub, Notice, OutgoingBroadcast};
use belfry_mesh::TenantMesh;
use belfry_proto as proto;
use belfry_shared::jwt::{Claims, Keyring, TokenError, unix_now, unix_seconds};
use belfry_shared::revocation::Revocation;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::trace::TraceParent;
use belfry_workers::{Context, Supervisor};
use parking_lot::{Mutex, RwLock};
use tokio::time::Instant;

use crate::database_client::{Changes, Connect, Reviews};
use crate::node::Node;
use crate::occupancy::{Occupancy, Webhooks};
use crate::resume::{DatabaseClients, Resumables};
use project_keys::ProjectKeys;
use published_keys::PublishedKeys;

pub(crate) use directory::{Directory, LookupError};
pub(crate) use generation::Generation;

const MIN_UNJOINED_LIMIT: u64 = 1000;

pub(crate) struct Tenant {
    pub(crate) id: TenantId,
    pub(crate) node: Arc<Node>,
    pub(crate) hub: Hub,
    pub(crate) tenant_mesh: Arc<TenantMesh>,
    pub(crate) connect: Arc<Connect>,
    pub(crate) changes: Arc<Changes>,
    pub(crate) reviews: Arc<Reviews>,
    pub(crate) resumables: Arc<Resumables>,
    pub(crate) occupancy: Occupancy,
    pub(crate) webhooks: Arc<Webhooks>,
    /// Those that run on this node.
    pub(crate) workers: Arc<Supervisor>,
    context: Arc<Context>,
    pub(crate) usage: Arc<Usage>,
    pub(crate) budget: Arc<Budget>,
    /// When a socket was last closed because its join could be served only after its answer.
    pub(crate) joined_late_at: Mutex<Option<Instant>>,
    /// Held while its backend changes a revocation, so that it cannot flood the Raft log.
    pub(crate) revoking: tokio::sync::Mutex<()>,
    config: RwLock<Arc<Config>>,
    published_keys: RwLock<Option<PublishedKeys>>,
    sockets: Mutex<Sockets>,
}

/// What the control plane last said.
pub(crate) struct Config {
    pub(crate) settings: TenantSettings,
    keyring: Keyring,
    /// Only those that `keyring` has verified.
    project_keys: ProjectKeys,
    jwks_url: Option<String>,
    webhook: Option<proto::Webhook>,
    pub(crate) sockets_generation: Generation,
    /// By `sub`.
    revocations: HashMap<String, Revocation>,
}

struct Sockets {
    open: HashMap<ConnectionId, Arc<Connection>>,
    /// `None` once the tenant is deleted.
    generation: Option<Generation>,
}

impl From<proto::Tenant> for Config {
    fn from(tenant: proto::Tenant) -> Self {
        let sockets_generation = Generation::of(&tenant);
        let jwks = tenant.jwt_jwks.and_then(|json| serde_json::from_str(&json).ok());
        // With a set, even an empty one, a token's key is told to be unknown and so looked for.
        let jwks = jwks.or(tenant.jwt_jwks_url.as_ref().map(|_| serde_json::json!({"keys": []})));
        Self {
            settings: tenant.settings.map(Into::into).unwrap_or_default(),
            keyring: Keyring::new(tenant.jwt_secret.as_deref(), jwks.as_ref())
                .with_secret(tenant.jwt_secret_next.as_deref())
                .with_operator(tenant.second_operator_secret.as_deref())
                .with_operator(tenant.operator_secret.as_deref()),
            project_keys: ProjectKeys::default(),
            jwks_url: tenant.jwt_jwks_url,
            webhook: tenant.webhook,
            sockets_generation,
            revocations: tenant.revocations.into_iter().map(|(sub, it)| (sub, it.into())).collect(),
        }
    }
}

impl Config {
    pub(crate) fn is_revoked(&self, sub: Option<&str>, issued_at: Option<i64>) -> bool {
        let revocation = sub.and_then(|sub| self.revocations.get(sub));
        revocation.is_some_and(|it| it.refuses(issued_at, unix_seconds()))
    }

    fn revokes_more_than(&self, before: &Self) -> bool {
        self.revocations.iter().any(|(sub, it)| before.revocations.get(sub) != Some(it))
    }
}

impl Tenant {
    fn start(id: TenantId, config: Config, node: Arc<Node>) -> Arc<Self> {
        let context =
            Arc::new(Context::new(id.clone(), node.host.clone(), config.settings.clone()));
        let (usage, budget) = (context.usage.clone(), context.budget.clone());
        let (hub, task) = Hub::new(usage.clone(), budget.clone(), node.settings.timings.clone());
        let tenant_mesh = node.mesh.attach(id.clone(), hub.clone(), usage.clone(), budget.clone());
        let (workers, mesh) = (Arc::new(Supervisor::new(context.clone())), &node.mesh);
        let outputs = (hub.clone(), tenant_mesh.clone());
        let connect = Connect::new(context.clone(), outputs.clone(), workers.clone(), mesh.clone());
        let changes = Changes::new(context.clone(), hub.clone(), workers.clone(), mesh.clone());
        let (connect, changes) = (Arc::new(connect), Arc::new(changes));
        let reviews = Arc::new(Reviews::new(context.clone(), connect.clone(), changes.clone()));
        let clients = DatabaseClients {
            connect: connect.clone(),
            changes: changes.clone(),
            reviews: reviews.clone(),
        };
        let resumables = Arc::new(Resumables::new(context.clone(), outputs, mesh.clone(), clients));
        let occupancy = Occupancy { tenant: context.clone(), hub: hub.clone(), mesh: mesh.clone() };
        let webhooks = Webhooks::new(occupancy.clone());
        webhooks.configure(config.webhook.clone());
        let sockets = Sockets { open: HashMap::new(), generation: Some(config.sockets_generation) };
        let published_keys =
            config.jwks_url.clone().map(|url| PublishedKeys::start(&id, url, &node));
        let (config, sockets) = (RwLock::new(Arc::new(config)), Mutex::new(sockets));
        let tenant = Arc::new(Self {
            id,
            node,
            hub,
            tenant_mesh,
            connect,
            changes,
            reviews,
            resumables,
            occupancy,
            webhooks,
            workers,
            context,
            usage,
            budget,
            joined_late_at: Mutex::default(),
            revoking: tokio::sync::Mutex::default(),
            config,
            published_keys: RwLock::new(published_keys),
            sockets,
        });
        let weak = Arc::downgrade(&tenant);
        // Any socket may have lost a message, or the answer to its join.
        tenant.node.tasks.spawn(task.run(move || {
            weak.upgrade().inspect(|tenant| tenant.notify_sockets(&Notice::HubFailed));
        }));
        tenant
    }

    pub(crate) fn config(&self) -> Arc<Config> {
        self.config.read().clone()
    }

    pub(crate) fn is_oversized(&self, payload_bytes: usize) -> bool {
        self.context.is_oversized(payload_bytes)
    }

    pub(crate) fn max_client_events_per_second(&self) -> Option<u64> {
        self.config.read().settings.max_client_events_per_second
    }

    pub(crate) fn verify(&self, token: &str) -> Result<Claims, TokenError> {
        let (config, now) = (self.config(), unix_now());
        if let Some(claims) = config.project_keys.recall(token, now) {
            return Ok(claims);
        }
        let verify =
            |keyring: &Keyring| keyring.verify(token, &self.node.settings.claim_validators, now);
        let claims = match verify(&config.keyring) {
            unknown @ Err(TokenError::UnknownKey(_)) => {
                let published = self.published_keys.read().as_ref().map(PublishedKeys::keyring);
                published.map_or(unknown, |keyring| verify(&keyring))
            }
            verdict => verdict.inspect(|claims| config.project_keys.remember(token, claims)),
        }?;
        if config.is_revoked(claims.sub.as_deref(), claims.issued_at) {
            return Err(TokenError::Revoked);
        }
        Ok(claims)
    }

    pub(crate) fn has_published_keys(&self) -> bool {
        self.published_keys.read().is_some()
    }

    /// What to wait for before `token` is verified, if its key may have just been published.
    pub(crate) fn fetch_key_of(
        &self,
        token: &str,
    ) -> Option<impl Future<Output = ()> + Send + use<>> {
        let (config, published) = (self.config(), self.published_keys.read());
        let published = published.as_ref()?;
        let is_unknown =
            config.keyring.lacks_key_of(token) && published.keyring().lacks_key_of(token);
        is_unknown.then(|| published.fetch())?
    }

    fn follow_published_keys(&self, url: Option<&String>) {
        let mut published = self.published_keys.write();
        if published.as_ref().map(|published| &published.url) != url {
            *published = url.map(|url| PublishedKeys::start(&self.id, url.clone(), &self.node));
        }
    }

    /// Publishes here and to peers, or gives the broadcast back if that would have to wait.
    pub(crate) fn try_publish(
        &self,
        outgoing: OutgoingBroadcast,
        trace: Option<TraceParent>,
    ) -> Option<OutgoingBroadcast> {
        if !self.hub.has_turn(&outgoing) {
            return Some(outgoing);
        }
        let cost = (outgoing.charged_to(), outgoing.broadcast.size());
        let refused = self.tenant_mesh.publish([outgoing], false, trace);
        if refused.is_none() {
            self.count_publish(cost);
        }
        refused.map(|[outgoing]| outgoing)
    }

    /// Waits until this node and its peers have room, and publishes all.
    /// Cancelled, it publishes none.
    pub(crate) async fn publish(&self, mut broadcasts: Vec<OutgoingBroadcast>) {
        let Some(source) = broadcasts.first().map(|first| first.source) else { return };
        let costs: Vec<_> =
            broadcasts.iter().map(|it| (it.charged_to(), it.broadcast.size())).collect();
        loop {
            // Not in its turn, where it would keep the publishers of other topics waiting.
            self.tenant_mesh.credit(&broadcasts).await;
            let is_read_elsewhere = self.tenant_mesh.is_read_elsewhere(&broadcasts);
            let _turn = self.hub.turn(source, &broadcasts, is_read_elsewhere).await;
            match self.tenant_mesh.publish(broadcasts, true, TraceParent::current()) {
                Some(refused) => broadcasts = refused,
                None => break,
            }
        }
        costs.into_iter().for_each(|cost| self.count_publish(cost));
    }

    fn count_publish(&self, (sender, bytes): (Sender, usize)) {
        self.usage.add(Count::Events, 1);
        self.usage.attribute(Rate::Events, sender, 1);
        self.usage.observe_payload(MessageType::Broadcast, bytes);
    }

    pub(crate) fn set_usage_elsewhere(&self, usage: proto::Usage) {
        self.usage.set_elsewhere(usage);
        self.judge_rates();
    }

    fn handle_tick(&self, now: Instant) {
        self.usage.handle_tick(now);
        self.resumables.handle_tick(now);
        self.judge_rates();
        if self.usage.is_tripped(Rate::Events) {
            self.notify_sockets(&Notice::OverRate);
        }
    }

    fn judge_rates(&self) {
        let own = self.node.mesh.own.incarnation;
        let other_nodes = self.context.routes().into_iter().filter(|&node| node != own).count();
        self.usage.judge_rates(&self.config().settings, other_nodes);
    }

    /// Lists a socket that was admitted under `generation`. If the tenant has changed since, or the
    /// node is draining, it is told at once what the others were told.
    pub(crate) fn add_socket(&self, connection: &Arc<Connection>, generation: Generation) {
        let mut sockets = self.sockets.lock();
        sockets.open.insert(connection.id, connection.clone());
        if let Some(missed) = generation.notice(sockets.generation) {
            connection.notify(missed);
        }
        if self.node.draining.is_cancelled() {
            connection.notify(Notice::Restart);
        }
    }

    /// Sockets that have not joined have no permit, and could otherwise take every descriptor.
    pub(crate) fn has_too_many_unjoined(&self, settings: &TenantSettings) -> bool {
        let open = self.sockets.lock().open.len() as u64;
        let unjoined = open.saturating_sub(self.usage.connections());
        let limit = settings.max_concurrent_users.max(MIN_UNJOINED_LIMIT);
        self.usage.note_limit_if(unjoined >= limit, "max_concurrent_users")
    }

    pub(crate) fn remove_socket(&self, connection: ConnectionId) {
        self.sockets.lock().open.remove(&connection);
        self.usage.note_closed_socket(connection.number());
    }

    pub(crate) fn sockets(&self) -> Vec<Arc<Connection>> {
        self.sockets.lock().open.values().cloned().collect()
    }

    pub(crate) fn notify_sockets(&self, notice: &Notice) {
        self.sockets.lock().open.values().for_each(|connection| connection.notify(notice.clone()));
    }

    /// Sockets, workers and webhooks that wait keep a tenant loaded.
    fn is_in_use(&self) -> bool {
        !self.sockets.lock().open.is_empty()
            || self.workers.has_workers()
            || self.webhooks.is_busy()
    }

    fn database(&self) -> Option<Arc<proto::Database>> {
        self.context.placement(proto::WorkerKind::Connect).borrow().database.clone()
    }

    fn place_workers(&self, database: Option<&Arc<proto::Database>>, state: &proto::TenantState) {
        self.workers.update(database, state);
        self.connect.handle_placement();
        self.changes.handle_placement();
    }

    /// `None` when the tenant was deleted, or is unloaded.
    fn update(&self, config: Option<Config>) {
        let generation = config.as_ref().map(|config| config.sockets_generation);
        self.follow_published_keys(config.as_ref().and_then(|config| config.jwks_url.as_ref()));
        self.webhooks.configure(config.as_ref().and_then(|config| config.webhook.clone()));
        match config {
            Some(config) => {
                self.context.settings.write().clone_from(&config.settings);
                self.resumables.handle_settings();
                let revokes_more = config.revokes_more_than(&self.config());
                *self.config.write() = Arc::new(config);
                // A node that was cut off at the time has not been told to disconnect the user.
                if revokes_more {
                    self.notify_sockets(&Notice::Revoked);
                }
            }
            None => {
                self.resumables.clear();
                self.tenant_mesh.close();
            }
        }
        let before = std::mem::replace(&mut self.sockets.lock().generation, generation);
        if let Some(notice) = before.and_then(|before| before.notice(generation)) {
            self.notify_sockets(&notice);
        }
    }
}

impl Drop for Tenant {
    fn drop(&mut self) {
        self.resumables.clear();
        self.webhooks.configure(None);
        self.connect.stop();
        self.changes.stop();
        self.tenant_mesh.close();
        self.hub.stop();
    }
}
