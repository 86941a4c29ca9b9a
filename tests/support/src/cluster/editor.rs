//! An operator who keeps creating tenants, and remembers those that were acknowledged.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use reqwest::Method;
use serde_json::json;
use tokio::task::JoinSet;

use crate::{Admin, eventually};

/// Leaves the machine time for whatever is being done meanwhile.
const PACE: Duration = Duration::from_millis(10);

pub struct Editor {
    acknowledged: Arc<Mutex<Vec<String>>>,
    tasks: JoinSet<()>,
}

impl Editor {
    /// Writes through each of `admins` at once, whether or not it runs.
    pub fn start(admins: impl IntoIterator<Item = Admin>) -> Self {
        let acknowledged = Arc::<Mutex<_>>::default();
        let tasks = admins.into_iter().map(|admin| create(admin, acknowledged.clone())).collect();
        Self { acknowledged, tasks }
    }

    pub async fn until_more(&self, count: usize) {
        let goal = self.acknowledged.lock().len() + count;
        eventually("more admin writes", async || {
            let found = self.acknowledged.lock().len();
            if found >= goal { Ok(()) } else { Err(goal - found) }
        })
        .await;
    }

    /// The ids of the tenants.
    pub fn acknowledged(&self) -> Vec<String> {
        self.acknowledged.lock().clone()
    }

    pub async fn stop(mut self) -> Vec<String> {
        self.tasks.shutdown().await;
        self.acknowledged()
    }
}

async fn create(admin: Admin, acknowledged: Arc<Mutex<Vec<String>>>) {
    loop {
        let id = format!("made-{}", rand::random::<u64>());
        let request = admin.request(Method::PUT, &format!("/api/tenants/{id}"));
        let answer = request.json(&json!({"tenant": {"jwt_secret": id}})).send().await;
        if answer.is_ok_and(|answer| answer.status().is_success()) {
            acknowledged.lock().push(id);
        }
        tokio::time::sleep(PACE).await;
    }
}

/// Those of the tenants `ids` that the cluster lacks.
pub async fn lost_tenants(admin: &Admin, ids: &[String]) -> Vec<String> {
    let listed = eventually("the list of tenants", async || {
        let request = admin.request(Method::GET, "/api/tenants");
        request.send().await?.error_for_status()?.text().await
    })
    .await;
    ids.iter().filter(|id| !listed.contains(&format!("\"{id}\""))).cloned().collect()
}
