//! Reads what a ResourceClaim asks of this node. Anyone who may create a pod can write a claim, so
//! nothing in it is trusted.

use std::collections::BTreeMap;

use anyhow::{Context, Result, bail, ensure};
use k8s_openapi::api::resource::v1::{DeviceAllocationConfiguration, ResourceClaim};
use npu_agent_model::DRA_DRIVER;
use serde::Deserialize;

use super::truncate::truncated;

const API_VERSION: &str = "npu-agent.io/v1";
const KIND: &str = "NpuConfig";
/// Kubernetes itself allows 32.
const MAX_DEVICES: usize = 256;

/// One device that the scheduler has allocated.
#[derive(Debug, PartialEq)]
pub struct ClaimedDevice {
    /// The request's name as containers use it, which is without any subrequest.
    pub request: String,
    pub device: String,
    /// The template of the vNPU that is asked for, if any.
    pub template: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, rename_all = "camelCase")]
struct Parameters {
    api_version: Option<String>,
    kind: Option<String>,
    template: Option<String>,
}

/// A vNPU template that a claim or its class asks for.
struct TemplateChoice {
    /// The requests that it applies to. If there are none, it applies to all.
    requests: Vec<String>,
    template: String,
}

/// The UID goes into a file's name and a CDI name.
pub fn check_uid(uid: &str) -> Result<()> {
    ensure!(is_name(uid, "-") && uid.len() <= 64, "{:?} is no uid", truncated(uid));
    Ok(())
}

/// The namespace and the name go into a URL.
pub fn check_name(namespace: &str, name: &str) -> Result<()> {
    let valid = is_name(namespace, "-") && is_name(name, "-.");
    ensure!(valid, "{:?} is no claim's name", truncated(&format!("{namespace}/{name}")));
    Ok(())
}

fn is_name(text: &str, punctuation: &str) -> bool {
    let is_allowed =
        |character: char| character.is_ascii_alphanumeric() || punctuation.contains(character);
    text.len() <= 253
        && text.starts_with(|first: char| first.is_ascii_alphanumeric())
        && text.chars().all(is_allowed)
}

/// The notes of a claim's lease: each device's request, by the device's name.
pub fn lease_notes(devices: &[ClaimedDevice]) -> BTreeMap<String, String> {
    devices.iter().map(|claimed| (claimed.device.clone(), claimed.request.clone())).collect()
}

/// Our devices, in the claim's order. The devices and parameters of other drivers are ignored.
pub fn claimed_devices(claim: ResourceClaim, pool: &str) -> Result<Vec<ClaimedDevice>> {
    let allocation = claim.status.and_then(|status| status.allocation?.devices);
    let allocation = allocation.context("the claim is not allocated")?;
    let choices = template_choices(allocation.config.unwrap_or_default())?;
    let results = allocation.results.unwrap_or_default();
    let mut devices = Vec::<ClaimedDevice>::new();
    for result in results.into_iter().filter(|result| result.driver == DRA_DRIVER) {
        let name = truncated(&result.device);
        ensure!(result.pool == pool, "{name:?} is on another node, {:?}", truncated(&result.pool));
        ensure!(result.admin_access != Some(true), "{DRA_DRIVER} does not give admin access");
        let is_new = devices.iter().all(|earlier| earlier.device != result.device);
        ensure!(is_new, "{name:?} is named twice");
        ensure!(devices.len() < MAX_DEVICES, "the claim has over {MAX_DEVICES} devices");
        // The result names `<request>` or `<request>/<subrequest>`, and a choice may use either.
        let request = result.request.split('/').next().unwrap_or_default();
        let applies = |choice: &&TemplateChoice| {
            choice.requests.is_empty()
                || choice.requests.iter().any(|named| *named == result.request || named == request)
        };
        devices.push(ClaimedDevice {
            request: request.to_owned(),
            template: choices.iter().rfind(applies).map(|choice| choice.template.clone()),
            device: result.device,
        });
    }
    ensure!(!devices.is_empty(), "the claim has no device of {DRA_DRIVER}");
    Ok(devices)
}

/// A later choice overrides an earlier one, and the claim's own come after those of its class.
fn template_choices(
    mut configs: Vec<DeviceAllocationConfiguration>,
) -> Result<Vec<TemplateChoice>> {
    configs.sort_by_key(|config| config.source == "FromClaim");
    let mut choices = Vec::new();
    for config in configs {
        let Some(opaque) = config.opaque.filter(|opaque| opaque.driver == DRA_DRIVER) else {
            continue;
        };
        if let Some(template) = parse_parameters(opaque.parameters.0)?.template {
            choices.push(TemplateChoice {
                requests: config.requests.unwrap_or_default(),
                template: template.trim().to_ascii_lowercase(),
            });
        }
    }
    Ok(choices)
}

fn parse_parameters(json: serde_json::Value) -> Result<Parameters> {
    ensure!(json.is_object(), "bad parameters: they must be an object");
    let parameters = match Parameters::deserialize(json) {
        Ok(parameters) => parameters,
        Err(error) => {
            let escaped = error.to_string().escape_default().to_string();
            bail!("bad parameters: {escaped:.200}")
        }
    };
    ensure!(
        parameters.api_version.as_ref().is_none_or(|version| version == API_VERSION)
            && parameters.kind.as_ref().is_none_or(|kind| kind == KIND),
        "bad parameters: only apiVersion {API_VERSION} and kind {KIND} are known"
    );
    Ok(parameters)
}
