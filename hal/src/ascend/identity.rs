//! What a chip says about itself, and the [`Device`] that follows from it.

use std::net::IpAddr;

use super::binding::{Address, Dcmi, Generation, text};
use super::fabric::{self, Endpoints};
use super::family::{Board, Family, Sharing, classify};
use super::installation::Installation;
use super::network;
use super::options::product_kind;
use crate::{
    Device, DeviceId, Error, ErrorKind, Host, Identity, Memory, Modes, PhysicalId, Port, SuperPod,
};

/// A 950 server's topology file, by its super pod type.
const TOPOLOGY_FILES: [&str; 5] = ["850_1", "950_1", "950_2", "850_2", "850_3"];

#[derive(Clone)]
pub struct Facts {
    identity: Identity,
    super_pod: Option<SuperPod>,
    endpoints: Endpoints,
    pub port: Port,
    numa_node: Option<u32>,
    /// Whether the host is in single-die mode. `None` if the driver has no such mode.
    single_die: Option<bool>,
    /// The prefix of the chip's id, and its resource name, under mixed insert.
    product_kind: Option<&'static str>,
}

/// Queries a fact unless it is already known. Errors are ignored, because a chip can work without
/// any of these facts.
fn ask_if_missing<T>(fact: &mut Option<T>, ask: impl FnOnce() -> Result<T, Error>) {
    if fact.is_none() {
        *fact = ask().ok();
    }
}

impl Facts {
    /// Reads the chip's name and model. This is the only query that must succeed.
    pub fn begin(dcmi: &Dcmi, at: Address) -> Result<Self, Error> {
        let info = dcmi.chip_info(at)?;
        let name = text(&info.chip_name);
        if name.is_empty() {
            return Err(Error::new(ErrorKind::Failed, "chip info", "the chip has no name"));
        }
        let identity = Identity {
            model: format!("{name}-{}-{}", text(&info.chip_type), text(&info.chip_ver)),
            name,
            cores: (info.aicore_cnt > 0).then_some(info.aicore_cnt),
            ..Identity::default()
        };
        Ok(Self {
            identity,
            super_pod: None,
            endpoints: None,
            port: Port::default(),
            numa_node: None,
            single_die: None,
            product_kind: None,
        })
    }

    pub fn complete(&mut self, dcmi: &Dcmi, at: Address, physical: PhysicalId, host: &Host) {
        ask_if_missing(&mut self.identity.board_id, || dcmi.board_id(at));
        ask_if_missing(&mut self.identity.mainboard_id, || dcmi.mainboard_id(at));
        ask_if_missing(&mut self.super_pod, || {
            dcmi.super_pod(at).map(|info| SuperPod {
                id: info.super_pod_id,
                size: info.super_pod_size,
                server_index: info.server_index,
                rack: info.chassis_id,
                kind: info.super_pod_type,
                chip: info.sdid,
            })
        });
        fabric::refresh(&mut self.endpoints, dcmi, at);
        match dcmi.port_address(at) {
            Ok(address) => {
                self.port.address = Some(address).filter(|address| !address.is_unspecified())
            }
            Err(error) if error.kind == ErrorKind::Unsupported => self.port.address = None,
            Err(_) => {}
        }
        self.port.configured = self
            .port
            .address
            .filter(IpAddr::is_ipv4)
            .and_then(|_| network::configured_address(host, physical));
        let family = self.classify(dcmi.generation).0;
        if family.paired_dies {
            self.single_die = match dcmi.single_die() {
                Err(error) if error.kind == ErrorKind::Unsupported => None,
                answer => answer.ok().or(self.single_die).or(Some(false)),
            };
        }
        let identity = &mut self.identity;
        if family.memories.first() == Some(&Memory::Ddr) {
            ask_if_missing(&mut identity.ddr_mib, || Ok(dcmi.ddr(at)?.size_mb));
        }
        ask_if_missing(&mut identity.hbm_mib, || Ok(dcmi.hbm(at)?.size_mb));
        ask_if_missing(&mut identity.splittable_cores, || {
            match (dcmi.splittable_cores(at), identity.cores) {
                (Err(error), _) if error.kind == ErrorKind::Unsupported => Ok(0),
                (Err(error), Some(cores)) if error.kind == ErrorKind::Denied => Ok(cores),
                (answer, _) => answer,
            }
        });
        ask_if_missing(&mut identity.uuid, || {
            Ok(dcmi.die_id(at)?.words.map(|word| format!("{word:08X}")).join("-"))
        });
        ask_if_missing(&mut identity.pci_address, || dcmi.pci_address(at));
        // Read from sysfs. The driver's affinity call reads the same file, but turns "none" into
        // node 0.
        self.numa_node = identity.pci_address.as_deref().and_then(|pci| host.numa_node(pci));
    }

