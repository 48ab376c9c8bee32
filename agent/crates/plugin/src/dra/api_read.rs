//! Single reads from the API server, with a time limit.

use std::time::Duration;

use anyhow::{Context, Result, anyhow};
use npu_agent_api::describe;
use tokio::time::timeout;

/// Kubelet allows 45 s to prepare a claim, and a vNPU may have to be created in that time too.
pub const READ_LIMIT: Duration = Duration::from_secs(10);

pub async fn read<T>(request: impl Future<Output = kube::Result<T>>) -> Result<T> {
    let answer = timeout(READ_LIMIT, request).await.context("the API server gives no answer")?;
    answer.map_err(|error| anyhow!("the API server: {}", describe(&error)))
}
