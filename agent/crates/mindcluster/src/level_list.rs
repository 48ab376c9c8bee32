//! A 950's `levelList`: its addresses in each layer of the network, from which Ascend Operator
//! builds a rank table.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, Ipv4Addr};

use npu_agent_model::{HostLink, Snapshot};
use npu_hal::{Device, SuperPod};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use crate::node_metadata::BASE_INFO;
use crate::product::is_950;

const FIELD: &str = "levelList";
/// The port number of an EID that stands for a group of ports.
const PORT_GROUP: u8 = 0x3F;
/// The driver's value for a super pod's id or size that is not set.
const NOT_SET: u32 = u32::MAX;

/// The kind of machine that a chip is built into.
#[derive(Clone, Copy, PartialEq)]
enum Form {
    Card,
    /// A card that is linked to others in a group of four.
    CardInFours,
    Server,
    /// A node of a super pod that has racks.
    Pod,
}

impl Form {
    fn of(device: &Device) -> Self {
        match (device.identity.board_id, device.identity.mainboard_id, device.super_pod) {
            (Some(0x1A..=0x1C), Some(0x68), _) => Self::Card,
            (Some(0x1A..=0x1C), Some(0x6C), _) => Self::CardInFours,
            (.., Some(SuperPod { kind: 1 | 2, .. })) => Self::Pod,
            _ => Self::Server,
        }
    }
}

#[derive(Serialize)]
struct Address {
    addr_type: &'static str,
    addr: String,
    ports: Vec<String>,
    plane_id: String,
}

impl Address {
    fn ip(address: IpAddr, port: &str) -> Self {
        Self {
            addr_type: if address.is_ipv4() { "IPV4" } else { "IPV6" },
            addr: address.to_string(),
            ports: vec![port.to_owned()],
            plane_id: "CLUSTER".to_owned(),
        }
    }
}

/// An endpoint id in the UB fabric. The methods decode the layout of [`Form::Server`] and
/// [`Form::Pod`]. On cards the same fields are at other offsets.
#[derive(Clone, Copy)]
struct Eid([u8; 16]);

impl Eid {
    fn die(self) -> u8 {
        self.0[5] >> 6
    }

    fn port(self) -> u8 {
        self.0[5] & 0x3F
    }

    fn function(self) -> u8 {
        self.0[6] & 0x7F
    }

    fn over_ethernet(self) -> bool {
        self.0[7] & 0xC0 == 0xC0
    }

    fn address(self, die: u8, ports: &[u8], plane: u8) -> Address {
        Address {
            addr_type: "EID",
            addr: format!("{:032x}", u128::from_be_bytes(self.0)),
            ports: ports.iter().map(|port| format!("{die}/{port}")).collect(),
            plane_id: plane.to_string(),
        }
    }
}

/// One of a chip's endpoints in the fabric.
struct Endpoint {
    /// The first of `eids`. It gives the die, function and transport of the whole endpoint.
    first: Eid,
    eids: Vec<Eid>,
}

struct Endpoints(Vec<Endpoint>);

impl Endpoints {
    /// Leaves out the endpoints without a valid EID.
    fn of(device: &Device) -> Self {
        let parse = |text: &String| Some(Eid(u128::from_str_radix(text, 16).ok()?.to_be_bytes()));
        let mut endpoints = Vec::new();
        for texts in device.fabric.endpoints.iter().flatten() {
            let eids: Vec<_> = texts.iter().filter_map(parse).collect();
            if let Some(&first) = eids.first() {
                endpoints.push(Endpoint { first, eids });
            }
        }
        Self(endpoints)
    }

