//! Lists objects page by page, into types that hold only the fields that are needed. A large
//! cluster's objects are never all in memory, and most of each is skipped rather than parsed.

use std::collections::BTreeMap;
use std::time::Duration;

use kube::Client;
use kube::api::ListParams;
use kube::core::Request;
use npu_agent_api::describe;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use thiserror::Error;
use tokio::time::timeout;

const PAGE_SIZE: u32 = 500;
const PAGE_TIMEOUT: Duration = Duration::from_secs(60);

pub type Strings = BTreeMap<String, String>;

#[derive(Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Metadata {
    pub name: String,
    pub namespace: String,
    pub labels: Strings,
    pub annotations: Strings,
    pub deletion_timestamp: Option<String>,
}

#[derive(Clone, Default, Deserialize)]
#[serde(default)]
pub struct Condition {
    #[serde(rename = "type")]
    pub kind: String,
    pub status: String,
    pub reason: Option<String>,
    pub message: Option<String>,
    #[serde(rename = "lastTransitionTime")]
    pub last_transition: Option<k8s_openapi::apimachinery::pkg::apis::meta::v1::Time>,
}

#[derive(Deserialize)]
struct Page<T> {
    #[serde(default)]
    metadata: PageMetadata,
    items: Option<Vec<T>>,
}

#[derive(Default, Deserialize)]
struct PageMetadata {
    #[serde(rename = "continue")]
    next: Option<String>,
}

#[derive(Debug, Error)]
pub enum ListError {
    #[error("no answer within {} s", PAGE_TIMEOUT.as_secs())]
    TimedOut,
    #[error("{}", describe(.0))]
    Failed(kube::Error),
}

impl ListError {
    /// The HTTP status, if the API server refused the request.
    pub fn status(&self) -> Option<u16> {
        match self {
            Self::Failed(kube::Error::Api(status)) => Some(status.code),
            _ => None,
        }
    }
}

pub async fn for_each<T: DeserializeOwned>(
    client: &Client,
    path: &str,
    mut options: ListParams,
    mut visit: impl FnMut(T),
) -> Result<(), ListError> {
    // A listing that asks for the API server's cache cannot be paged.
    if options.resource_version.is_none() {
        options.limit = Some(PAGE_SIZE);
    }
    loop {
        let request = Request::new(path)
            .list(&options)
            .map_err(|error| ListError::Failed(kube::Error::BuildRequest(error)))?;
        let answer = timeout(PAGE_TIMEOUT, client.request::<Page<T>>(request)).await;
        let page = answer.map_err(|_| ListError::TimedOut)?.map_err(ListError::Failed)?;
        for object in page.items.into_iter().flatten() {
            visit(object);
        }
        options.continue_token = page.metadata.next.filter(|token| !token.is_empty());
        if options.continue_token.is_none() {
            return Ok(());
        }
    }
}
