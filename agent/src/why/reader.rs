//! Reads objects from the API server, and notes what the user may not read.

use std::fmt::Debug;
use std::time::Duration;

use kube::api::ListParams;
use kube::{Api, Error};
use npu_agent_api::describe;
use serde::de::DeserializeOwned;
use thiserror::Error;
use tokio::time::timeout;

const PAGE_SIZE: u32 = 500;
/// Long enough for a login in a browser, which the first request may wait for.
const REQUEST_LIMIT: Duration = Duration::from_secs(60);

#[derive(Debug, Error)]
pub enum ReadError {
    #[error("you may not read that")]
    Forbidden(String),
    #[error("the cluster has no such object")]
    NotFound,
    #[error("no answer within {}s", REQUEST_LIMIT.as_secs())]
    Timeout,
    #[error("{0}")]
    Failed(String),
}

pub async fn ask<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T, ReadError> {
    match timeout(REQUEST_LIMIT, request).await.map_err(|_| ReadError::Timeout)? {
        Ok(answer) => Ok(answer),
        Err(Error::Api(status)) if status.code == 403 => Err(ReadError::Forbidden(status.message)),
        Err(Error::Api(status)) if status.code == 404 => Err(ReadError::NotFound),
        Err(error) => Err(ReadError::Failed(describe(&error))),
    }
}

/// `None` if the object does not exist.
pub async fn get<K: Clone + Debug + DeserializeOwned>(
    api: &Api<K>,
    name: &str,
) -> Result<Option<K>, ReadError> {
    match ask(api.get(name)).await {
        Err(ReadError::NotFound) => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// Lists page by page, and keeps only what `reduce` makes of each object.
pub async fn list<K: Clone + Debug + DeserializeOwned, Kept: IntoIterator>(
    api: &Api<K>,
    fields: &str,
    mut reduce: impl FnMut(K) -> Kept,
) -> Result<Vec<Kept::Item>, ReadError> {
    let mut options = ListParams::default().fields(fields).limit(PAGE_SIZE);
    let mut kept = Vec::new();
    loop {
        let page = ask(api.list(&options)).await?;
        kept.extend(page.items.into_iter().flat_map(&mut reduce));
        options.continue_token = page.metadata.continue_.filter(|token| !token.is_empty());
        if options.continue_token.is_none() {
            return Ok(kept);
        }
    }
}
