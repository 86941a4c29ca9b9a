//! Starts and stops a member.

use std::collections::BTreeMap;
use std::fs::File;
use std::path::PathBuf;
use std::sync::Arc;

use axum::Router;
use belfry_proto::control_server::ControlServer;
use belfry_proto::raft_server::RaftServer;
use belfry_shared::grpc::{MAX_MESSAGE_BYTES, Trust};
use belfry_shared::jwt::BearerGuard;
use belfry_shared::telemetry::Metrics;
use belfry_shared::tenant::{TenantId, TenantSettings};
use belfry_shared::timings::Timings;
use secrecy::SecretString;
use serde_json::{Map, Value};
use tokio::net::TcpListener;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use tonic::service::Routes;

use crate::admin;
use crate::member::Member;
use crate::raft::{self, Network, Raft, RaftService, Seat};
use crate::sessions::{ControlService, Sessions};
use crate::store::Store;
use crate::vault::Vault;

pub struct Config {
    /// This member's place in the cluster.
    pub seat: u64,
    pub data_dir: PathBuf,
    /// For gRPC, from members and nodes.
    pub listener: TcpListener,
    pub admin_listener: TcpListener,
    pub trust: Trust,
    pub encryption_key: SecretString,
    pub admin_guard: BearerGuard,
    /// What a new tenant gets unless its request says otherwise.
    pub tenant_defaults: TenantSettings,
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
    failure: watch::Receiver<Option<Error>>,
    stop: CancellationToken,
    tasks: TaskTracker,
    _directory_lock: File,
}

impl ControlPlane {
    pub async fn start(config: Config) -> Result<Self, Error> {
        let vault = Vault::new(&config.encryption_key);
        let (directory, key) = (config.data_dir.clone(), vault.fingerprint().clone());
        let opening =
            tokio::task::spawn_blocking(move || Store::open(&directory, config.seat, &key));
        let Store { identity, log, machine, lock } = opening.await.map_err(fail)?.map_err(fail)?;

        let (replica, sessions) = (machine.replica().clone(), Arc::new(Sessions::default()));
        replica.on_change({
            let sessions = sessions.clone();
            move |change| sessions.handle_change(change)
        });
        let (raft_id, cluster_id) = (identity.raft_id, identity.cluster_id);
        let network = Network { trust: config.trust.clone(), cluster_id };
        let raft = Raft::new(raft_id, Arc::new(raft::config()), network, log, machine).await;
        let raft = raft.map_err(fail)?;
        if !raft.is_initialized().await.map_err(fail)? {
            let address = config.listener.local_addr().map_err(fail)?.to_string();
            let seats = BTreeMap::from([(raft_id, Seat { number: config.seat, address })]);
            raft.initialize(seats).await.map_err(fail)?;
        }
        let member = Arc::new(Member {
            raft: raft.clone(),
            replica,
            vault,
            sessions,
            timings: config.timings.clone(),
            tenant_defaults: config.tenant_defaults,
            leading: watch::Sender::default(),
        });

        let (stop, tasks) = (CancellationToken::new(), TaskTracker::new());
        let (report_failure, failure) = watch::channel(None);
        tasks.spawn(stop.clone().run_until_cancelled_owned({
            let member = member.clone();
            async move {
                let fault = member.follow_leadership().await;
                report_failure.send_replace(Some(fail(format_args!("Raft stopped: {fault}"))));
            }
        }));

        let raft_service = RaftServer::new(RaftService { raft, raft_id, cluster_id });
        let control = ControlService { member: member.clone(), tasks: tasks.clone() };
        let services = Routes::new(raft_service.max_decoding_message_size(MAX_MESSAGE_BYTES))
            .add_service(ControlServer::new(control));
        tasks.spawn(config.trust.serve(config.listener, services, stop.clone()));

        let router = admin_router(&member, config.admin_guard, &config.metrics);
        let (listener, timings) = (config.admin_listener, config.timings);
        tasks.spawn(belfry_shared::http::serve(listener, router, timings, stop.clone()));

        Ok(Self { member, failure, stop, tasks, _directory_lock: lock })
    }

    /// Waits to lead, then gives the tenant `fields`, and `initial_fields` too if it is new.
    pub async fn seed_tenant(
        &self,
        id: &TenantId,
        mut fields: Map<String, Value>,
        initial_fields: Map<String, Value>,
    ) -> Result<(), Error> {
        let mut leading = self.member.leading.subscribe();
        tokio::select! {
            _ = leading.wait_for(Option::is_some) => {}
            failure = self.failed() => return Err(failure),
        }
        if self.member.tenant(id.as_str()).is_none() {
            fields = initial_fields.into_iter().chain(fields).collect();
        }
        self.member.put_tenant(id, &fields).await.map(drop).map_err(fail)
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
        if let Err(error) = self.member.raft.shutdown().await {
            tracing::error!(%error, "Raft did not stop cleanly");
        }
    }
}

fn admin_router(member: &Arc<Member>, guard: BearerGuard, metrics: &Metrics) -> Router {
    let leading = member.leading.subscribe();
    let readiness = move || leading.borrow().as_ref().map(drop).ok_or("no leader is elected");
    let routes = admin::router(member.clone(), guard).merge(metrics.router());
    belfry_shared::http::with_health(routes, readiness)
}
