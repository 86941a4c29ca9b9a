//! How Belfry's processes reach and admit each other.
//!
//! Every service is served through [`Trust::serve`] and called through [`Trust::connect`], so none
//! can be offered without the cluster secret.

use std::time::Duration;

use aws_lc_rs::{constant_time, hmac};
use base64::Engine;
use base64::engine::general_purpose::URL_SAFE_NO_PAD;
use secrecy::{ExposeSecret, SecretString};
use tokio::net::TcpListener;
use tokio_util::sync::CancellationToken;
use tonic::metadata::AsciiMetadataValue;
use tonic::service::interceptor::InterceptedService;
use tonic::service::{Interceptor, InterceptorLayer, Routes};
use tonic::transport::{Endpoint, Server};
use tonic::{Request, Status};

/// Above the largest broadcast, Raft batch and snapshot chunk. tonic's default is 4 MB.
pub const MAX_MESSAGE_BYTES: usize = 64 * 1024 * 1024;

const PASS_HEADER: &str = "belfry-cluster-pass";
const CONNECT_TIMEOUT: Duration = Duration::from_secs(2);

/// tonic sends no keepalives unless told, and would wait for ever on a peer that vanished.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(2);
const KEEPALIVE_TIMEOUT: Duration = Duration::from_secs(5);

/// How long a stopping server waits for its callers to hang up.
const SHUTDOWN_GRACE: Duration = Duration::from_millis(500);

/// A connection that shows the cluster secret on every call.
pub type Channel = InterceptedService<tonic::transport::Channel, Trust>;

/// What makes a process part of its cluster.
#[derive(Clone)]
pub struct Trust {
    /// Derived from the secret, which may hold characters that a header cannot.
    pass: AsciiMetadataValue,
}

#[derive(Debug, thiserror::Error)]
#[error("{0:?} is not an address of the form HOST:PORT")]
pub struct InvalidAddress(String);

impl Trust {
    pub fn new(cluster_secret: &SecretString) -> Self {
        let key = hmac::Key::new(hmac::HMAC_SHA256, cluster_secret.expose_secret().as_bytes());
        let mut pass: AsciiMetadataValue = URL_SAFE_NO_PAD
            .encode(hmac::sign(&key, PASS_HEADER.as_bytes()))
            .parse()
            .expect("base64 fits in a header");
        pass.set_sensitive(true);
        Self { pass }
    }

    /// One TCP connection to `address`, made on first use and again whenever it breaks. The name
    /// is resolved each time.
    pub fn connect(&self, address: &str) -> Result<Channel, InvalidAddress> {
        let endpoint = Endpoint::from_shared(format!("http://{address}"))
            .map_err(|_| InvalidAddress(address.to_owned()))?
            .connect_timeout(CONNECT_TIMEOUT)
            .http2_keep_alive_interval(KEEPALIVE_INTERVAL)
            .keep_alive_timeout(KEEPALIVE_TIMEOUT);
        Ok(InterceptedService::new(endpoint.connect_lazy(), self.clone()))
    }

    /// Serves `routes` to holders of the cluster secret until `stop`.
    pub async fn serve(self, listener: TcpListener, routes: Routes, stop: CancellationToken) {
        let incoming = futures_util::stream::unfold(listener, |listener| async {
            Some((Ok::<_, std::io::Error>(crate::http::accept(&listener).await), listener))
        });
        let serving = Server::builder()
            .http2_keepalive_interval(Some(KEEPALIVE_INTERVAL))
            .http2_keepalive_timeout(Some(KEEPALIVE_TIMEOUT))
            .layer(InterceptorLayer::new(move |request| self.admit(request)))
            .add_routes(routes)
            .serve_with_incoming_shutdown(incoming, stop.cancelled());
        let out_of_patience = async {
            stop.cancelled().await;
            tokio::time::sleep(SHUTDOWN_GRACE).await;
        };
        tokio::select! {
            served = serving => if let Err(error) = served {
                tracing::error!(%error, "the gRPC listener failed");
            },
            () = out_of_patience => {}
        }
    }

    fn admit(&self, request: Request<()>) -> Result<Request<()>, Status> {
        let shown = request.metadata().get(PASS_HEADER).map_or(&[][..], |pass| pass.as_bytes());
        match constant_time::verify_slices_are_equal(shown, self.pass.as_bytes()) {
            Ok(()) => Ok(request),
            Err(_) => Err(Status::unauthenticated(
                "wrong cluster secret: BELFRY_CLUSTER_SECRET must be the same on every process",
            )),
        }
    }
}

impl Interceptor for Trust {
    fn call(&mut self, mut request: Request<()>) -> Result<Request<()>, Status> {
        request.metadata_mut().insert(PASS_HEADER, self.pass.clone());
        Ok(request)
    }
}
