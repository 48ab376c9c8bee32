//! Keeps current what rank tables need of the host: its interfaces and the topology file.

use std::collections::BTreeMap;

use anyhow::Result;
use npu_hal::{Device, Host};
use tokio::time::timeout;

use super::host_addresses;
use crate::config::Settings;
use npu_agent_model::{HostLink, HostLinks, Input, Snapshot};
use npu_agent_engine::EngineHandle;
use npu_agent_mindcluster::level_list::{self, place_in_node};
use npu_agent_engine::text_file;
use npu_agent_engine::{ProblemKind, NodeReader};

const POLLS_PER_LOOK: u32 = 10;

fn switch_ports(device: &Device, host: &Host) -> Result<Vec<String>, String> {
    let Some(path) = level_list::topology_file(device).and_then(|file| host.locate(file)) else {
        return Ok(Vec::new());
    };
    let ports = text_file::read(&path).and_then(|text| {
        level_list::switch_ports(device, &text.unwrap_or_default()).map_err(|it| it.to_string())
    });
    ports.map_err(|why| format!("{}: {why}", path.display()))
}

pub async fn watch(settings: &Settings, engine: &EngineHandle, reader: &NodeReader) -> Result<()> {
    let (host, mut snapshots) = (Host::new(&settings.host_root), reader.snapshot.clone());
    let (mut links, mut addresses) = (HostLinks::new(), BTreeMap::new());
    loop {
        let unseen = |snapshot: &Snapshot| {
            let mut devices = snapshot.chips.iter().map(|chip| &chip.device);
            devices.any(|it| place_in_node(it).is_some() && !links.contains_key(&it.id))
        };
        let news = async { snapshots.wait_for(|it| unseen(it)).await.map(drop) };
        match links.is_empty() {
            true => news.await?,
            false => {
                timeout(settings.poll_interval * POLLS_PER_LOOK, news).await.unwrap_or(Ok(()))?
            }
        }
        let read = host_addresses::read(&settings.host_root).await;
        let mut problem = read.map(|now| addresses = now).err().map(|error| format!("{error:#}"));
        let (snapshot, policy) = (reader.current(), reader.policy.borrow().clone());
        let link = |device: &Device| {
            let mut names = policy.interfaces.get(&place_in_node(device)?).into_iter().flatten();
            let address = names.find_map(|name| addresses.get(name).copied());
            let switch_ports = switch_ports(device, &host).map_err(|why| problem = Some(why));
            Some((
                device.id.clone(),
                HostLink { address, switch_ports: switch_ports.unwrap_or_default() },
            ))
        };
        links = snapshot.chips.iter().map(|chip| &*chip.device).filter_map(link).collect();
        reader.notice(
            ProblemKind::HostLinks,
            problem.map(|why| format!("rank tables may be incomplete: {why}")),
        );
        engine.send([Input::HostLinks(links.clone())]).await;
    }
}
