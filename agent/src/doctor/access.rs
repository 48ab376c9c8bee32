//! Asks the API server which of the agent's requests it would allow.

use k8s_openapi::api::authorization::v1::{ResourceAttributes, SelfSubjectAccessReview};
use kube::api::PostParams;
use kube::{Api, Client};
use tokio::task::JoinSet;

use super::permissions::{needed_requests, substitutes};
use crate::config::Settings;

/// Whether the agent may make one kind of request, or others that do the same job.
pub struct Review {
    pub request: ResourceAttributes,
    pub allowed: bool,
}

impl Review {
    /// Such as `pods` or `nodes/status`.
    pub fn resource(&self) -> String {
        let ResourceAttributes { resource, subresource, .. } = &self.request;
        Vec::from_iter(resource.iter().chain(subresource).cloned()).join("/")
    }
}

/// Reviews every kind of request that the agent on `node` makes under these settings.
pub async fn review_access(
    client: &Client,
    settings: &Settings,
    node: &str,
) -> kube::Result<Vec<Review>> {
    let mut reviews = JoinSet::new();
    for request in needed_requests(settings, node) {
        reviews.spawn(review(client.clone(), substitutes(settings, &request), request));
    }
    reviews.join_all().await.into_iter().collect()
}

async fn review(
    client: Client,
    substitutes: Option<Vec<ResourceAttributes>>,
    request: ResourceAttributes,
) -> kube::Result<Review> {
    let mut allowed = is_allowed(&client, &request).await?;
    if !allowed && let Some(substitutes) = substitutes {
        allowed = true;
        for substitute in &substitutes {
            allowed &= is_allowed(&client, substitute).await?;
        }
    }
    Ok(Review { request, allowed })
}

/// Creating a review changes nothing, since the API server does not store it.
pub(super) async fn is_allowed(
    client: &Client,
    request: &ResourceAttributes,
) -> kube::Result<bool> {
    let mut review = SelfSubjectAccessReview::default();
    review.spec.resource_attributes = Some(request.clone());
    let answer = Api::all(client.clone()).create(&PostParams::default(), &review).await?;
    Ok(answer.status.is_some_and(|status| status.allowed))
}
