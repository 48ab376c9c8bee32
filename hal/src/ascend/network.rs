//! A chip's RoCE port, which DCMI says little about: `hccn_tool` and `/etc/hccn.conf`.

use std::collections::BTreeMap;
use std::net::IpAddr;

use super::hccn_tool::{Tool, bandwidth, field, link_up, number, value};
use crate::{Group, Host, PhysicalId, Quantity};

const MAX_COUNTERS: usize = 256;

/// IPv4 only.
pub fn configured_address(host: &Host, chip: PhysicalId) -> Option<IpAddr> {
    value(&host.read("/etc/hccn.conf")?, &format!("address_{chip}"), '=')?.parse().ok()
}

pub fn sample(tool: &mut Tool, chip: PhysicalId, group: Group) {
    let mut port = Port { tool, chip };
    match group {
        Group::Network => port.health(),
        Group::Traffic => port.traffic(),
        Group::Roce => port.counters(),
        Group::Optical => port.optics(),
        _ => {}
    }
}

struct Port<'a, 'chip> {
    tool: &'a mut Tool<'chip>,
    chip: PhysicalId,
}

impl Port<'_, '_> {
    fn ask<T>(&mut self, query: &str, parse: impl FnOnce(&str) -> Option<T>) -> Option<T> {
        self.tool.ask(query, &format!("-i {} {query} -g", self.chip), parse)
    }

    fn note(&mut self, field: &str, lane: Option<usize>, value: Option<f64>) {
        self.tool.sample.note(field, lane, None, value);
    }

    fn link(&mut self) -> Option<f64> {
        self.ask("-link", |text| link_up(value(text, "link status", ':')?))
    }

    fn health(&mut self) {
        let up = self.link().map(|up| (Quantity::LinkUp, up));
        let packets = self.ask("-stat", |text| {
            let sum = field(text, "roce_rx_all_pkt_num")? + field(text, "roce_tx_all_pkt_num")?;
            Some((Quantity::NetworkPackets, sum))
        });
        self.tool.sample.values.extend(up.into_iter().chain(packets));
    }

    fn traffic(&mut self) {
        let status = self.link().unwrap_or(-1.0);
        self.note("link_status", None, Some(status));
        // A port that is down has no speed, which is no error.
        let speed = self.ask("-speed", |text| value(text, "Speed", ':').map(number)).flatten();
        self.note("megabits", None, speed);
        let ups = self.ask("-link_stat", |text| {
            // The line starts with the chip's id, which drivers spell differently.
            number(text.lines().find(|it| it.contains("link up count"))?.split_once(':')?.1.trim())
        });
        self.note("link_ups", None, ups);
        for (field, rate) in self.ask("-bandwidth", bandwidth).into_iter().flatten() {
            self.note(field, None, Some(rate));
        }
    }

    fn counters(&mut self) {
        let counters = self.ask("-stat", |text| {
            let pairs = text.lines().filter_map(|line| {
                let (name, count) = line.split_once(':')?;
                Some((name.trim().to_owned(), count.trim().parse::<u64>().ok()?))
            });
            Some(BTreeMap::from_iter(pairs.take(MAX_COUNTERS))).filter(|all| !all.is_empty())
        });
        for (name, count) in counters.unwrap_or_default() {
            self.note(&name, None, Some(count as f64));
        }
    }

    fn optics(&mut self) {
        let Some(text) = self.ask("-optical", |text| Some(text.to_owned())) else { return };
        let fitted = match value(&text, "present", ':') {
            Some("present") => Some(1.0),
            Some("not present") => Some(0.0),
            _ => None,
        };
        self.note("optical_fitted", None, fitted);
        self.note("optical_millivolts", None, field(&text, "Vcc"));
        self.note("optical_celsius", None, field(&text, "temperature"));
        for lane in 0..4 {
            self.note("optical_tx_mw", Some(lane), field(&text, &format!("Tx Power{lane}")));
            self.note("optical_rx_mw", Some(lane), field(&text, &format!("Rx Power{lane}")));
        }
    }
}