    /// The addresses in the node's mesh: the single ports of the endpoint with the highest function,
    /// among those that are not on `excluded_die`.
    fn mesh(&self, excluded_die: u8) -> Vec<Address> {
        let candidates = self.0.iter().filter(|endpoint| {
            !endpoint.first.over_ethernet() && endpoint.first.die() != excluded_die
        });
        // Of equals this takes the first, where `max_by_key` would take the last.
        let highest = candidates.min_by_key(|endpoint| Reverse(endpoint.first.function()));
        let Some(endpoint) = highest else { return Vec::new() };
        let single_ports = endpoint.eids.iter().filter(|eid| eid.port() != PORT_GROUP);
        single_ports.map(|eid| eid.address(eid.die(), &[eid.port()], eid.die())).collect()
    }

    /// The addresses of the port groups of one function on one die. Their EIDs do not say which
    /// ports are in the group, so the caller does.
    fn port_groups(&self, function: u8, die: u8, ports: &[u8], plane: u8) -> Vec<Address> {
        let mut addresses = Vec::new();
        for Endpoint { first, eids } in &self.0 {
            if first.function() == function
                && first.die() == die
                && !first.over_ethernet()
                && let Some(group) = eids.iter().rfind(|eid| eid.port() == PORT_GROUP)
            {
                addresses.push(group.address(die, ports, plane));
            }
        }
        addresses
    }

    /// The IPv4 address for UB over Ethernet, which is embedded in an EID.
    fn ethernet(&self) -> Option<Address> {
        const LINK_LOCAL: u8 = 0xFE;
        let endpoints = self.0.iter().filter(|endpoint| endpoint.first.over_ethernet());
        let mut eids = endpoints.flat_map(|endpoint| &endpoint.eids);
        let Eid(bytes) = eids.find(|Eid(bytes)| bytes[6] != LINK_LOCAL)?;
        Some(Address::ip(Ipv4Addr::new(bytes[6], bytes[12], bytes[13], bytes[14]).into(), "1/8"))
    }

    /// The addresses of a card's ports to other cards. Each also lists its die's `switch_ports`.
    fn between_cards(&self, switch_ports: &[String]) -> Vec<Address> {
        let mut addresses = Vec::new();
        for eid in self.0.iter().flat_map(|endpoint| &endpoint.eids) {
            let [.., function_high, function_low, _, _, _, _, _, _, flags, last] = eid.0;
            let function = (u16::from_be_bytes([function_high, function_low]) >> 5) & 0x1F;
            let leads_to_a_card = flags & 8 == 0;
            let die = (flags >> 2) & 1;
            let port = (last >> 3) & 0xF;
            if function != 0 || !leads_to_a_card || port > 8 {
                continue;
            }
            let plane = match last {
                1..=144 => (last - 1) / 9 % 2,
                181..=212 => (last - 181) / 2 % 2,
                _ => 0,
            };
            let mut address = eid.address(die, &[port], plane);
            let on_die = switch_ports.iter().filter(|port| port.starts_with(&format!("{die}/")));
            address.ports.extend(on_die.cloned());
            addresses.push(address);
        }
        addresses
    }
}

/// The chip's index in its node, which is its `npuId` in the NIC mapping. `None` for a chip that has
/// no `levelList`.
pub fn place_in_node(device: &Device) -> Option<u32> {
    let chips = match device.identity.mainboard_id {
        Some(0x44) => 16,
        Some(0x46 | 0x48) => 4,
        _ => 8,
    };
    is_950(device).then_some(device.physical.0 % chips)
}

/// The interfaces that the vendor's image gives each chip, best first.
pub fn default_interfaces() -> BTreeMap<u32, Vec<String>> {
    let by_chip = [
        ["0f0", "0f2", "1f0"],
        ["1f0", "1f2", "0f0"],
        ["0f1", "0f3", "1f1"],
        ["1f1", "1f3", "0f1"],
        ["0f2", "0f0", "1f2"],
        ["1f2", "1f0", "0f2"],
        ["0f3", "0f1", "1f3"],
        ["1f3", "0f1", "0f3"],
    ];
    (0..).zip(by_chip.map(|names| names.map(|name| format!("ens{name}")).into())).collect()
}

