//! The ports of a 950, of which each I/O die has several.

#[cfg(test)]
pub mod fuzz;

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Mutex;

use super::binding::{Address, Dcmi};
use super::degradation::{Call, OptionalCalls};
use super::hccn_tool::{Tool, bandwidth, field, link_up, number, rows, value};
use super::mutex::lock;
use super::optics;
use crate::{ErrorKind, Group, LogicalId, Quantity};

const MAX_PORTS: usize = 64;
/// Asks for the shortest bandwidth measurement. The default takes a second for each port.
const BRIEFLY: &str = "-time 100";
/// The mainboards whose Ethernet ports are in use.
const WITH_UBOE: [u32; 3] = [0x23, 0x25, 0x27];
/// How many of [`COUNTERS`] apply to every port. The rest apply only to Ethernet ports.
const COMMON_COUNTERS: usize = 40;

/// The names that `hccn_tool` gives the counters, in the order of the driver's struct.
#[rustfmt::skip]
const COUNTERS: [&str; 48] = [
    "ub_ipv4_pkt_cnt_rx", "ub_ipv6_pkt_cnt_rx", "unic_ipv4_pkt_cnt_rx", "unic_ipv6_pkt_cnt_rx",
    "ub_compact_pkt_cnt_rx", "ub_umoc_ctph_cnt_rx", "ub_umoc_ntph_cnt_rx", "ub_mem_pkt_cnt_rx",
    "unknown_pkt_cnt_rx", "drop_ind_cnt_rx", "err_ind_cnt_rx", "to_host_pkt_cnt_rx",
    "to_imp_pkt_cnt_rx", "to_mar_pkt_cnt_rx", "to_link_pkt_cnt_rx", "to_noc_pkt_cnt_rx",
    "route_err_cnt_rx", "out_err_cnt_rx", "length_err_cnt_rx", "rx_busi_flit_num",
    "rx_send_ack_flit", "ub_ipv4_pkt_cnt_tx", "ub_ipv6_pkt_cnt_tx", "unic_ipv4_pkt_cnt_tx",
    "unic_ipv6_pkt_cnt_tx", "ub_compact_pkt_cnt_tx", "ub_umoc_ctph_cnt_tx", "ub_umoc_ntph_cnt_tx",
    "ub_mem_pkt_cnt_tx", "unknown_pkt_cnt_tx", "drop_ind_cnt_tx", "err_ind_cnt_tx",
    "lpbk_ind_cnt_tx", "out_err_cnt_tx", "length_err_cnt_tx", "tx_busi_flit_num",
    "tx_recv_ack_flit", "retry_req_sum", "retry_ack_sum", "crc_error_sum", "core_mib_rxpausepkts",
    "core_mib_txpausepkts", "core_mib_rxpfcpkts", "core_mib_txpfcpkts", "core_mib_rxbadpkts",
    "core_mib_txbadpkts", "core_mib_rxbadoctets", "core_mib_txbadoctets",
];

struct Port {
    chip: LogicalId,
    /// The I/O die, and the port's number on it.
    id: (u8, u8),
    ethernet: bool,
    /// The number in the name of the bond that holds the chip's Ethernet ports.
    bond: u32,
    optical: bool,
    up: Option<f64>,
}

/// A chip's ports that are known to have nothing wired to them. They are cached because checking a
/// port takes one run of the tool.
pub type Unwired = Mutex<BTreeSet<(u8, u8)>>;

fn list(tool: &mut Tool, chip: LogicalId) -> Option<BTreeMap<(u8, u8), Port>> {
    tool.ask("-dev_info", &format!("-g -dev_info -i {}", chip.0), |text| ports(text, chip))
}

/// Counts the ports that are down and should not be.
pub fn health(tool: &mut Tool, chip: LogicalId, mainboard: Option<u32>, unwired: &Unwired) {
    let Some(ports) = list(tool, chip) else { return };
    let down = || ports.values().filter(|port| port.up == Some(0.0));
    lock(unwired).retain(|id| down().any(|port| port.id == *id));
    let mut broken = 0;
    for port in down().filter(|port| !port.ethernet && !lock(unwired).contains(&port.id)) {
        let enabled = |text: &str| Some(value(text, "port_enable", ':')? == "on");
        match tool.ask("-port_info", &port.arguments("-port_info"), enabled) {
            Some(true) => broken += 1,
            Some(false) => {
                lock(unwired).insert(port.id);
            }
            None => return,
        }
    }
    tool.sample.values.push((Quantity::FabricPortsDown, broken.into()));
    if mainboard.is_some_and(|id| WITH_UBOE.contains(&id)) {
        let broken = down().filter(|port| port.ethernet).count();
        tool.sample.values.push((Quantity::NetworkPortsDown, broken as f64));
    }
}

pub fn sample(tool: &mut Tool, dcmi: &Dcmi, at: Address, group: Group) {
    for port in list(tool, at.logical).unwrap_or_default().into_values() {
        match group {
            _ if tool.given_up() => return,
            Group::Traffic => port.traffic(tool),
            Group::Optical if port.optical => port.optics(tool),
            Group::Ub => port.counters(tool, dcmi, at),
            _ => {}
        }
    }
}

