//! A 950's `levelList`: its addresses in each layer of the network, from which Ascend Operator
//! builds a rank table.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::net::{IpAddr, Ipv4Addr};

use npu_hal::{Device, SuperPod};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::A950;
use super::node_metadata::BASE_INFO;
use npu_agent_model::Snapshot;

const FIELD: &str = "levelList";
/// The port number of an EID that stands for a group of ports.
const PORT_GROUP: u8 = 0x3F;
/// In place of a super pod's id or size.
const NOT_SET: u32 = u32::MAX;

#[derive(Clone, Copy, PartialEq)]
enum Form {
    Card,
    CardInFours,
    Server,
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

/// The methods read a server's or a pod's. Cards place the same fields elsewhere.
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

    fn at(self, die: u8, ports: &[u8], plane: u8) -> Address {
        Address {
            addr_type: "EID",
            addr: format!("{:032x}", u128::from_be_bytes(self.0)),
            ports: ports.iter().map(|port| format!("{die}/{port}")).collect(),
            plane_id: plane.to_string(),
        }
    }
}

/// Each has an EID, and the first one speaks for it.
struct Endpoints(Vec<Vec<Eid>>);

impl Endpoints {
    fn of(device: &Device) -> Self {
        let eid = |text: &String| Some(Eid(u128::from_str_radix(text, 16).ok()?.to_be_bytes()));
        let all = device.fabric.endpoints.iter().flatten();
        let all = all.map(|eids| eids.iter().filter_map(eid).collect::<Vec<_>>());
        Self(all.filter(|eids| !eids.is_empty()).collect())
    }

    /// The single ports of the highest function, leaving out one die.
    fn mesh(&self, not_die: u8) -> Vec<Address> {
        let fit = self.0.iter().filter(|it| !it[0].over_ethernet() && it[0].die() != not_die);
        let eids = fit.min_by_key(|it| Reverse(it[0].function())).into_iter().flatten();
        let single = eids.filter(|eid| eid.port() != PORT_GROUP);
        single.map(|eid| eid.at(eid.die(), &[eid.port()], eid.die())).collect()
    }

    /// The EIDs that stand for the port groups of one function on one die.
    fn groups(&self, function: u8, die: u8) -> impl Iterator<Item = Eid> {
        let chosen = self.0.iter().filter(move |it| {
            (it[0].function(), it[0].die(), it[0].over_ethernet()) == (function, die, false)
        });
        chosen.filter_map(|eids| eids.iter().rfind(|eid| eid.port() == PORT_GROUP).copied())
    }

    fn ethernet(&self) -> Option<Address> {
        const LINK_LOCAL: u8 = 0xFE;
        let mut eids = self.0.iter().filter(|it| it[0].over_ethernet()).flatten();
        let Eid(bytes) = eids.find(|Eid(bytes)| bytes[6] != LINK_LOCAL)?;
        Some(Address::ip(Ipv4Addr::new(bytes[6], bytes[12], bytes[13], bytes[14]).into(), "1/8"))
    }

    fn between_cards(&self, switch_ports: &[String]) -> Vec<Address> {
        let address = |&eid: &Eid| {
            let [.., function_high, function_low, _, _, _, _, _, _, flags, last] = eid.0;
            let function = u16::from_be_bytes([function_high, function_low]) >> 5 & 0x1F;
            let (to_a_card, die, port) = (flags & 8 == 0, flags >> 2 & 1, last >> 3 & 0xF);
            let plane = match last {
                1..=144 => (last - 1) / 9 % 2,
                181..=212 => (last - 181) / 2 % 2,
                _ => 0,
            };
            let mut address = eid.at(die, &[port], plane);
            let on_die = switch_ports.iter().filter(|it| it.starts_with(&format!("{die}/")));
            address.ports.extend(on_die.cloned());
            (function == 0 && to_a_card && port <= 8).then_some(address)
        };
        self.0.iter().flatten().filter_map(address).collect()
    }
}

/// The chip's `npuId` in the NIC mapping, if it needs a `levelList`.
pub fn place_in_node(device: &Device) -> Option<u32> {
    let chips = match device.identity.mainboard_id {
        Some(0x44) => 16,
        Some(0x46 | 0x48) => 4,
        _ => 8,
    };
    (device.identity.family == A950).then_some(device.physical.0 % chips)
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
    let wanted = (0, "PEER2NET", i64::from(device.physical.0));
    let edges = serde_json::from_str::<Topology>(topology)?.edge_list.into_iter();
    let own = edges.filter(|it| (it.net_layer, &*it.link_type, it.local_a) == wanted);
    let mut seen = std::collections::BTreeSet::new();
    Ok(own.flat_map(|it| it.local_a_ports).filter(|port| seen.insert(port.clone())).collect())
}

