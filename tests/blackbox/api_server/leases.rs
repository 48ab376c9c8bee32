//! Leases, of which a write must name the present version.

use axum::http::{Method, StatusCode};
use serde_json::{Value, json};

use super::{ApiServer, failure};

impl ApiServer {
    /// Gets, creates or replaces one Lease.
    pub(super) fn lease(&self, method: &Method, name: &str, body: &Value) -> (StatusCode, String) {
        let leases = &mut self.objects().leases;
        let version = |lease: &Value| lease["metadata"]["resourceVersion"].clone();
        let present = leases.get(name);
        match (method, present) {
            (&Method::POST, None) => {}
            (&Method::POST, Some(_)) => return failure(StatusCode::CONFLICT, "AlreadyExists"),
            (_, None) => return failure(StatusCode::NOT_FOUND, "NotFound"),
            (&Method::GET, Some(lease)) => return (StatusCode::OK, lease.to_string()),
            (_, Some(lease)) if version(lease) != version(body) => {
                return failure(StatusCode::CONFLICT, "Conflict");
            }
            _ => {}
        }
        let before = present.and_then(|lease| version(lease).as_str()?.parse::<u64>().ok());
        let mut lease = body.clone();
        lease["metadata"]["resourceVersion"] = json!((before.unwrap_or(0) + 1).to_string());
        leases.insert(name.to_owned(), lease.clone());
        (StatusCode::OK, lease.to_string())
    }
}
