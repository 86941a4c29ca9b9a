//! HTTP requests, and their whole answers.

use std::sync::LazyLock;

use reqwest::header::HeaderMap;
use reqwest::{Client, Method, RequestBuilder};
use serde_json::Value;

use crate::wait::DEADLINE;

/// Keeps no connection, since each belongs to the runtime of the test that made it.
static CLIENT: LazyLock<Client> = LazyLock::new(|| {
    let builder = Client::builder().no_proxy().tls_certs_only([]);
    builder.pool_max_idle_per_host(0).timeout(DEADLINE).build().unwrap()
});

pub(crate) fn request(method: Method, url: &str) -> RequestBuilder {
    CLIENT.request(method, url)
}

pub fn get(url: &str) -> RequestBuilder {
    request(Method::GET, url)
}

pub trait Ask {
    fn ask(self) -> impl Future<Output = Answer> + Send;
}

impl Ask for RequestBuilder {
    async fn ask(self) -> Answer {
        let response = self.send().await.unwrap();
        let (status, headers) = (response.status().as_u16(), response.headers().clone());
        Answer { status, headers, body: response.text().await.unwrap() }
    }
}

#[derive(Debug)]
pub struct Answer {
    pub status: u16,
    pub headers: HeaderMap,
    pub body: String,
}

impl Answer {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|_| panic!("no JSON in {self:?}"))
    }

    pub fn header(&self, name: &str) -> Option<&str> {
        self.headers.get(name).map(|value| value.to_str().unwrap())
    }

    #[track_caller]
    pub fn assert_status(&self, status: u16) -> &Self {
        assert_eq!(self.status, status, "{self:?}");
        self
    }

    #[track_caller]
    pub fn assert_json(&self, status: u16, body: Value) {
        assert_eq!(self.assert_status(status).json(), body);
    }

    #[track_caller]
    pub fn assert_empty(&self, status: u16) {
        assert_eq!((self.status, self.body.as_str()), (status, ""));
    }
}

/// One scrape of `/metrics`.
pub struct Metrics(pub String);

impl Metrics {
    pub async fn scrape(url: &str, token: &str) -> Self {
        let answer = get(&format!("{url}/metrics")).bearer_auth(token).ask().await;
        answer.assert_status(200);
        Self(answer.body)
    }

    /// Of the first sample of `name` that has all of `labels`, each written as `key="value"`.
    pub fn value(&self, name: &str, labels: &[&str]) -> Option<f64> {
        self.0.lines().find_map(|line| {
            let (found, value) = line.strip_prefix(name)?.rsplit_once(' ')?;
            let is_whole_name = found.is_empty() || found.starts_with('{');
            let has_labels = labels.iter().all(|label| found.contains(label));
            (is_whole_name && has_labels).then(|| value.parse().unwrap())
        })
    }
}
