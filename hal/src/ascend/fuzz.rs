//! What `hccn_tool` prints, and what is made of it for a RoCE port.

use std::collections::BTreeSet;
use std::fs;
use std::process::Command;
use std::sync::atomic::AtomicU64;

use npu_agent_fuzz::{run, text};
use proptest::prelude::*;
use proptest::sample::select;
use tempfile::TempDir;

use super::hccn_tool::{Tool, bandwidth, field, rows, value};
use super::network;
use crate::{Group, Host, PhysicalId, Quantity, Sample};

const LINK: &str = "link status: DOWN\n";
const SPEED: &str = "Speed: 200000 Mb/s\n";
const LINK_STAT: &str = "[devid 0]link up count : 2\n[devid 0]link down count : 1\n";
const BANDWIDTH: &str = "Bandwidth TX: 12.50 MB/sec\nBandwidth RX: 13.50 MB/sec\n";
const STAT: &str = "packet statistics:\nroce_rx_all_pkt_num:4096\nroce_tx_all_pkt_num:8192\n";
const OPTICAL: &str = "present     : present\ntemperature : 41 C\nVcc         : 3280.50 mV\n\
                       Tx Power0   : 1.0000 mW\nRx Power0   : 0.9000 mW\n";

/// A host whose tool prints the file that is named after its query.
pub struct Printer(TempDir);

impl Printer {
    pub fn new() -> Self {
        let root = tempfile::tempdir().unwrap();
        let script = format!(
            "#!/bin/sh\ncd '{}'\nfor word; do [ -f ./$word ] && exec cat ./$word; done\n",
            root.path().display()
        );
        fs::write(root.path().join("script"), script).unwrap();
        // A file that we had open while another test forked could not be run.
        let install = ["-D", "script", "usr/local/Ascend/driver/tools/hccn_tool"];
        assert!(
            Command::new("install").args(install).current_dir(&root).status().unwrap().success()
        );
        Self(root)
    }

    /// Also checks what every sample must keep to.
    pub fn sample(&self, outputs: &[(&str, &String)], read: impl FnOnce(&mut Tool)) -> Sample {
        for (query, output) in outputs {
            fs::write(self.0.path().join(query), output).unwrap();
        }
        let sample = Tool::sample(&Host::new(self.0.path()), &AtomicU64::new(0), read);
        // JSON has no infinity, so the agent could not read such a sample.
        let values = sample.values.iter().map(|(_, value)| *value);
        assert!(values.chain(sample.details.iter().map(|detail| detail.value)).all(f64::is_finite));
        let series = BTreeSet::from_iter(
            sample.details.iter().map(|detail| (&detail.field, detail.index, detail.port)),
        );
        assert_eq!(series.len(), sample.details.len(), "a series is there twice");
        sample
    }
}

#[test]
fn a_field_is_finite_and_the_same_whatever_ends_the_lines() {
    let table = "+---+\n| Port | Speed |\n+---+\n| 4 | 200 G |\n+---+\nVcc : 1\n";
    run(2000, text(&[SPEED, BANDWIDTH, STAT, OPTICAL, table]), |output| {
        let crlf = output.replace('\n', "\r\n");
        assert!(rows(&output).eq(rows(&crlf)));
        assert_eq!(bandwidth(&output), bandwidth(&crlf));
        let fields = ["Speed", "Bandwidth TX", "roce_rx_all_pkt_num", "Vcc"].map(|key| {
            assert_eq!(value(&output, key, ':'), value(&crlf, key, ':'));
            // Callers add two of them up.
            field(&output, key).inspect(|number| assert!((number + number).is_finite()))
        });
        fields.iter().any(Option::is_some)
    });
}

#[test]
fn a_roce_port_is_down_only_if_the_tool_says_so() {
    let printer = Printer::new();
    let groups = select(&[Group::Network, Group::Traffic, Group::Roce, Group::Optical]);
    let outputs = [LINK, SPEED, LINK_STAT, BANDWIDTH, STAT, OPTICAL].map(|output| text(&[output]));
    run(60, (groups, outputs.boxed()), |(group, outputs)| {
        let queries = ["-link", "-speed", "-link_stat", "-bandwidth", "-stat", "-optical"];
        let all = Vec::from_iter(queries.into_iter().zip(&outputs));
        let sample = printer
            .sample(&all, |tool| network::sample(tool, PhysicalId(0), &Default::default(), group));
        let link = sample.get(Quantity::LinkUp);
        assert!(link.is_none_or(|up| up == 0.0 && outputs[0].contains("DOWN")));
        // The core takes a missing reading with no error to mean that there is no port.
        assert!(group != Group::Network || link.is_some() || !sample.errors.is_empty());
        sample.errors.is_empty()
    });
}
