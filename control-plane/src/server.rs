//! Starts and stops a member.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use belfry_proto::JobKind;
use belfry_proto::control_server::ControlServer;
use belfry_proto::members_server::MembersServer;
use belfry_proto::raft_server::RaftServer;
use belfry_shared::grpc::{Address, MAX_MESSAGE_BYTES, Trust};
use belfry_shared::http::{Listener, serve, with_health};
use belfry_shared::jwt::BearerGuard;
use belfry_shared::tasks::{exit_on_panic, guard};
use belfry_shared::telemetry::Metrics;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::timings::Timings;
use futures_util::future::BoxFuture;
use secrecy::SecretString;
use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;

use crate::admin;
use crate::consensus::{Joiner, RaftService};
use crate::key_change::KeyChange;
use crate::leader::Elections;
use crate::member::{Member, Settings};
use crate::members_service::MembersService;
use crate::metrics::MemberCollector;
use crate::placement::PlacementSettings;
use crate::raft::{MemberInfo, votes_in_every_quorum};
use crate::sessions::ControlService;
use crate::tenant_store::PutMode;
use crate::vault::Vault;

pub struct Config {
    /// This member's id in the cluster.
    pub seat: u64,
    pub data_dir: PathBuf,
    /// For gRPC, from members and nodes.
    pub listener: TcpListener,
    /// Where other members and nodes reach `listener`.
    pub advertised: Address,
    /// The other members, by id. None makes a cluster of one.
    pub peers: BTreeMap<u64, Address>,
    /// `None` leaves it to the caller to serve [`ControlPlane::admin_routes`].
    pub admin_listener: Option<Listener>,
    pub trust: Trust,
    pub encryption_key: SecretString,
    /// The one before or after, while the key is changed.
    pub second_encryption_key: Option<SecretString>,
    pub admin_guard: BearerGuard,
    /// What a new tenant gets unless its request says otherwise.
    pub tenant_defaults: TenantSettings,
    pub placement: PlacementSettings,
    /// Log entries between two snapshots.
    pub snapshot_every: u64,
    pub timings: Arc<Timings>,
    pub metrics: Metrics,
}

/// Why a member cannot start or go on, in words for its operator.
#[derive(Clone, Debug, thiserror::Error)]
#[error("{0}")]
pub struct Error(String);

fn fail(cause: impl ToString) -> Error {
    Error(cause.to_string())
}

/// A running member.
pub struct ControlPlane {
    member: Arc<Member>,
    admin_routes: Router,
    failure: watch::Receiver<Option<Error>>,
    stop: CancellationToken,
    tasks: TaskTracker,
    _directory_lock: File,
}

impl ControlPlane {
    pub async fn start(config: Config) -> Result<Self, Error> {
        Self::start_boxed(config).await
    }

