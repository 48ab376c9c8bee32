//! The readings that show wear, throttling and damaged links: their series, and what they cost.

use std::fs;

use nix::sys::signal::Signal;

use crate::node::*;
use crate::page::Page;

/// The slow groups are then read about once a second.
const QUICK: &str = "--poll-interval=20ms";
const RECORDS_CALL: &str = "dcmi_get_multi_ecc_record_info_v2";

/// `series` is a name after `npu_agent_chip_`, and then any labels, such as `kind=crc`.
fn value(page: &Page, chip: u32, series: &str) -> Option<f64> {
    let (id, mut words) = (chip.to_string(), series.split(' '));
    let name = format!("npu_agent_chip_{}", words.next().unwrap());
    let mut labels = Vec::from_iter(words.map(|label| label.split_once('=').unwrap()));
    labels.push(("id", &id));
    page.find(&name, &labels).map(|found| found.value)
}

async fn shows(node: &Node, chip: u32, expected: &[(&str, f64)]) -> Page {
    for (series, wanted) in expected {
        let what = format!("{series} = {wanted} on chip {chip}");
        node.metrics_when(&what, |page| value(page, chip, series) == Some(*wanted)).await;
    }
    node.metrics().await
}

/// Waits until each chip's links have been read `rounds` more times, on average.
async fn slow_rounds(node: &Node, rounds: usize) {
    let count = |page: &Page| {
        let operation = [("operation", "link-health")];
        page.find("npu_agent_driver_call_seconds_count", &operation).map_or(0.0, |all| all.value)
    };
    let goal = count(&node.metrics().await) + (rounds * node.machine.spec().chips.len()) as f64;
    node.metrics_when("more readings", |page| count(page) >= goal).await;
}

#[tokio::test]
async fn each_kind_of_damage_shows_in_its_series_until_it_is_mended() {
    let node = Node::running(SERVER, &[QUICK]).await;
    #[rustfmt::skip]
    let healthy = [
        ("rated_frequency_hertz", 1.8e9), ("hccs_healthy", 1.0), ("hccs_lanes", 4.0),
        ("pcie_lanes", 16.0), ("pcie_transfers_per_second", 16e9),
        ("pcie_max_transfers_per_second", 32e9), ("pcie_slot_max_transfers_per_second", 16e9),
        ("optical_margin_decibels direction=received", 3.93), ("optical_snr_decibels", 23.0),
    ];
    shows(&node, 3, &healthy).await;

    for change in [
        "add-process 3 4242",
        "throttle 3 900 --cause heat,power-cap",
        "retire-pages 3 70",
        "hccs 3 5 --lanes 2 --crc-errors 100 --retries 7",
        "pcie 3 --lanes 8 --speed 2.5 --errors 9",
        "fec 3 --uncorrected 50",
        "flap 3 8",
        "optics 3 --rx 0.001 --snr 15 --lane 2",
        "optics 4 --absent",
    ] {
        node.mock(change).await;
    }
    #[rustfmt::skip]
    let lasting = [
        ("retired_pages", 70.0), ("ecc_records kind=multi-bit", 64.0),
        ("ecc_records kind=single-bit", 3.0), ("hccs_errors_total kind=crc", 128.0),
        ("hccs_errors_total kind=retry", 7.0), ("pcie_link_errors_total kind=lcrc", 9.0),
        ("pcie_errors_total severity=correctable", 9.0), ("link_downs_total", 9.0),
        ("fec_errors_total port=roce result=uncorrected", 54.0),
    ];
    #[rustfmt::skip]
    shows(&node, 3, &[
        ("throttled cause=heat", 1.0), ("throttled cause=power-cap", 1.0), ("hccs_healthy", 0.0),
        ("hccs_lanes", 2.0), ("pcie_lanes", 8.0), ("pcie_transfers_per_second", 2.5e9),
        ("optical_margin_decibels direction=received", -21.6), ("optical_snr_decibels", 15.0),
    ]).await;
    let page = shows(&node, 4, &[("optical_modules", 0.0), ("hccs_lanes", 4.0)]).await;
    assert_eq!(value(&page, 4, "optical_margin_decibels"), None);
    assert_eq!(value(&page, 4, "throttled"), None, "an idle chip is not asked");
    assert_eq!(value(&page, 3, "throttled cause=idle"), None);

    node.mock("mend").await;
    shows(&node, 3, &healthy).await;
    assert_eq!(value(&shows(&node, 3, &lasting).await, 3, "throttled"), None);
    node.mock("counters 3 restart").await;
    shows(&node, 3, &[("hccs_errors_total kind=crc", 0.0), ("link_downs_total", 0.0)]).await;
}