/// The file on the host that [`switch_ports`] needs for this chip, if any.
pub fn topology_file(device: &Device) -> Option<&String> {
    device.access.env.get("HCCL_TOPO_FILE_PATH").filter(|_| Form::of(device) == Form::CardInFours)
}

/// The card's ports to a switch, read from the text of its [`topology_file`].
pub fn switch_ports(device: &Device, topology: &str) -> Result<Vec<String>, serde_json::Error> {
    #[derive(Default, Deserialize)]
    #[serde(default)]
    struct Edge {
        net_layer: i64,
        link_type: String,
        local_a: i64,
        local_a_ports: Vec<String>,
    }
    #[derive(Deserialize)]
    struct Topology {
        edge_list: Vec<Edge>,
    }
    let mut seen = BTreeSet::new();
    let mut ports = Vec::new();
    for edge in serde_json::from_str::<Topology>(topology)?.edge_list {
        let is_own = edge.local_a == i64::from(device.physical.0);
        if is_own && edge.net_layer == 0 && edge.link_type == "PEER2NET" {
            ports.extend(edge.local_a_ports.into_iter().filter(|port| seen.insert(port.clone())));
        }
    }
    Ok(ports)
}

/// A chip's addresses in one layer of the network.
struct Layer {
    kind: &'static str,
    /// Names the network of this layer that the chip is in.
    instance: String,
    addresses: Vec<Address>,
}

/// The four layers, innermost first: the node, the super pod, UB over Ethernet, and RoCE.
fn layers(device: &Device, place: u32, link: &HostLink, node_ip: &str) -> [Layer; 4] {
    let form = Form::of(device);
    let endpoints = Endpoints::of(device);
    let super_pod = device.super_pod.filter(|pod| match form {
        Form::Pod => true,
        Form::Server => !matches!(pod.kind, 3 | 4) && pod.id != NOT_SET && pod.size != NOT_SET,
        Form::Card | Form::CardInFours => false,
    });
    // In `Form::Pod`, one die of a chip is wired to the node's mesh. Which one differs between the
    // two halves of the node.
    let (mesh_die, far_die, far_ports) =
        if place < 4 { (0, 1, [0, 1, 2, 3, 5, 6]) } else { (1, 0, [0, 1, 2, 3, 4, 5]) };
    let in_node = match form {
        Form::Card => Vec::new(),
        Form::CardInFours => endpoints.between_cards(&link.switch_ports),
        Form::Server => endpoints.mesh(0),
        Form::Pod => endpoints.mesh(far_die),
    };
    let in_super_pod = match (form, device.identity.mainboard_id) {
        (Form::Server, Some(0x25 | 0x27)) if super_pod.is_some() => {
            endpoints.port_groups(3, 0, &[1, 2, 3, 4, 5, 6, 7, 8], 0)
        }
        (Form::Pod, Some(0x03 | 0x07)) => {
            let mut addresses = endpoints.port_groups(2, far_die, &far_ports, 0);
            addresses.extend(endpoints.port_groups(2, mesh_die, &[1, 2], 1));
            addresses
        }
        _ => Vec::new(),
    };
    let over_ethernet = if form == Form::Server { endpoints.ethernet() } else { None };
    let over_roce = link.address.map(|address| Address::ip(address, "d2h"));
    let (node_id, super_pod_id) = match super_pod {
        Some(pod) => (format!("{}_{}", pod.id, pod.server_index), pod.id.to_string()),
        None => (node_ip.to_owned(), String::new()),
    };
    let cluster_id = || "CLUSTER1".to_owned();
    [
        Layer { kind: "UB", instance: node_id, addresses: in_node },
        Layer { kind: "UB", instance: super_pod_id, addresses: in_super_pod },
        Layer { kind: "UBOE", instance: cluster_id(), addresses: Vec::from_iter(over_ethernet) },
        Layer { kind: "ROCE", instance: cluster_id(), addresses: Vec::from_iter(over_roce) },
    ]
}

