//! What `hccn_tool` prints, and what is made of it for a RoCE port.

use std::collections::BTreeSet;
use std::io;
use std::sync::atomic::AtomicU64;

use npu_agent_fuzz::{run, text};
use proptest::sample::select;

use super::hccn_tool::{Tool, bandwidth, field, rows, value};
use super::network;
pub use super::ub_ports::fuzz as ub_ports;
use crate::{Group, PhysicalId, Quantity, Sample};

const LINK: &str = "link status: DOWN\n";
const SPEED: &str = "Speed: 200000 Mb/s\n";
const LINK_STAT: &str = "[devid 0]link up count : 2\n[devid 0]link down count : 1\n";
const BANDWIDTH: &str = "Bandwidth TX: 12.50 MB/sec\nBandwidth RX: 13.50 MB/sec\n";
const STAT: &str = "packet statistics:\nroce_rx_all_pkt_num:4096\nroce_tx_all_pkt_num:8192\n";
const OPTICAL: &str = "present     : present\ntemperature : 41 C\nVcc         : 3280.50 mV\n\
                       Tx Power0   : 1.0000 mW\nRx Power0   : 0.9000 mW\n\
                       RxPower Low Thres : 0.1445 mW\nMedia SNR Lane0 : 21.5 dB\n";

const QUERIES: [&str; 6] = ["-link", "-speed", "-link_stat", "-bandwidth", "-stat", "-optical"];
pub const OUTPUTS: [&str; 6] = [LINK, SPEED, LINK_STAT, BANDWIDTH, STAT, OPTICAL];
pub const GROUPS: [Group; 4] = [Group::Network, Group::Traffic, Group::Roce, Group::Optical];

/// The sample that `read` takes from a tool that answers each query with its output, and fails on
/// any other. This also checks what every sample must keep to.
pub fn sample_from(outputs: &[(&str, &String)], read: impl FnOnce(&mut Tool)) -> Sample {
    let print = |arguments: &[&str]| {
        let answer = outputs.iter().find(|(query, _)| arguments.contains(query));
        answer
            .map(|(_, output)| output.to_string())
            .ok_or_else(|| io::Error::other("no such query"))
    };
    let resets = AtomicU64::new(0);
    let mut tool = Tool::new(Box::new(print), &resets);
    read(&mut tool);
    let sample = tool.sample;

    // The agent gets the sample as JSON, which has no infinity.
    let values = sample.values.iter().map(|(_, value)| *value);
    assert!(values.chain(sample.details.iter().map(|detail| detail.value)).all(f64::is_finite));
    let series = BTreeSet::from_iter(
        sample.details.iter().map(|detail| (&detail.field, detail.index, detail.port)),
    );
    assert_eq!(series.len(), sample.details.len(), "a series is there twice");
    for module in &sample.optics {
        assert!(module.snr_decibels.iter().all(|ratio| ratio.is_finite() && *ratio > 0.0));
        for light in [&module.sent, &module.received] {
            assert!(light.milliwatts.len() <= 8);
            let mut levels = light.milliwatts.iter().chain(&light.low).chain(&light.high);
            assert!(levels.all(|milliwatts| (0.0..=6.6).contains(milliwatts)));
        }
    }
    sample
}

/// Returns whether the output has any of the fields.
pub fn check_fields(output: &str) -> bool {
    let crlf = output.replace('\n', "\r\n");
    assert!(rows(output).eq(rows(&crlf)));
    assert_eq!(bandwidth(output), bandwidth(&crlf));
    let fields = ["Speed", "Bandwidth TX", "roce_rx_all_pkt_num", "Vcc"].map(|key| {
        assert_eq!(value(output, key, ':'), value(&crlf, key, ':'));
        // Callers add two of them up.
        field(output, key).inspect(|number| assert!((number + number).is_finite()))
    });
    fields.iter().any(Option::is_some)
}

/// Reads one group of a RoCE port, and returns whether that gave no error.
pub fn check_roce_port(group: Group, outputs: &[String; 6]) -> bool {
    let sample = sample_from(&Vec::from_iter(QUERIES.into_iter().zip(outputs)), |tool| {
        let answers = Default::default();
        network::sample(tool, PhysicalId(0), &answers, group);
        if group == Group::Traffic {
            network::count_downs(tool, PhysicalId(0), &answers, &Default::default());
        }
    });
    let link = sample.get(Quantity::LinkUp);
    assert!(link.is_none_or(|up| outputs[0].contains(if up == 0.0 { "DOWN" } else { "UP" })));
    // The core takes a missing reading with no error to mean that there is no port.
    assert!(group != Group::Network || link.is_some() || !sample.errors.is_empty());
    assert!(sample.details.len() <= 256);
    sample.errors.is_empty()
}

#[test]
fn a_field_is_finite_and_the_same_whatever_ends_the_lines() {
    let table = "+---+\n| Port | Speed |\n+---+\n| 4 | 200 G |\n+---+\nVcc : 1\n";
    run(2000, text(&[SPEED, BANDWIDTH, STAT, OPTICAL, table]), |output| check_fields(&output));
}

#[test]
fn a_roce_port_is_down_only_if_the_tool_says_so() {
    let outputs = OUTPUTS.map(|output| text(&[output]));
    run(300, (select(&GROUPS), outputs), |(group, outputs)| check_roce_port(group, &outputs));
}
