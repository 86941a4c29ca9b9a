//! An admin API at a URL.

use reqwest::{Method, RequestBuilder};
use serde_json::{Value, json};

use crate::http::{Answer, Ask, request};

pub struct Admin {
    pub url: String,
    pub token: String,
}

impl Admin {
    pub fn anonymous(&self, method: Method, path: &str) -> RequestBuilder {
        request(method, &format!("{}{path}", self.url))
    }

    pub fn request(&self, method: Method, path: &str) -> RequestBuilder {
        self.anonymous(method, path).bearer_auth(&self.token)
    }

    pub async fn get(&self, id: &str) -> Answer {
        self.request(Method::GET, &format!("/api/tenants/{id}")).ask().await
    }

    pub async fn put(&self, id: &str, fields: Value) -> Answer {
        let request = self.request(Method::PUT, &format!("/api/tenants/{id}"));
        request.json(&json!({"tenant": fields})).ask().await
    }

    /// Creates a tenant with a secret of its own, and returns that.
    pub async fn create(&self, id: &str, mut fields: Value) -> String {
        let secret = format!("the-secret-of-{id}-which-is-long-enough-for-anyone");
        fields["jwt_secret"] = json!(secret);
        self.put(id, fields).await.assert_status(201);
        secret
    }

    pub async fn update(&self, id: &str, fields: Value) {
        self.put(id, fields).await.assert_status(200);
    }

    pub async fn delete(&self, id: &str) {
        self.request(Method::DELETE, &format!("/api/tenants/{id}")).ask().await.assert_empty(204);
    }
}
