//! What the settings ask of the driver, and the hardware that rules it out.

use nix::sys::signal::Signal;

use crate::node::*;

const A3: &str = "atlas-900-a3";

fn count(node: &Node, call: &str) -> usize {
    node.calls().iter().filter(|made| *made == call).count()
}

#[tokio::test]
async fn a_mode_that_the_hardware_rules_out_ends_the_start_and_changes_nothing() {
    let soft = "--volcano --node-name=node --share-count=100 --soft-share-dir=/soft";
    let dynamic = "--volcano --node-name=node --dynamic-vnpu";
    for (machine, flags, setting, why) in [
        (SERVER, "--share-count=2", "share-count", "(910B3, Atlas 800 or 900 A2) cannot be shared"),
        (SERVER, "--single-die=true", "single-die", "has no such mode"),
        (SERVER, "--mixed-insert", "mixed-insert", "not on a card that can be mixed"),
        ("atlas-300i-duo", "--mixed-insert", "mixed-insert", "Atlas 300I Duo"),
        ("atlas-300i-duo", dynamic, "dynamic-vnpu", "Atlas 300I Duo"),
        ("atlas-850", dynamic, "dynamic-vnpu", "cannot make vNPUs"),
        ("atlas-300i-pro", soft, "soft-share-dir", "has no soft sharing"),
        (A3, soft, "soft-share-dir", "only with single-die on"),
    ] {
        let node = Node::bare(machine_file(machine));
        let flags = flags.replace("/soft", node.path("soft").to_str().unwrap());
        let refusal = node.fail(&format!("run {flags}")).await;
        let named = refusal.contains(&format!("{setting} conflicts with the hardware"));
        assert!(named && refusal.contains(why), "{machine} {flags}: {refusal}");
        assert!(node.calls().iter().all(|call| !call.contains("_set_")), "{machine} {flags}");
    }
}

#[tokio::test]
async fn the_die_mode_changes_only_if_asked_and_different_and_never_under_a_process() {
    const SET: &str = "dcmi_set_multi_die_policy";
    let mut node = Node::new(A3);
    node.mock("add-process 15 4242").await;
    node.succeed("mock record --single-die=true").await;
    node.start(&["--single-die=true"]);
    node.status_when("why it waits", |status| status["problems"].to_string().contains("PID 4242"))
        .await;
    node.ready().await;
    assert_eq!(count(&node, SET), 0);

    node.mock("drop 4").await;
    node.mock("end-process 15").await;
    eventually("the change", async || (count(&node, SET) == 1).then_some(())).await;
    node.mock("mend").await;
    node.status_when("the change", |status| !status["problems"].to_string().contains("mode")).await;
    for flags in [&["--single-die=true"][..], &[]] {
        node.stop(Signal::SIGTERM).await;
        node.start(flags);
        node.ready().await;
        node.polls(10).await;
        assert!(node.machine.state().unwrap().dies_independent);
        assert_eq!(count(&node, SET), 1, "{flags:?}");
    }
}

#[tokio::test]
async fn sharing_is_switched_on_where_it_is_off_and_tried_until_it_is() {
    let mut node = Node::new("atlas-300v");
    node.machine.update_chip(0, |chip| chip.shared = true).unwrap();
    node.mock("fail --call set_device_share --status -8002").await;
    node.start(&["--share-count=4"]);
    let problem = "Ascend310P-1 is not in the mode that was set: dcmi_set_device_share_enable";
    node.status_when("the refusal", |status| status["problems"].to_string().contains(problem))
        .await;
    node.mock("mend").await;
    node.status_when("its end", |status| !status["problems"].to_string().contains(problem)).await;
    assert!(node.machine.state().unwrap().chips.values().all(|chip| chip.shared));
}

#[tokio::test]
async fn mixed_cards_are_each_a_resource_and_keep_their_records() {
    let products = "products: { 2: Atlas 300V, 3: Atlas 300V Pro }\n";
    let mut node = Node::bare(&(machine_file("atlas-300i-pro").to_owned() + products));
    node.kubelet.start().unwrap();
    node.start(&[]);
    node.unhealthy(&[]).await;
    node.succeed("cordon 2").await;
    node.stop(Signal::SIGTERM).await;
    node.start(&["--mixed-insert"]);
    let expected = [
        ("huawei.com/Ascend310P-IPro", "Ascend310P-IPro-0"),
        ("huawei.com/Ascend310P-IPro", "Ascend310P-IPro-5"),
        ("huawei.com/Ascend310P-V", "Ascend310P-V-2"),
        ("huawei.com/Ascend310P-VPro", "Ascend310P-VPro-3"),
    ];
    node.kubelet_sees("three resources", |view| {
        let listed = view.plugins.iter().flat_map(|(resource, plugin)| {
            plugin.devices.iter().map(move |device| (resource.as_str(), device.id.as_str()))
        });
        listed.filter(|(resource, _)| *resource != "huawei.com/Ascend310P").eq(expected)
    })
    .await;
    let chips = node.status().await["chips"].as_array().unwrap().clone();
    assert_eq!(chips.len(), 4, "the old names are forgotten");
    let renamed = chips.iter().find(|chip| chip["physical_id"] == 2).unwrap();
    assert_eq!(renamed["reasons"][0]["kind"], "cordon");
}
