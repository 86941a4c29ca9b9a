//! For faults that cost both workers their place. The Connect worker's notice goes to every channel,
//! so a subscriber that rejoined before it would be interrupted again.

use serde_json::json;

use crate::connect::MISSED;
use crate::{Socket, Tenant};

pub struct Bystander(Socket);

impl Bystander {
    /// Returns once its node has a place in the Connect worker's stream.
    pub async fn join(tenant: &Tenant) -> Self {
        let config = json!({"broadcast": {"replication_ready": true}});
        let told = tenant.joined("lobby", config).await.next().await;
        assert_eq!(told.payload()["message"], "Replication connection established");
        Self(tenant.joined("lobby", json!({})).await)
    }

    pub async fn until_told(mut self) {
        assert_eq!(self.0.interrupted("lobby").await, MISSED);
    }
}
