use npu_agent_fuzz::{run, text};
use proptest::prelude::*;

use super::*;
use crate::ascend::fuzz::Printer;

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
                       | 0 | 1 | 8 | TxPower Lane0(dBm) | 1.2 | optical_0 |\n\
                       | 0 | 1 | 8 | RxPower Lane0(dBm) | -2.5 | |\n+---+\n";

#[test]
fn no_more_ports_count_as_down_than_the_tool_lists_so() {
    let printer = Printer::new();
    let outputs = [DEV_INFO, PORT_INFO, SPEED, BANDWIDTH, OPTICAL].map(|output| text(&[output]));
    run(50, (outputs.boxed(), any::<prop::sample::Index>()), |(outputs, which)| {
        let queries = ["-dev_info", "-port_info", "-speed", "-bandwidth", "-optical"];
        let sample = printer.sample(&Vec::from_iter(queries.into_iter().zip(&outputs)), |tool| {
            health(tool, CHIP, Some(WITH_UBOE[0]), &Unwired::default());
            if let Some(ports) = ports(&outputs[0], CHIP) {
                let port = *which.get(&Vec::from_iter(ports.values()));
                port.traffic(tool);
                port.optics(tool);
            }
        });
        let down: f64 = sample.values.iter().map(|(_, count)| count).sum();
        assert!(down <= outputs[0].matches("DOWN").count() as f64);
        // The core takes a missing count with no error to mean that every port is up.
        assert!(sample.get(Quantity::FabricPortsDown).is_some() || !sample.errors.is_empty());
        sample.errors.is_empty()
    });
}
