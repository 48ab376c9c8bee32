//! Reads what rank tables need from the host: its interfaces' addresses and the topology file.

use std::collections::BTreeMap;
use std::net::IpAddr;
use std::path::PathBuf;

use anyhow::Result;
use npu_agent_engine::{BlockingWorker, EngineHandle, NodeReader, ProblemKind, text_file};
use npu_agent_mindcluster::level_list::{self, place_in_node};
use npu_agent_model::{HostLink, HostLinks, Input, Policy, Snapshot};
use npu_hal::{Device, Host};
use tokio::time::timeout;

use super::host_addresses;
use crate::config::DriverConfig;

#[derive(Debug, thiserror::Error)]
enum TopologyError {
    #[error("{}: {why}", path.display())]
    Unreadable { path: PathBuf, why: String },
    #[error("{}: {error}", path.display())]
    Malformed { path: PathBuf, error: serde_json::Error },
}

pub async fn watch(
    config: &DriverConfig,
    engine: &EngineHandle,
    reader: &NodeReader,
) -> Result<()> {
    let host_files = BlockingWorker::default();
    let problem = engine.problems.reporter(ProblemKind::HostLinks);
    let read_interval = config.timing.intervals().host_links_read;
    let mut snapshots = reader.snapshot.clone();
    let mut links = HostLinks::new();
    let mut addresses: BTreeMap<String, IpAddr> = BTreeMap::new();
    loop {
        // The host is read as soon as a new chip needs it, and regularly while any chip does.
        let new_chip = snapshots.wait_for(|snapshot| has_new_chip(snapshot, &links));
        if links.is_empty() {
            new_chip.await?;
        } else if let Ok(found) = timeout(read_interval, new_chip).await {
            found?;
        }

        let mut address_error = None;
        match host_addresses::read(&config.host_root).await {
            Ok(current) => addresses = current,
            // The previous addresses stay in use.
            Err(error) => address_error = Some(format!("{error:#}")),
        }
        let snapshot = reader.current();
        let policy = reader.policy.borrow().clone();
        let host = Host::new(&config.host_root);
        let known = addresses.clone();
        let read = move || read_links(&snapshot, &policy, &known, &host);
        let report =
            |why: String| problem.report(Some(format!("rank tables may be incomplete: {why}")));
        let (current, topology_error) =
            host_files.run_to_end(read, |late| report(late.to_string())).await?;
        links = current;
        match topology_error.map(|error| error.to_string()).or(address_error) {
            // Once no chip needs a link, nothing is read again, so a problem would stay for ever.
            Some(why) if !links.is_empty() => report(why),
            _ => problem.report(None),
        }
        engine.send([Input::HostLinks(links.clone())]).await;
    }
}

/// Also returns the last error, if a topology file cannot be read. This may block.
fn read_links(
    snapshot: &Snapshot,
    policy: &Policy,
    addresses: &BTreeMap<String, IpAddr>,
    host: &Host,
) -> (HostLinks, Option<TopologyError>) {
    let mut links = HostLinks::new();
    let mut last_error = None;
    for chip in &snapshot.chips {
        let Some(place) = place_in_node(&chip.device) else { continue };
        let mut interfaces = policy.interfaces.get(&place).into_iter().flatten();
        let address = interfaces.find_map(|name| addresses.get(name).copied());
        let switch_ports = switch_ports(&chip.device, host).unwrap_or_else(|error| {
            last_error = Some(error);
            Vec::new()
        });
        links.insert(chip.device.id.clone(), HostLink { address, switch_ports });
    }
    (links, last_error)
}

/// Whether a chip needs a host link and is not in `links` yet.
fn has_new_chip(snapshot: &Snapshot, links: &HostLinks) -> bool {
    let mut devices = snapshot.chips.iter().map(|chip| &chip.device);
    devices.any(|device| place_in_node(device).is_some() && !links.contains_key(&device.id))
}

fn switch_ports(device: &Device, host: &Host) -> Result<Vec<String>, TopologyError> {
    let Some(path) = level_list::topology_file(device).and_then(|file| host.locate(file)) else {
        return Ok(Vec::new());
    };
    let text = match text_file::read(&path) {
        Ok(text) => text.unwrap_or_default(),
        Err(error) => return Err(TopologyError::Unreadable { path, why: error.to_string() }),
    };
    level_list::switch_ports(device, &text)
        .map_err(|error| TopologyError::Malformed { path, error })
}