/// The chip's `levelList`. `None` if it has none, or if its link to the host is not known yet.
pub fn of(device: &Device, snapshot: &Snapshot, node_ip: &str) -> Option<Value> {
    let link = snapshot.host_links.get(&device.id)?;
    let layers = layers(device, place_in_node(device)?, link, node_ip);
    let mut levels = Vec::new();
    for (level, Layer { kind, instance, addresses }) in layers.into_iter().enumerate() {
        if addresses.is_empty() {
            continue;
        }
        levels.push(json!({"level": level, "info": {kind: {
            "net_layer": level,
            "net_instance_id": instance,
            "net_type": if level == 0 { "TOPO_FILE_DESC" } else { "CLOS" },
            "net_attr": "",
            "rank_addr_list": addresses,
        }}}));
    }
    if levels.is_empty() { None } else { Some(Value::Array(levels)) }
}

/// Whether a pod's configuration was written before some level's addresses were known.
pub fn lacks_levels(configuration: &str, chips: &[&Device], snapshot: &Snapshot) -> bool {
    let known = chips.iter().filter_map(|chip| of(chip, snapshot, "")?.as_array().map(Vec::len));
    configuration.matches("\"net_layer\"").count() < known.sum()
}

/// Adds each chip's list to `baseDeviceInfos`, from which Volcano copies it into the pods that it
/// places. While a chip's list cannot be built yet, that annotation is taken out of `annotations`.
pub fn add_to(
    annotations: &mut BTreeMap<String, Option<String>>,
    snapshot: &Snapshot,
    node_ip: &str,
) {
    let devices = snapshot.chips.iter().map(|chip| &*chip.device);
    let devices: Vec<_> = devices.filter(|device| place_in_node(device).is_some()).collect();
    if devices.is_empty() {
        return;
    }
    let Some(Some(text)) = annotations.get_mut(BASE_INFO) else { return };
    let mut entries: BTreeMap<String, BTreeMap<String, Value>> =
        serde_json::from_str(text).unwrap_or_default();
    for device in devices {
        let entry = match entries.get_mut(&device.id.0) {
            Some(entry) if snapshot.host_links.contains_key(&device.id) => entry,
            _ => {
                annotations.remove(BASE_INFO);
                return;
            }
        };
        // An earlier list is better than one that is built without the chip's endpoints.
        if device.fabric.endpoints.is_none() && entry.contains_key(FIELD) {
            continue;
        }
        entry.remove(FIELD);
        if let Some(list) = of(device, snapshot, node_ip) {
            entry.insert(FIELD.to_owned(), list);
        }
    }
    *text = json!(entries).to_string();
}

#[cfg(test)]
mod tests {
    use npu_hal::PhysicalId;

    use super::*;
    use crate::product::A950;

    fn eid(die_and_port: &str, function: &str) -> String {
        format!("0000000000{die_and_port}{function}{:018}", 0)
    }

    fn chip(physical: u32, mainboard: u32, kind: u32) -> Device {
        let mut pod = SuperPod::default();
        pod.id = 3;
        pod.server_index = 1;
        pod.kind = kind;
        let mut device = Device::default();
        device.physical = PhysicalId(physical);
        device.super_pod = Some(pod);
        device.identity.family = A950.into();
        device.identity.mainboard_id = Some(mainboard);
        device.fabric.endpoints = Some(vec![
            vec![],
            vec![eid("3f", "02")],
            vec![eid("7f", "02")],
            vec![eid("3f", "03")],
            vec![eid("03", "05"), eid("3f", "05")],
            vec![eid("46", "05"), eid("47", "05")],
            vec![
                "000000000048fec00000000000020900".into(),
                "000000000048c0c00000000000020100".into(),
            ],
        ]);
        device
    }

