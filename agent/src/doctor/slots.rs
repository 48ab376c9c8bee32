//! Whether the Leases that enforce `evict-limit` exist.

use anyhow::{Context, Result};
use kube::{Api, Client, ResourceExt};
use npu_agent_api::listing::list_with_time;
use npu_agent_cluster::permit::slots::{Slots, selection};
use npu_agent_model::Program;

use super::evidence::Evidence;
use super::report::Finding;
use crate::config::Settings;

const CREATE: &str = "Give the chart the same evict-pods, reset-when-busy and evict-limit under \
                      `settings`, or apply deploy/eviction.yaml, which has three slots.";

pub fn are_needed(settings: &Settings) -> bool {
    settings.program == Program::Agent && settings.recovery().needs_permit()
}

pub async fn read(client: &Client, settings: &Settings) -> Result<Slots> {
    let set = &settings.evict_slots;
    let leases = Api::namespaced(client.clone(), &set.namespace);
    let (listed, now) = list_with_time(&leases, &selection(set)).await?;
    let now = now.context("the API server sent no Date header")?;
    Ok(Slots::new(listed, set, settings.evict_limit.0, now))
}

pub fn check(Evidence { settings, api, .. }: &Evidence) -> Finding {
    if !settings.recovery().needs_permit() {
        return Finding::skipped("needed only with evict-pods or reset-when-busy");
    }
    if !are_needed(settings) {
        return Finding::warn(
            crate::drop_in::NO_EVICTION,
            "Install the chart in place of the vendor's manifest.",
        );
    }
    let slots = match api.answered().and_then(|answers| answers.slots.as_ref()) {
        None => return Finding::skipped("the API server was not reached"),
        Some(Err(why)) => return Finding::fail(format!("cannot read the slots: {why}"), CREATE),
        Some(Ok(slots)) => slots,
    };
    let (set, limit) = (&settings.evict_slots, settings.evict_limit.0);
    let mut missing = set.names(limit);
    missing.retain(|name| slots.leases.iter().all(|lease| lease.name_any() != *name));
    if let Some(first) = missing.first() {
        let seen = format!(
            "{} of the {limit} Leases of evict-limit are missing, such as {}/{first}",
            missing.len(),
            set.namespace
        );
        return Finding::fail_or_warn(slots.leases.is_empty(), seen, CREATE);
    }
    let held = slots.leases.iter().filter_map(|lease| slots.holder(lease)).count();
    Finding::pass(format!("{held} of the {limit} slots of {set} are held"))
}