    /// A future is compiled where it is polled. Unboxed, all of Raft would be built with the binary.
    #[inline(never)]
    fn start_boxed(config: Config) -> BoxFuture<'static, Result<Self, Error>> {
        Box::pin(Self::open(config))
    }

    async fn open(config: Config) -> Result<Self, Error> {
        let settings = Settings {
            member_id: config.seat,
            data_dir: config.data_dir,
            snapshot_every: config.snapshot_every,
            trust: config.trust.clone(),
            timings: config.timings.clone(),
            tenant_defaults: config.tenant_defaults,
            placement: config.placement,
        };
        let vault = Vault::new(&config.encryption_key, config.second_encryption_key.as_ref());
        let (member, lock) = Member::open(settings, vault).await.map_err(fail)?;

        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (report_failure, failure) = watch::channel(None);
        let info = |(id, address): (u64, Address)| MemberInfo { id, address: address.to_string() };
        let life = live(
            member.clone(),
            info((config.seat, config.advertised)),
            config.peers.into_iter().map(info).collect(),
        );
        tasks.spawn(stop.clone().run_until_cancelled_owned(async move {
            let failure = guard(life).await.unwrap_or_else(|| fail("the member has panicked"));
            report_failure.send_replace(Some(failure));
        }));

        let admin = admin::routers(&member, config.admin_guard, &stop, &tasks);
        let control = ControlService { member: member.clone(), tasks: tasks.clone() };
        let raft = RaftService {
            raft: member.consensus.raft.clone(),
            identity: member.consensus.identity.clone(),
            contacts: member.consensus.contacts.clone(),
        };
        let services = Routes::default()
            .add_service(RaftServer::new(raft).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ControlServer::new(control).max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(MembersServer::new(MembersService {
                member: member.clone(),
                admin: admin.for_members,
            }));
        tasks.spawn(exit_on_panic(config.trust.serve(config.listener, services, stop.clone())));

        config.metrics.register(&[], MemberCollector(Arc::downgrade(&member)));
        config.metrics.admit_without_role_if({
            let member = Arc::downgrade(&member);
            move |secret| member.upgrade().is_some_and(|member| member.secrets.is_unshared(secret))
        });
        let router = with_health(admin.for_operators.merge(config.metrics.router()), {
            let member = member.clone();
            move || readiness(&member)
        });
        if let Some(listener) = config.admin_listener {
            tasks.spawn(exit_on_panic(serve(
                listener,
                router.clone(),
                config.timings,
                stop.clone(),
            )));
        }

        Ok(Self { member, admin_routes: router, failure, stop, tasks, _directory_lock: lock })
    }

    /// All that the admin listener serves.
    pub fn admin_routes(&self) -> Router {
        self.admin_routes.clone()
    }

    /// Waits to lead, then says whether the tenant exists.
    pub async fn has_tenant(&self, id: &TenantId) -> Result<bool, Error> {
        self.until_leading().await?;
        Ok(self.member.consensus.replica.tenant(id.as_str()).is_some())
    }

    /// Waits to lead, then reads the settings of the tenant's database, with its password.
    pub async fn database_settings(
        &self,
        id: &TenantId,
    ) -> Result<Option<Map<String, Value>>, Error> {
        self.until_leading().await?;
        let Some(tenant) = self.member.consensus.replica.tenant(id.as_str()) else {
            return Ok(None);
        };
        Ok(tenant.open(&self.member.vault).map_err(fail)?.into_database_settings())
    }

    async fn until_leading(&self) -> Result<(), Error> {
        tokio::select! {
            () = self.member.leadership.until_leading() => Ok(()),
            failure = self.failed() => Err(failure),
        }
    }

    /// Waits to lead, then gives the tenant `fields`, and `initial_fields` too if it is new.
    pub async fn seed_tenant(
        &self,
        id: &TenantId,
        mut fields: Map<String, Value>,
        initial_fields: Map<String, Value>,
    ) -> Result<(), Error> {
        self.until_leading().await?;
        if self.member.consensus.replica.tenant(id.as_str()).is_none() {
            fields = initial_fields.into_iter().chain(fields).collect();
        }
        self.member.tenants.put(id, &fields, PutMode::default()).await.map(drop).map_err(fail)
    }

    /// Has a node migrate the tenant's database, if it has one. The error says what to fix.
    pub async fn prepare_database(&self, id: &TenantId) -> Result<(), Error> {
        let Some(tenant) = self.member.consensus.replica.tenant(id.as_str()) else { return Ok(()) };
        let checked = self
            .member
            .jobs
            .run(JobKind::Check, &tenant, self.member.settings.timings.migration)
            .await;
        checked.error.map_or(Ok(()), |error| Err(Error(error)))
    }

    /// Resolves if the member cannot go on, as when its disk fails.
    pub async fn failed(&self) -> Error {
        let mut failure = self.failure.clone();
        let failure = failure.wait_for(Option::is_some).await.ok().and_then(|seen| seen.clone());
        failure.unwrap_or_else(|| fail("the member has stopped"))
    }

    pub async fn stop(self) {
        self.stop.cancel();
        self.tasks.close();
        self.tasks.wait().await;
        if let Err(error) = self.member.consensus.raft.shutdown().await {
            tracing::error!(%error, "Raft did not stop cleanly");
        }
    }
}

/// Joins the cluster, and leads when elected. Returns only if the member cannot go on.
async fn live(member: Arc<Member>, own: MemberInfo, others: Vec<MemberInfo>) -> Error {
    let Member { settings, consensus, leadership, jobs, .. } = &*member;
    let is_leading = || leadership.is_leading();
    let joiner = Joiner { consensus, data_dir: &settings.data_dir, is_leading: &is_leading };
    let (placement, timings) = (&settings.placement, &settings.timings);
    let elections = Elections { consensus, leadership, jobs, placement, timings };
    let key_change = KeyChange { consensus, vault: &member.vault };
    tokio::select! {
        cause = key_change.run(leadership) => fail(cause),
        Err(cause) = joiner.join(&own, &others) => fail(cause),
        error = elections.lead_when_elected() => fail(format_args!("Raft stopped: {error}")),
    }
}

fn readiness(member: &Member) -> Result<(), &'static str> {
    let Member { consensus, leadership, .. } = member;
    let raft_id = consensus.identity.read().raft_id;
    // A removed member is sent nothing more, so it may never learn that the change was committed.
    let logged = consensus.raft.server_metrics().borrow().membership_config.clone();
    let applied = consensus.replica.membership();
    let memberships = [applied.membership(), logged.membership()];
    let has_leader = leadership.is_leading()
        || leadership.known_leader().is_some() && consensus.contacts.hears_leader();
    if !has_leader {
        Err("no leader is known")
    } else if memberships.iter().any(|members| members.voter_ids().all(|voter| voter != raft_id)) {
        Err("this member does not vote")
    } else if !memberships.iter().all(|members| votes_in_every_quorum(members, raft_id)) {
        Err("a change of members is under way")
    } else {
        Ok(())
    }
}
