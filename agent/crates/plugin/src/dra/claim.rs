//! What a ResourceClaim asks of this node. Whoever may make a pod has written it.

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, ResourceClaim};
use serde::Deserialize;

use super::DRIVER;

const API_VERSION: &str = "npu-agent.io/v1";
const KIND: &str = "NpuConfig";
/// Kubernetes itself allows 32.
const MAX_DEVICES: usize = 256;

/// One device that the scheduler has allocated.
#[derive(Debug, PartialEq)]
pub struct ClaimedDevice {
    /// Without its subrequest, as containers name it.
    pub request: String,
    pub device: String,
    pub template: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    api_version: Option<String>,
    kind: Option<String>,
    template: Option<String>,
}

/// It goes into a file's name and a CDI name.
pub fn check_uid(uid: &str) -> Result<()> {
    ensure!(is_name(uid, "-") && uid.len() <= 64, "{:?} is no uid", excerpt(uid));
    Ok(())
}

/// They go into a URL.
pub fn check_name(namespace: &str, name: &str) -> Result<()> {
    let valid = is_name(namespace, "-") && is_name(name, "-.");
    ensure!(valid, "{:?} is no claim's name", excerpt(&format!("{namespace}/{name}")));
    Ok(())
}

fn is_name(text: &str, marks: &str) -> bool {
    text.len() <= 253
        && text.starts_with(|c: char| c.is_ascii_alphanumeric())
        && text.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

pub fn excerpt(text: &str) -> &str {
    &text[..text.floor_char_boundary(64)]
}

/// In the claim's order. Other drivers' devices and parameters are none of our business.
pub fn wishes(claim: ResourceClaim, pool: &str) -> Result<Vec<ClaimedDevice>> {
    let allocation = claim.status.and_then(|it| it.allocation?.devices);
    let allocation = allocation.context("the claim is not allocated")?;
    let mut configs = allocation.config.unwrap_or_default();
    // A claim's word beats its class's, and a later one an earlier.
    configs.sort_by_key(|it| it.source == "FromClaim");
    let templates = configs.into_iter().filter_map(|it| template(it).transpose());
    let templates = templates.collect::<Result<Vec<_>>>()?;
    let mut wishes = Vec::<ClaimedDevice>::new();
    for result in allocation.results.into_iter().flatten().filter(|it| it.driver == DRIVER) {
        let device = excerpt(&result.device);
        ensure!(result.pool == pool, "{device:?} is on another node, {:?}", excerpt(&result.pool));
        ensure!(result.admin_access != Some(true), "{DRIVER} does not give admin access");
        ensure!(wishes.iter().all(|it| it.device != result.device), "{device:?} is named twice");
        ensure!(wishes.len() < MAX_DEVICES, "the claim has over {MAX_DEVICES} devices");
        let request = result.request.split('/').next().unwrap_or_default();
        let applies = |requests: &[String]| {
            requests.is_empty() || requests.iter().any(|it| *it == result.request || it == request)
        };
        let chosen = templates.iter().rfind(|(requests, _)| applies(requests));
        wishes.push(ClaimedDevice {
            request: request.to_owned(),
            template: chosen.map(|(_, template)| template.clone()),
            device: result.device,
        });
    }
    ensure!(!wishes.is_empty(), "the claim has no device of {DRIVER}");
    Ok(wishes)
}

/// The requests that a template is for, and its name.
fn template(config: DeviceAllocationConfiguration) -> Result<Option<(Vec<String>, String)>> {
    let Some(opaque) = config.opaque.filter(|it| it.driver == DRIVER) else { return Ok(None) };
    ensure!(opaque.parameters.0.is_object(), "bad parameters: they must be an object");
    let parameters = match Parameters::deserialize(opaque.parameters.0) {
        Ok(parameters) => parameters,
        Err(error) => {
            bail!("bad parameters: {:.200}", error.to_string().escape_default().to_string())
        }
    };
    ensure!(
        parameters.api_version.is_none_or(|it| it == API_VERSION)
            && parameters.kind.is_none_or(|it| it == KIND),
        "bad parameters: only apiVersion {API_VERSION} and kind {KIND} are known"
    );
    let name = parameters.template.map(|it| it.trim().to_ascii_lowercase());
    Ok(name.map(|name| (config.requests.unwrap_or_default(), name)))
}
