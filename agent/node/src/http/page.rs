//! The page at `/`, and the policy that it shows.

use std::sync::LazyLock;

use axum::{
    Json,
    http::{StatusCode, header},
    response::{Html, IntoResponse, Response},
};
use base64::{Engine, engine::general_purpose::STANDARD};
use berth_policy::masquerade::Policy;
use ipnet::IpNet;
use serde_json::json;
use sha2::{Digest, Sha256};

/// Of each list. The explain form answers for any address.
const MAX_RANGES_SHOWN: usize = 256;

const STYLE: &str = include_str!("page/style.css");
const SCRIPT: &str = concat!(
    include_str!("page/text.js"),
    include_str!("page/blocks.js"),
    include_str!("page/attachments.js"),
    include_str!("page/network-policy.js"),
    include_str!("page/main.js"),
);

static PAGE: LazyLock<String> = LazyLock::new(|| {
    include_str!("page/index.html").replacen("<style></style>", &format!("<style>{STYLE}</style>"), 1).replacen(
        "<script type=\"module\"></script>",
        &format!("<script type=\"module\">{SCRIPT}</script>"),
        1,
    )
});

/// Nothing runs or loads but the page's own style and script, and the script cannot turn text into markup.
static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let [style, script] = [STYLE, SCRIPT].map(|text| STANDARD.encode(Sha256::digest(text)));
    format!(
        "default-src 'none'; style-src 'sha256-{style}'; script-src 'sha256-{script}'; connect-src 'self'; \
         img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'"
    )
});

pub fn page() -> Response {
    ([(header::CONTENT_SECURITY_POLICY, SECURITY_POLICY.as_str())], Html(PAGE.as_str())).into_response()
}

pub fn policy(policy: Option<&Policy>) -> Response {
    let Some(policy) = policy else {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(json!({"error": "no policy is loaded yet"}))).into_response();
    };
    let list = |ranges: &[IpNet]| json!({"count": ranges.len(), "first": ranges[..ranges.len().min(MAX_RANGES_SHOWN)]});
    Json(json!({
        "nonMasqueradeCIDRs": list(&policy.non_masquerade),
        "masqueradeCIDRs": list(&policy.masquerade),
        "exemptLinkLocal": policy.exempt_link_local().collect::<Vec<_>>(),
        "snatAddresses": policy.snat,
    }))
    .into_response()
}
