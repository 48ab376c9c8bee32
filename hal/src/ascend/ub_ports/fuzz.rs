use npu_agent_fuzz::{run, text};

use super::*;
use crate::ascend::fuzz::sample_from;

const CHIP: LogicalId = LogicalId(0);
const DEV_INFO: &str = "+---+\n| UdieID | PortID | Speed | PortType | Link Status | Media Type |\n\
                        +---+\n| 0 | 5 | 200 | ETH | DOWN | Electrical |\n\
                        | 1 | 8 | 400 | UB | DOWN | Optical |\n| 1 | 9 | 400 | UB | UP | Optical |\n";
const PORT_INFO: &str = "port_enable : on\n";
const SPEED: &str = "+---+\n| Device | UdieID | PortID | Speed |\n+---+\n| 0 | 1 | 8 | 400 G |\n";
const BANDWIDTH: &str = "[dev_name: eth0]\nBandwidth TX: 1.50 MB/sec\nBandwidth RX: 2.50 MB/sec\n\
                         [dev_name: eth1]\nBandwidth TX: 3.50 MB/sec\nBandwidth RX: 4.50 MB/sec\n";
const OPTICAL: &str = "+---+\n| Device | Module |\n+---+\n| 0 | present |\n+---+\n+---+\n\
                       | Device | UdieID | PortID | Item | Value | Index |\n+---+\n\
                       | 0 | 1 | 8 | TxPower Lane0(dBm) | 1.2 | 7 | 5 | -6 | -8 | Normal | optical_0 |\n\
                       | 0 | 1 | 8 | RxPower Lane0(dBm) | -2.5 | 7 | 5 | -9 | -11 | Normal | |\n\
                       | 0 | 1 | 8 | MediaSNR Lane0(dB) | 21 | - | - | - | - | Normal | |\n+---+\n";
const BIT_ERRORS: &str = "st_fec_err_bit_num : 0x1f\nst_fec_decoding_fail_num : 0x0\n";

const QUERIES: [&str; 6] =
    ["-dev_info", "-port_info", "-speed", "-bandwidth", "-optical", "-bit_err"];
pub const OUTPUTS: [&str; 6] = [DEV_INFO, PORT_INFO, SPEED, BANDWIDTH, OPTICAL, BIT_ERRORS];

/// Reads the chip's health, and then the ports that are listed. Returns whether that gave no error.
pub fn check(outputs: &[String; 6]) -> bool {
    let answers = Vec::from_iter(QUERIES.into_iter().zip(outputs));
    let sample =
        sample_from(&answers, |tool| health(tool, CHIP, Some(WITH_UBOE[0]), &Unwired::default()));
    let down: f64 = sample.values.iter().map(|(_, count)| count).sum();
    assert!(down <= outputs[0].matches("DOWN").count() as f64);
    // The core takes a missing count with no error to mean that every port is up.
    assert!(sample.get(Quantity::FabricPortsDown).is_some() || !sample.errors.is_empty());

    let ports = ports(&outputs[0], CHIP).unwrap_or_default();
    // Each port costs several runs of the tool.
    assert!(ports.len() <= MAX_PORTS);
    let readings = sample_from(&answers, |tool| {
        count_fec_errors(tool, CHIP, &OptionalCalls::default());
        // All ports get the same outputs, so a few of them are enough.
        for port in ports.values().take(3) {
            port.traffic(tool);
            port.optics(tool);
        }
    });
    let is_listed = |port: Option<(u8, u8)>| port.is_some_and(|id| ports.contains_key(&id));
    assert!(readings.details.iter().all(|detail| is_listed(detail.port)));
    sample.errors.is_empty() && readings.errors.is_empty()
}

#[test]
fn no_more_ports_count_as_down_than_the_tool_lists_so() {
    run(100, OUTPUTS.map(|output| text(&[output])), |outputs| check(&outputs));
}