/// Reads the FEC counters of the ports that are up.
pub fn count_fec_errors(tool: &mut Tool, chip: LogicalId, calls: &OptionalCalls) {
    let hex = |text: &str, key: &str| {
        u64::from_str_radix(value(text, key, ':')?.strip_prefix("0x")?, 16).ok()
    };
    let parse =
        |text: &str| hex(text, "st_fec_err_bit_num").zip(hex(text, "st_fec_decoding_fail_num"));
    let ports = list(tool, chip).unwrap_or_default();
    for port in ports.values().filter(|port| port.up == Some(1.0)) {
        let (id, line) = (Some(port.id), port.arguments("-bit_err"));
        if let Some((corrected, uncorrected)) =
            tool.ask_optional((calls, Call::Fec(id)), "-bit_err", &line, parse)
        {
            tool.sample.values.push((Quantity::FecCorrected(id), corrected as f64));
            tool.sample.values.push((Quantity::FecUncorrected(id), uncorrected as f64));
        }
    }
}

/// A bond is named after its chip's slot, and is listed among the chip's interfaces.
fn bond(text: &str) -> Option<u32> {
    rows(text).find_map(|cells| cells.first()?.strip_prefix("bond")?.parse().ok())
}

fn ports(text: &str, chip: LogicalId) -> Option<BTreeMap<(u8, u8), Port>> {
    // The vendor's exporter always takes the logical id, which is often the same.
    let bond = bond(text).unwrap_or(chip.0);
    let ports = rows(text).filter_map(|cells| {
        let [die, port, _, kind, link, rest @ ..] = cells.as_slice() else { return None };
        let id = (die.parse().ok()?, port.parse().ok()?);
        let (ethernet, optical) = (*kind == "ETH", rest.first() != Some(&"Electrical"));
        Some((id, Port { chip, id, ethernet, bond, optical, up: link_up(link) }))
    });
    Some(BTreeMap::from_iter(ports.take(MAX_PORTS))).filter(|all| !all.is_empty())
}

impl Port {
    fn arguments(&self, query: &str) -> String {
        format!("-g {query} -i {} -u {} -p {}", self.chip.0, self.id.0, self.id.1)
    }

    fn text(&self, tool: &mut Tool, query: &str) -> Option<String> {
        tool.ask(query, &self.arguments(query), |text| Some(text.to_owned()))
    }

    fn note(&self, tool: &mut Tool, field: &str, lane: Option<usize>, value: Option<f64>) {
        tool.sample.note(field, lane, Some(self.id), value);
    }

    fn traffic(&self, tool: &mut Tool) {
        self.note(tool, "link_status", None, self.up.or(Some(-1.0)));
        let speed = self.text(tool, "-speed").and_then(|text| number(rows(&text).nth(1)?.get(3)?));
        self.note(tool, "gigabits", None, speed);
        let rates = if self.ethernet {
            // Ethernet ports are asked through their bond, which lists the even one first.
            let line = format!("-g -bandwidth -i {} -d bond{} {BRIEFLY}", self.chip.0, self.bond);
            let member = usize::from(self.id.1 % 2) + 1;
            tool.ask("-bandwidth", &line, |text| bandwidth(text.split("[dev_name:").nth(member)?))
        } else {
            tool.ask(
                "-bandwidth",
                &format!("{} {BRIEFLY}", self.arguments("-bandwidth")),
                bandwidth,
            )
        };
        for (field, rate) in rates.into_iter().flatten() {
            self.note(tool, field, None, Some(rate));
        }
    }

    fn optics(&self, tool: &mut Tool) {
        let Some(text) = self.text(tool, "-optical") else { return };
        tool.sample.optics.extend(optics::of_ub_port(&text, self.id));
        // The second table's rows follow the fifth horizontal border (`+-`).
        let text: String = text.lines().flat_map(|line| ["\n", line.trim()]).collect();
        let Some(table) = text.split("\n+-").nth(5).filter(|table| table.contains("Power")) else {
            return;
        };
        let lanes = table.lines().filter(|line| line.contains("optical_")).count();
        self.note(tool, "optical_lanes", None, Some(lanes as f64));
        for (field, way) in [("optical_tx_dbm", "Tx"), ("optical_rx_dbm", "Rx")] {
            for lane in 0..4 {
                let name = format!("{way}Power Lane{lane}(dBm)");
                let row = rows(table).filter(|cells| cells.get(3) == Some(&name.as_str())).last();
                self.note(tool, field, Some(lane), row.and_then(|cells| number(cells.get(4)?)));
            }
        }
    }

    fn counters(&self, tool: &mut Tool, dcmi: &Dcmi, at: Address) {
        let (counts, ethernet) = match dcmi.ub_counts(at, self.id) {
            Ok(stats) => {
                let counts = stats.counts.map(|count| (count != u64::MAX).then_some(count as f64));
                (counts, stats.is_ethernet == 1)
            }
            Err(error) if error.kind == ErrorKind::Unsupported => {
                let Some(text) = self.text(tool, "-stat") else { return };
                (COUNTERS.map(|name| field(&text, name)), field(&text, "is_uboe_port") == Some(1.0))
            }
            Err(error) => {
                tool.sample.errors.push(error);
                return;
            }
        };
        let wanted = if ethernet { COUNTERS.len() } else { COMMON_COUNTERS };
        for (name, count) in COUNTERS.into_iter().zip(counts).take(wanted) {
            self.note(tool, name, None, count);
        }
    }
}