/// Absent where there is none, or the host's part is not known yet.
pub fn of(device: &Device, snapshot: &Snapshot, node_ip: &str) -> Option<Value> {
    let (link, place) = (snapshot.host_links.get(&device.id)?, place_in_node(device)?);
    let (form, endpoints) = (Form::of(device), Endpoints::of(device));
    let super_pod = device.super_pod.filter(|it| match form {
        Form::Pod => true,
        Form::Server => !matches!(it.kind, 3 | 4) && it.id != NOT_SET && it.size != NOT_SET,
        Form::Card | Form::CardInFours => false,
    });
    // In a pod, the two halves of a node are mirror images.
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
            endpoints.groups(3, 0).map(|eid| eid.at(0, &[1, 2, 3, 4, 5, 6, 7, 8], 0)).collect()
        }
        (Form::Pod, Some(0x03 | 0x07)) => {
            let wide = endpoints.groups(2, far_die).map(|eid| eid.at(far_die, &far_ports, 0));
            wide.chain(endpoints.groups(2, mesh_die).map(|eid| eid.at(mesh_die, &[1, 2], 1)))
                .collect()
        }
        _ => Vec::new(),
    };
    let node = super_pod.map_or(node_ip.to_owned(), |it| format!("{}_{}", it.id, it.server_index));
    let layers = [
        ("UB", node, in_node),
        ("UB", super_pod.map(|it| it.id.to_string()).unwrap_or_default(), in_super_pod),
        (
            "UBOE",
            "CLUSTER1".to_owned(),
            Vec::from_iter(endpoints.ethernet().filter(|_| form == Form::Server)),
        ),
        (
            "ROCE",
            "CLUSTER1".to_owned(),
            Vec::from_iter(link.address.map(|it| Address::ip(it, "d2h"))),
        ),
    ];
    let present = layers.into_iter().enumerate().filter(|(_, layer)| !layer.2.is_empty());
    let levels = present.map(|(level, (kind, instance, addresses))| {
        json!({"level": level, "info": {kind: {
            "net_layer": level,
            "net_instance_id": instance,
            "net_type": if level == 0 { "TOPO_FILE_DESC" } else { "CLOS" },
            "net_attr": "",
            "rank_addr_list": addresses,
        }}})
    });
    Some(Vec::from_iter(levels)).filter(|levels| !levels.is_empty()).map(Value::Array)
}

/// Whether a pod's configuration was written before some level's addresses were known.
pub fn lacking(configuration: &str, chips: &[&Device], snapshot: &Snapshot) -> bool {
    let levels = chips.iter().filter_map(|chip| of(chip, snapshot, "")?.as_array().map(Vec::len));
    configuration.matches("\"net_layer\"").count() < levels.sum()
}

/// Completes `baseDeviceInfos`, from which Volcano copies the lists into the pods that it places.
pub fn add_to(
    annotations: &mut BTreeMap<String, Option<String>>,
    snapshot: &Snapshot,
    node_ip: &str,
) {
    let chips = snapshot.chips.iter().map(|chip| &*chip.device);
    let chips: Vec<_> = chips.filter(|device| place_in_node(device).is_some()).collect();
    let Some(Some(text)) = annotations.get_mut(BASE_INFO).filter(|_| !chips.is_empty()) else {
        return;
    };
    let mut entries: BTreeMap<String, BTreeMap<String, Value>> =
        serde_json::from_str(text).unwrap_or_default();
    for device in chips {
        let entry =
            entries.get_mut(&device.id.0).filter(|_| snapshot.host_links.contains_key(&device.id));
        let Some(entry) = entry else { return drop(annotations.remove(BASE_INFO)) };
        // What was written before is better than a list without the chip's own addresses.
        if device.fabric.endpoints.is_some() || !entry.contains_key(FIELD) {
            entry.remove(FIELD);
            entry.extend(of(device, snapshot, node_ip).map(|list| (FIELD.to_owned(), list)));
        }
    }
    *text = json!(entries).to_string();
}

#[cfg(test)]
mod tests {
    use npu_hal::PhysicalId;

    use super::*;
    use npu_agent_model::HostLink;

    fn eid(die_and_port: &str, function: &str) -> String {
        format!("0000000000{die_and_port}{function}{:018}", 0)
    }

    fn chip(physical: u32, mainboard: u32, kind: u32) -> Device {
        let (mut device, mut pod) = (Device::default(), SuperPod::default());
        (pod.id, pod.server_index, pod.kind) = (3, 1, kind);
        (device.physical, device.super_pod) = (PhysicalId(physical), Some(pod));
        (device.identity.family, device.identity.mainboard_id) = (A950.into(), Some(mainboard));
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
            for it in info["rank_addr_list"].as_array().unwrap() {
                let (instance, address) = (&info["net_instance_id"], it["addr"].as_str().unwrap());
                let line = format!(
                    "{} {kind} {instance} {} {} {}",
                    level["level"],
                    address.trim_matches('0'),
                    it["ports"],
                    it["plane_id"]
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
        // Wanted; a port group; not to a card; another function.
        let eids = [0x429, 0x448, 0xC29, 0x20 << 64 | 0x429].map(|it: u128| format!("{it:032x}"));
        card.fabric.endpoints = Some(vec![eids.into()]);
        let topology = r#"{"edge_list": [
            {"net_layer": 0, "link_type": "PEER2NET", "local_a": 2, "local_a_ports": ["0/1", "1/2", "1/2"]},
            {"net_layer": 0, "link_type": "PEER2PEER", "local_a": 2, "local_a_ports": ["1/3"]},
            {"net_layer": 0, "link_type": "PEER2NET", "local_a": 3, "local_a_ports": ["1/4"]}]}"#;
        let link = HostLink { address: None, switch_ports: switch_ports(&card, topology).unwrap() };
        assert_eq!(lines(&card, link), ["0 UB node 429 [1/5,1/2] 0"]);
    }
}
