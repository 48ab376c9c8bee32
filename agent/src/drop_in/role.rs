//! Ends `device-plugin` at its start if the vendor's role cannot do a job that it has.
//!
//! The vendor's manifests have no readiness probe, so a pod is Ready for as long as it runs, and
//! the rollout goes on to the next node meanwhile. So the decision comes first, from one round of
//! questions, and not from waiting to see whether refusals last.

use std::collections::BTreeSet;
use std::time::Duration;

use anyhow::{Result, ensure};
use hyper::Request;
use npu_agent_api::describe;
use npu_agent_cluster::{POLICY, host};
use tokio::time::timeout;
use tracing::info;

use crate::config::Settings;
use crate::doctor::{Review, review_access};

/// The longest that an API server which does not answer delays the start.
const TIME_LIMIT: Duration = Duration::from_secs(3);

/// Fails only on a clear refusal. Without an answer, the agent starts.
pub async fn check(settings: &Settings) -> Result<()> {
    let Some(node) = &settings.node_name else { return Ok(()) };
    let answer = timeout(TIME_LIMIT, ask(settings, node)).await;
    let reviews = match answer.unwrap_or_else(|elapsed| Err(elapsed.into())) {
        Ok(reviews) => reviews,
        Err(error) => {
            info!(why = describe(error.as_ref()), "starting without a check of the role");
            return Ok(());
        }
    };
    let denied: BTreeSet<_> = reviews
        .iter()
        .filter(|review| !review.allowed && is_essential(review))
        .map(|review| {
            format!("{} {}", review.request.verb.as_deref().unwrap_or_default(), review.resource())
        })
        .collect();
    ensure!(
        denied.is_empty(),
        "the role of this pod's service account does not allow: {}. Add that to its ClusterRole",
        Vec::from_iter(denied).join(", ")
    );
    Ok(())
}

async fn ask(settings: &Settings, node: &str) -> Result<Vec<Review>> {
    let client = npu_agent_api::client().await?;
    // An API server denies too much until it has read all the roles, and is not ready before then.
    client.request_text(Request::get("/readyz").body(Vec::new())?).await?;
    Ok(review_access(&client, settings, node).await?)
}

/// Chips are served and reported correctly without Events, and with the policy that is on the node.
fn is_essential(Review { request, .. }: &Review) -> bool {
    let mut policy_maps = POLICY.iter().chain([&host::POLICY]);
    let is_policy = policy_maps.any(|(_, name, _)| request.name.as_deref() == Some(*name));
    !is_policy && request.resource.as_deref() != Some("events")
}
