//! The page at `/`: the node at a glance, for people.

mod chip;
mod document;

use std::sync::LazyLock;

use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::Phase;
use crate::status::Status;

pub async fn show(State(phase): State<Phase>) -> Response {
    let page = match &*phase.borrow() {
        Ok((_, reader)) => document::running(&Status::gather(reader)),
        Err(why) => document::waiting(why),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, SECURITY_POLICY.as_str()),
        (header::CACHE_CONTROL, "no-store"),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff"),
    ];
    (headers, Html(page.into_string())).into_response()
}

/// Allows our own style and script and no other, in case escaping ever fails.
static SECURITY_POLICY: LazyLock<String> = LazyLock::new(|| {
    let hash = |source: &str| BASE64_STANDARD.encode(Sha256::digest(source));
    format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        hash(document::STYLE),
        hash(document::SCRIPT),
    )
});
