//! Numbered users of an app: their ids and the claims in their tokens.

use serde_json::json;

/// Twelve digits, so that a number completes a UUID without padding, which `pgbench` cannot do.
pub(crate) const FIRST: u64 = 100_000_000_000;
pub(crate) const UUID_PREFIX: &str = "00000000-0000-4000-8000-";

/// As many and as large as those that Supabase Auth issues, since policies parse them.
pub(crate) fn claims(user: usize) -> String {
    let (id, email) = (user_id(user), format!("user-{user}@example.com"));
    let issued = 1_700_000_000;
    json!({
        "iss": "https://bench.example.com/auth/v1",
        "sub": id,
        "aud": "authenticated",
        "iat": issued,
        "exp": 4_102_444_800_u64,
        "email": email,
        "phone": "",
        "app_metadata": {"provider": "email", "providers": ["email"]},
        "user_metadata": {"email": email, "email_verified": true, "sub": id},
        "role": "authenticated",
        "aal": "aal1",
        "amr": [{"method": "password", "timestamp": issued}],
        "session_id": id,
        "is_anonymous": false,
    })
    .to_string()
}

pub(crate) fn user_id(user: usize) -> String {
    format!("{UUID_PREFIX}{}", FIRST + user as u64)
}

pub(crate) fn user_id_sql(user: &str) -> String {
    format!("('{UUID_PREFIX}' || {FIRST} + {user})::uuid")
}
