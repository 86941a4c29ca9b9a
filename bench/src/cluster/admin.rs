//! The calls of the admin API that the benchmark makes, each with its answer checked.

use std::net::SocketAddr;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};

use crate::http::{Connection, Request};

/// One connection to one member.
pub(crate) struct Admin {
    connection: Connection,
    token: String,
}

#[derive(Deserialize)]
struct Answer<T> {
    data: T,
}

#[derive(Deserialize)]
struct Tenant {
    external_id: String,
}

#[derive(Deserialize)]
struct Status {
    leader: Option<usize>,
}

impl Admin {
    pub(super) fn connect(address: SocketAddr, token: &str) -> Result<Self> {
        Ok(Self { connection: Connection::open(address)?, token: token.to_owned() })
    }

    pub(crate) fn create_tenant(&mut self, id: &str, fields: &Value) -> Result<()> {
        let (path, body) = (format!("/api/tenants/{id}"), json!({"tenant": fields}).to_string());
        let request = Request { method: "PUT", body: &body, ..Request::get(&path) };
        self.call::<Tenant>(request, 201)?.expect_id(id)
    }

    pub(crate) fn read_tenant(&mut self, id: &str) -> Result<()> {
        self.call::<Tenant>(Request::get(&format!("/api/tenants/{id}")), 200)?.expect_id(id)
    }

    pub(crate) fn delete_tenant(&mut self, id: &str) -> Result<()> {
        let path = format!("/api/tenants/{id}");
        let request = Request { method: "DELETE", token: Some(&self.token), ..Request::get(&path) };
        self.connection.call(&request, 204).map(drop)
    }

    pub(crate) fn tenant_ids(&mut self) -> Result<Vec<String>> {
        let tenants: Vec<Tenant> = self.call(Request::get("/api/tenants"), 200)?;
        Ok(tenants.into_iter().map(|tenant| tenant.external_id).collect())
    }

    /// The leader's seat.
    pub(crate) fn leader(&mut self) -> Result<usize> {
        self.call::<Status>(Request::get("/api/cluster"), 200)?.leader.context("there is no leader")
    }

    fn call<T: DeserializeOwned>(&mut self, request: Request, expected: u16) -> Result<T> {
        let request = Request { token: Some(&self.token), ..request };
        let body = self.connection.call(&request, expected)?;
        let answer: Answer<T> = serde_json::from_slice(&body)
            .with_context(|| format!("cannot parse the answer from {}", request.path))?;
        Ok(answer.data)
    }
}

impl Tenant {
    fn expect_id(&self, id: &str) -> Result<()> {
        ensure!(self.external_id == id, "asked for tenant {id}, got {}", self.external_id);
        Ok(())
    }
}