#[tokio::test]
async fn each_family_has_the_readings_that_it_supports_and_no_errors() {
    let all = ["ecc_records", "hccs_lanes", "pcie_lanes", "pcie_link_errors_total"];
    let all = [&all[..], &["fec_errors_total", "link_downs_total", "optical_modules"]].concat();
    for (machine, expected) in [
        ("atlas-300i", "pcie_lanes"),
        ("atlas-300i-duo", "ecc pcie_lanes"),
        ("atlas-300t", "ecc pcie_lanes link_downs optical"),
        ("atlas-300i-a2", "ecc pcie"),
        // Its driver answers for HCCS links that it does not have.
        ("atlas-800i-a2", "ecc pcie fec link_downs optical"),
        ("atlas-9000-a3", "ecc hccs fec link_downs optical"),
        ("atlas-350", "ecc pcie fec optical"),
    ] {
        let node = Node::running(machine, &[]).await;
        let read = |page: &Page, group| {
            let labels = [("id", "0"), ("group", group)];
            page.find("npu_agent_sample_age_seconds", &labels).is_some()
        };
        let groups = ["sensors", "link-health", "ecc-records", "optical"];
        let page = node.metrics_when(machine, |page| groups.iter().all(|it| read(page, *it))).await;
        for series in &all {
            let wanted = expected.split(' ').any(|start| series.starts_with(start));
            assert_eq!(value(&page, 0, series).is_some(), wanted, "{machine}: {series}");
        }
        assert!(value(&page, 0, "rated_frequency_hertz").is_some(), "{machine}");
        assert_ne!(value(&page, 0, "hccs_healthy"), Some(0.0), "{machine}");
        assert_eq!(page.node("npu_agent_driver_errors_total"), None, "{machine}");
    }
}

#[tokio::test]
async fn a_950s_dark_lane_and_fec_errors_come_from_the_tool() {
    let mut node = Node::new("atlas-350");
    for change in ["optics 1 --rx 0 --lane 1", "fec 1 --uncorrected 251", "pcie 1 --errors 3"] {
        node.mock(change).await;
    }
    node.mock("optics 2 --absent").await;
    node.start(&[]);
    #[rustfmt::skip]
    shows(&node, 1, &[
        ("optical_margin_decibels direction=received", -33.6),
        ("optical_margin_decibels direction=sent", 4.2),
        ("fec_errors_total port=1/8 result=uncorrected", 255.0),
        ("fec_errors_total port=0/4 result=uncorrected", 0.0),
        ("pcie_link_errors_total kind=receive", 3.0),
    ]).await;
    shows(&node, 2, &[("optical_modules", 0.0)]).await;
}

#[tokio::test]
async fn ecc_records_are_read_only_when_their_counts_change_and_a_missing_call_once() {
    let mut node = Node::new("atlas-300t-a2");
    let chips = node.machine.spec().chips.len();
    node.mock("fail --call extra_statistics --status -8255").await;
    node.mock("fail --call static_version --status -8255").await;
    node.start(&[QUICK]);
    slow_rounds(&node, 3).await;
    assert_eq!(node.count_calls(RECORDS_CALL), 2 * chips);
    assert_eq!(node.count_calls("dcmi_get_extra_statistics_info"), chips);
    assert_eq!(node.count_calls("dcmi_get_device_component_static_version"), chips);

    node.mock("retire-pages 1 2").await;
    let page = shows(&node, 1, &[("ecc_records kind=multi-bit", 2.0)]).await;
    assert_eq!(node.count_calls(RECORDS_CALL), 2 * chips + 1);
    assert_eq!(value(&page, 1, "fec_errors_total"), None);
    assert_eq!(page.node("npu_agent_driver_errors_total"), None);
}

