//! The parts of the OpenAPI document that no handler's types give: its frame, and the shapes of
//! requests, which are read field by field so that every error can be listed.
#![expect(dead_code, reason = "the fields are read by the derived schemas alone")]

use belfry_shared::tenant::TenantSettings;
use serde_json::{Map, Value};
use utoipa::openapi::security::{HttpAuthScheme, HttpBuilder, SecurityScheme};
use utoipa::{OpenApi, ToSchema};

#[derive(OpenApi)]
#[openapi(
    info(
        title = "Belfry admin API",
        description = "Every route needs a bearer token signed with API_JWT_SECRET, \
                       and answers 403 with an empty body without one."
    ),
    security(("bearer" = []))
)]
struct Document;

pub(super) fn base() -> utoipa::openapi::OpenApi {
    let mut document = Document::openapi();
    let bearer = HttpBuilder::new().scheme(HttpAuthScheme::Bearer).bearer_format("JWT").build();
    let components = document.components.get_or_insert_default();
    components.add_security_scheme("bearer", SecurityScheme::Http(bearer));
    document
}

#[derive(ToSchema)]
pub(super) struct TenantRequest {
    tenant: TenantFields,
    /// Without it, a creation ignores `name`.
    keep_name: Option<bool>,
}

#[derive(ToSchema)]
pub(super) struct ImportRequest {
    /// Its `name`, `id` and `inserted_at` are taken too.
    tenant: TenantFields,
    /// Whether a tenant that exists is written.
    overwrite: Option<bool>,
    /// Whether only to say what would happen.
    dry_run: Option<bool>,
}

/// Only the fields given change. Numbers and booleans may be strings.
#[derive(ToSchema)]
struct TenantFields {
    /// Read by POST only.
    external_id: Option<String>,
    /// Ignored on creation, unless the request has `If-None-Match: *`.
    name: Option<String>,
    /// This, `jwt_jwks` or `jwt_jwks_url` is required.
    jwt_secret: Option<String>,
    /// A second secret that is accepted, while the first is replaced.
    jwt_secret_next: Option<String>,
    /// `{"keys": […]}`
    #[schema(value_type = Option<Object>)]
    jwt_jwks: Option<Map<String, Value>>,
    /// Where a key set is published.
    jwt_jwks_url: Option<String>,
    /// Where webhooks go. Null turns them off.
    webhook_url: Option<String>,
    /// `whsec_` and the base64 of 24 to 64 bytes. It is needed with `webhook_url`.
    webhook_secret: Option<String>,
    /// Replaces the old list whole. Empty for a tenant without a database.
    #[schema(max_items = 1)]
    extensions: Option<Vec<ExtensionFields>>,
    /// Changes only these settings of the database. Null puts one back to its default.
    #[schema(value_type = Option<Object>)]
    database_settings: Option<Map<String, Value>>,
    #[serde(flatten)]
    settings: TenantSettings,
}

#[derive(ToSchema)]
struct ExtensionFields {
    #[schema(example = "postgres_cdc_rls")]
    r#type: String,
    /// Needs `db_host`, `db_port`, `db_name`, `db_user`, `db_password` and `region`. The stored
    /// password stands in while the host, the port, the user and TLS stay the same.
    #[schema(value_type = Object)]
    settings: Map<String, Value>,
}

#[derive(ToSchema)]
pub(super) struct UserRequest {
    /// The `sub` claim of the user's tokens.
    sub: String,
}

#[derive(ToSchema)]
pub(super) struct RevokeRequest {
    /// The `sub` claim of the user's tokens.
    sub: String,
    /// When the revocation ends, also as a number of seconds since the Unix epoch. Never, by default.
    #[schema(format = DateTime)]
    until: Option<String>,
}

#[derive(ToSchema)]
pub(super) struct MemberRequest {
    /// Its gRPC listener, as `HOST:PORT`.
    address: String,
}

#[derive(ToSchema)]
pub(super) struct Message {
    message: String,
}

#[derive(ToSchema)]
pub(super) struct Errors {
    /// Messages, by field.
    #[schema(value_type = Object)]
    errors: Map<String, Value>,
}
