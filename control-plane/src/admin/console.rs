//! Serves the console. Its files hold no secret, and all that it shows comes from the admin API.

use axum::Router;
use axum::http::{HeaderName, header};
use axum::routing::get;

/// With Trusted Types and no policy, a browser refuses to parse any string as markup or script.
const CONTENT_SECURITY_POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; \
    img-src 'self'; connect-src 'self'; base-uri 'none'; form-action 'none'; \
    frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'";

const HEADERS: [(HeaderName, &str); 4] = [
    (header::CONTENT_SECURITY_POLICY, CONTENT_SECURITY_POLICY),
    (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    (header::REFERRER_POLICY, "no-referrer"),
    // The modules of two releases must not mix.
    (header::CACHE_CONTROL, "no-cache"),
];

const PAGE: &str = include_str!("../../console/index.html");

/// Each as its path, its type and its text.
macro_rules! files {
    ($($kind:literal: [$($name:literal),* $(,)?],)*) => {
        &[$($((concat!("/console/", $name), $kind, include_str!(concat!("../../console/", $name))),)*)*]
    };
}

const FILES: &[(&str, &str, &str)] = files! {
    "image/svg+xml": ["icon.svg"],
    "text/css; charset=utf-8": ["styles/base.css", "styles/controls.css", "styles/pages.css", "styles/diagnosis.css"],
    "text/javascript; charset=utf-8": [
        "main.js",
        "api.js",
        "watchdog.js",
        "settings.js",
        "address.js",
        "sign-in.js",
        "ui/dom.js",
        "ui/format.js",
        "ui/icons.js",
        "ui/chart.js",
        "ui/forms.js",
        "ui/parts.js",
        "ui/poll.js",
        "ui/prose.js",
        "cluster/page.js",
        "tenants/list.js",
        "tenants/table.js",
        "tenants/page.js",
        "tenants/doctor.js",
        "tenants/form.js",
        "tenants/entry.js",
        "tenants/faults.js",
        "tenants/conflicts.js",
        "tenants/removal.js",
        "tenants/database.js",
        "tenants/topics.js",
        "tenants/revocations.js",
        "inspector/page.js",
        "inspector/join-form.js",
        "inspector/channel.js",
        "inspector/feed.js",
        "inspector/presence.js",
        "inspector/send.js",
        "inspector/explain.js",
        "inspector/explanation.js",
        "inspector/draft.js",
        "inspector/tool-form.js",
        "diagnosis/answers.js",
        "diagnosis/remark.js",
    ],
};

pub(super) fn router() -> Router {
    let files = FILES.iter().copied().chain([("/", "text/html; charset=utf-8", PAGE)]);
    files.fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get((HEADERS, [(header::CONTENT_TYPE, kind)], text)))
    })
}