    /// Under mixed insert the product is part of a chip's id, so it cannot wait for `ask_card`.
    pub fn name_by_product(&mut self, dcmi: &Dcmi, at: Address) -> Result<(), Error> {
        if self.identity.product.is_none() {
            self.identity.product = match dcmi.product(at) {
                Err(error) if error.kind == ErrorKind::Unsupported => None,
                answer => Some(answer?),
            };
        }
        self.product_kind = self.identity.product.as_deref().and_then(product_kind);
        Ok(())
    }

    /// Reads the serial number and product. These calls may go through the card's MCU, which can be
    /// stuck while its chips work.
    pub fn ask_card(&mut self, dcmi: &Dcmi, at: Address) {
        ask_if_missing(&mut self.identity.serial_number, || dcmi.serial_number(at));
        ask_if_missing(&mut self.identity.product, || dcmi.product(at));
    }

    pub fn ask_firmware(&mut self, ask: impl FnOnce() -> Option<String>) {
        if self.identity.firmware_version.is_none() {
            self.identity.firmware_version = ask();
        }
    }

    /// A copy with only the facts that also hold for the other chips in the server.
    pub fn shared(&self) -> Self {
        let identity = Identity {
            uuid: None,
            serial_number: None,
            firmware_version: None,
            pci_address: None,
            ..self.identity.clone()
        };
        Self {
            identity,
            numa_node: None,
            super_pod: None,
            endpoints: None,
            port: Port::default(),
            ..*self
        }
    }

    pub fn pci_address(&self) -> Option<String> {
        self.identity.pci_address.clone()
    }

    pub fn mainboard_id(&self) -> Option<u32> {
        self.identity.mainboard_id
    }

    pub fn classify(&self, generation: Generation) -> (&'static Family, Option<&'static Board>) {
        classify(
            generation,
            &self.identity.name,
            self.identity.board_id,
            self.identity.mainboard_id,
        )
    }

    pub fn device(
        &self,
        generation: Generation,
        at: Option<Address>,
        physical: PhysicalId,
        node_number: u32,
        installation: &Installation,
    ) -> Device {
        let (family, board) = self.classify(generation);
        let card = at.and_then(|at| at.card);
        let topology = board
            .and_then(|board| board.topology_file)
            .or_else(|| TOPOLOGY_FILES.get(self.super_pod?.kind as usize).copied())
            .filter(|_| generation == Generation::Flat);
        let kind = self.product_kind.unwrap_or(family.kind);
        let templates = family.splitting.templates(&self.identity);
        let modes = Modes {
            shares: family.sharing == Sharing::Freely,
            soft_shares: family.sharing == Sharing::ByQuota,
            dynamic_partitions: !templates.is_empty() && board.is_none_or(Board::splits_on_demand),
            named_by_product: self.product_kind.is_some(),
            single_die: self.single_die.is_some(),
            tied_to_group: family.paired_dies && self.single_die != Some(true),
        };
        Device {
            backend: crate::BackendKind::Ascend,
            node_labels: Default::default(),
            id: DeviceId(format!("{kind}-{physical}")),
            resource: format!("huawei.com/{kind}"),
            physical,
            logical: at.map(|at| at.logical),
            card,
            identity: Identity {
                family: family.name.to_owned(),
                board: board.map(|board| board.name.to_owned()),
                ..self.identity.clone()
            },
            numa_node: self.numa_node,
            card_power: family.card_power,
            main_memory: family.memories.first().copied(),
            wiring: board.and_then(|board| board.wiring(physical, card)),
            reset: board.and_then(|board| board.reset_plan(physical, card)),
            reset_group_size: board.and_then(Board::reset_group_size),
            port: self.port,
            super_pod: self.super_pod,
            fabric: fabric::describe(family, &self.endpoints),
            access: installation.access(generation, node_number, topology),
            templates,
            partition_numbers: family.splitting.numbers(physical),
            modes,
        }
    }
}