    /// A line for each address: level, kind, instance, address, ports and plane.
    fn lines(device: &Device, link: HostLink) -> Vec<String> {
        let snapshot =
            Snapshot { host_links: [(device.id.clone(), link)].into(), ..Snapshot::default() };
        let mut lines = Vec::new();
        for level in of(device, &snapshot, "node").unwrap().as_array().unwrap() {
            let (kind, info) = level["info"].as_object().unwrap().iter().next().unwrap();
            for entry in info["rank_addr_list"].as_array().unwrap() {
                let instance = &info["net_instance_id"];
                let address = entry["addr"].as_str().unwrap();
                let line = format!(
                    "{} {kind} {instance} {} {} {}",
                    level["level"],
                    address.trim_matches('0'),
                    entry["ports"],
                    entry["plane_id"]
                );
                lines.push(line.replace('"', ""));
            }
        }
        lines
    }

    #[test]
    fn the_halves_of_a_pods_node_use_opposite_dies() {
        assert_eq!(
            lines(&chip(11, 0x03, 1), HostLink::default()),
            [
                "0 UB 3_1 305 [0/3] 0",
                "1 UB 3 7f02 [1/0,1/1,1/2,1/3,1/5,1/6] 0",
                "1 UB 3 3f02 [0/1,0/2] 1"
            ]
        );
        assert_eq!(
            lines(&chip(12, 0x07, 2), HostLink::default()),
            [
                "0 UB 3_1 4605 [1/6] 1",
                "0 UB 3_1 4705 [1/7] 1",
                "1 UB 3 3f02 [0/0,0/1,0/2,0/3,0/4,0/5] 0",
                "1 UB 3 7f02 [1/1,1/2] 1"
            ]
        );
    }

    #[test]
    fn a_server_has_a_second_level_only_in_a_super_pod() {
        let link = || HostLink { address: "2001:db8::1".parse().ok(), ..HostLink::default() };
        let outer = [
            "2 UBOE CLUSTER1 192.0.2.1 [1/8] CLUSTER",
            "3 ROCE CLUSTER1 2001:db8::1 [d2h] CLUSTER",
        ];
        let mut server = chip(0, 0x25, 0);
        let joined = lines(&server, link());
        assert_eq!(
            joined[1..3],
            ["0 UB 3_1 4705 [1/7] 1", "1 UB 3 3f03 [0/1,0/2,0/3,0/4,0/5,0/6,0/7,0/8] 0"]
        );
        assert_eq!(joined[3..], outer);
        server.super_pod.as_mut().unwrap().size = NOT_SET;
        assert_eq!(lines(&server, link())[1..], ["0 UB node 4705 [1/7] 1", outer[0], outer[1]]);
    }

    #[test]
    fn a_card_lists_its_ports_to_other_cards_with_those_of_the_topology_file() {
        let mut card = chip(2, 0x6C, 0);
        card.identity.board_id = Some(0x1A);
        // Only the first is listed. The others are a port group, a port that does not lead to a
        // card, and a port of another function.
        let eids = [0x429, 0x448, 0xC29, 0x20 << 64 | 0x429].map(|eid: u128| format!("{eid:032x}"));
        card.fabric.endpoints = Some(vec![eids.into()]);
        let topology = r#"{"edge_list": [
            {"net_layer": 0, "link_type": "PEER2NET", "local_a": 2, "local_a_ports": ["0/1", "1/2", "1/2"]},
            {"net_layer": 0, "link_type": "PEER2PEER", "local_a": 2, "local_a_ports": ["1/3"]},
            {"net_layer": 0, "link_type": "PEER2NET", "local_a": 3, "local_a_ports": ["1/4"]}]}"#;
        let link = HostLink { address: None, switch_ports: switch_ports(&card, topology).unwrap() };
        assert_eq!(lines(&card, link), ["0 UB node 429 [1/5,1/2] 0"]);
    }
}