#[tokio::test]
async fn a_hidden_group_is_still_read_and_the_tool_runs_no_more_often() {
    let mut node = Node::new("atlas-300t-a2");
    let tool = "/usr/local/Ascend/driver/tools/hccn_tool";
    let (real, runs) = (node.host_path(&format!("{tool}.real")), node.path("runs"));
    fs::rename(node.host_path(tool), &real).unwrap();
    let script = format!("echo \"$*\" >>{}\nexec {} \"$@\"", runs.display(), real.display());
    node.install_script(tool, &script);
    let count = |line: &str| fs::read_to_string(&runs).unwrap_or_default().matches(line).count();

    // Each group is read once, since a minute does not pass.
    node.start(&["--poll-interval=1s", "--metric-groups=optical=off,pcie=off,hbm=off"]);
    shows(&node, 0, &[("link_downs_total", 1.0)]).await;
    node.metrics_when("the traffic", |page| page.chip("npu_chip_link_up_num", 0) == Some(2.0))
        .await;
    let optical = [("id", "0"), ("group", "optical")];
    let read = |page: &Page| page.find("npu_agent_sample_age_seconds", &optical).is_some();
    let page = node.metrics_when("the module", read).await;
    for hidden in ["optical_modules", "pcie_lanes", "ecc_records"] {
        assert_eq!(value(&page, 0, hidden), None, "{hidden}");
    }
    assert_eq!([count("-i 0 -optical"), count("-i 0 -link_stat")], [1, 1]);
}

#[tokio::test]
async fn wear_and_the_serial_number_move_with_the_card() {
    let mut node = Node::new("atlas-300t-a2");
    node.mock("retire-pages 0 20").await;
    node.mock("pcie 0 --lanes 4").await;
    for (change, pages, serial_number) in
        [("swap 0 1", 20.0, "MOCK000002"), ("replace 1", 0.0, "MOCK900257")]
    {
        node.mock(change).await;
        node.start(&[]);
        let expected =
            [("retired_pages", pages), ("ecc_records kind=multi-bit", pages), ("pcie_lanes", 16.0)];
        shows(&node, 1, &expected).await;
        let labels = [("id", "1"), ("serial_number", serial_number)];
        let has_it = |page: &Page| page.find("npu_chip_info_serial_number", &labels).is_some();
        node.metrics_when(serial_number, has_it).await;
        node.stop(Signal::SIGTERM).await;
    }
    node.mock("replace 0 --original").await;
    node.start(&[]);
    shows(&node, 0, &[("retired_pages", 20.0), ("pcie_lanes", 4.0)]).await;
}

#[tokio::test]
async fn a_recording_keeps_the_damage() {
    let real = Node::bare(machine_file(SERVER));
    for change in [
        "add-process 3 4242",
        "throttle 3 900 --cause board-power",
        "hccs 2 6 --lanes 1",
        "pcie 1 --speed 8",
        "optics 4 --absent",
        "firmware 7.9.9 --chip 5",
    ] {
        real.mock(change).await;
    }
    let recording = real.succeed("mock record").await;
    let parts = ["board-power", "6: 1", "pcie-gigatransfers: 8", "no-optical-module", "7.9.9"];
    for part in parts {
        assert_eq!(recording.matches(part).count(), 1, "{part} in\n{recording}");
    }
    assert_eq!(Node::bare(&recording).succeed("mock record").await, recording);
}

#[tokio::test]
async fn the_mock_refuses_damage_that_the_machine_cannot_have() {
    let node = Node::bare(machine_file("atlas-300i-pro"));
    for (change, words) in [
        ("hccs 0 1 --lanes 2", "no HCCS links"),
        ("hccs 0 1 --lanes 3", "0, 1, 2, 4"),
        ("flap 0", "no RoCE ports"),
        ("optics 0 --rx nan", "0 to 6.5"),
        ("pcie 99 --lanes 8", "no chip 99"),
        ("throttle 0 800 --cause dust", "power-cap"),
    ] {
        let refusal = node.fail(&format!("mock {change}")).await;
        assert!(refusal.contains(words), "{change}: {refusal}");
    }
}
