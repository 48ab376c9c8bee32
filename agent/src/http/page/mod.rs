//! The page at `/`: the node at a glance, for people.

mod chip;
mod document;

use std::net::SocketAddr;

use axum::extract::State;
use axum::http::header;
use axum::response::{Html, IntoResponse, Response};
use base64::prelude::{BASE64_STANDARD, Engine};
use sha2::{Digest, Sha256};

use super::Phase;
use crate::admin::status::Status;

pub async fn show(State(phase): State<Phase>) -> Response {
    // A status names its address, which the page has no use for.
    let unused = SocketAddr::from(([0; 4], 0));
    let page = match &*phase.borrow() {
        Ok((_, views)) => document::running(&Status::gather(views, unused)),
        Err(why) => document::waiting(why),
    };
    let headers = [
        (header::CONTENT_SECURITY_POLICY, security_policy()),
        (header::CACHE_CONTROL, "no-store".to_owned()),
        (header::X_CONTENT_TYPE_OPTIONS, "nosniff".to_owned()),
    ];
    (headers, Html(page.into_string())).into_response()
}

/// Allows our own style and script and no other, in case escaping ever fails.
fn security_policy() -> String {
    let hash = |source: &str| BASE64_STANDARD.encode(Sha256::digest(source));
    format!(
        "default-src 'none'; style-src 'sha256-{}'; script-src 'sha256-{}'; connect-src 'self'; \
         base-uri 'none'; form-action 'none'; frame-ancestors 'none'",
        hash(document::STYLE),
        hash(document::SCRIPT),
    )
}
