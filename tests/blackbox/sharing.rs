//! Shares, soft sharing and mixed cards as kubelet sees them, and the modes that rule each other out.

use std::fs;

use nix::sys::signal::Signal;
use serde_json::{Value, json};

use crate::node::*;
use crate::vnpu::volcano::Volcano;
use crate::vnpu::{ASCEND310P, CARDS, REAL, chip_nodes};

fn quota(chip: &str, cores: &str, memory: &str, policy: &str) -> Value {
    json!({
        ASCEND910: chip,
        "huawei.com/scheduler.softShareDev.aicoreQuota": cores,
        "huawei.com/scheduler.softShareDev.hbmQuota": memory,
        "huawei.com/scheduler.softShareDev.policy": policy,
    })
}

#[tokio::test]
async fn shares_go_to_the_least_used_chip_and_have_its_health() {
    let mut node = Node::new("atlas-300v");
    let volcano = Volcano::serve(&node).await;
    node.start(&["--share-count=3", "--node-name=node", "--inject=runtime"]);
    assert_eq!(node.offers(ASCEND310P, 6).await[2..4], ["Ascend310P-0-2", "Ascend310P-1-0"]);
    for (pod, count, chip) in [("a", 1, "0"), ("b", 3, "1"), ("c", 1, "0")] {
        let reply = volcano.admit(&node, pod, (ASCEND310P, count), json!({})).await.unwrap();
        assert_eq!(chip_nodes(&reply), [format!("davinci{chip}:davinci{chip}")]);
        assert_eq!(reply.envs["ASCEND_VISIBLE_DEVICES"], chip);
    }
    assert_eq!(volcano.annotation("c", REAL).await, "Ascend310P-0-1");
    node.mock("raise 0 80E18402").await;
    assert_eq!(node.offers(ASCEND310P, 3).await[0], "Ascend310P-1-0");
}

#[tokio::test]
async fn a_soft_share_has_a_quota_file_for_as_long_as_its_pod_lasts() {
    let mut node = Node::new(SERVER);
    let volcano = Volcano::serve(&node).await;
    let folder = format!("--soft-share-dir={}", node.path("soft").display());
    let flags = [VOLCANO[0], VOLCANO[1], "--share-count=100", &folder];
    node.start(&flags);
    node.offers(ASCEND910, 800).await;
    let mut files = Vec::new();
    for (pod, cores) in [("a", 30), ("b", 70)] {
        let quota = quota("Ascend910-6", &cores.to_string(), " 2048", "Elastic");
        let reply = volcano.admit(&node, pod, (ASCEND910, cores), quota).await.unwrap();
        assert_eq!(chip_nodes(&reply), ["davinci6:davinci6"]);
        let [.., shared, own] = &reply.mounts[..] else { panic!("{reply:?}") };
        assert_eq!((&*own.container_path, own.read_only), ("/etc/enpu/vcann-rt/", true));
        let die = shared.container_path.strip_prefix("/dev/shm/").unwrap();
        assert!(!shared.read_only && node.path(&format!("soft/6/{die}")).is_file());
        let file = std::path::Path::new(&own.host_path).join("npu_info.config");
        let expected = format!(
            "physical-npu-id=6\nvirtual-npu-id={}\naicore-quota={cores}\nmemory-quota=2048\n\
             shm-id={die}\nscheduling-policy=2",
            files.len()
        );
        assert_eq!(fs::read_to_string(&file).unwrap(), expected);
        files.push(file);
    }
    assert_eq!(volcano.annotation("b", REAL).await, "Ascend910-6");
    let free = |chips: &[u32]| {
        Vec::from_iter(chips.iter().map(|chip| format!("Ascend910-{chip}"))).join(",")
    };
    volcano.reports(ASCEND910, &free(&[0, 1, 2, 3, 4, 5, 7])).await;

    node.stop(Signal::SIGKILL).await;
    volcano.delete(&node, "a");
    node.start(&flags);
    eventually("a's folder to go", async || (!files[0].parent()?.exists()).then_some(())).await;
    volcano.reports(ASCEND910, &free(&[0, 1, 2, 3, 4, 5, 6, 7])).await;
    assert!(files[1].exists());

    node.offers(ASCEND910, 800).await;
    let bad = [
        (quota("Ascend910-6", "40", "1", "elastic"), "has 30% free"),
        (quota("Ascend910-6", "40", "1", "best-effort"), "under the policy elastic"),
        (quota("Ascend910-0", "40", "9999999", "elastic"), "MiB free"),
        (quota("Ascend910-0", "40", "1\nshm-id=x", "elastic"), "not a whole number"),
        (quota("Ascend910-0", "100", "1", "elastic"), "and it asks for 40"),
        (quota("Ascend910-0", "40", "1", "mine"), "is not one of"),
        (quota("Ascend910-0,Ascend910-1", "40", "1", "elastic"), "must name one chip"),
        (json!({}), "has no annotation"),
    ];
    for (number, (quota, why)) in bad.into_iter().enumerate() {
        let name = format!("bad-{number}");
        let refusal = volcano.admit(&node, &name, (ASCEND910, 40), quota).await.unwrap_err();
        assert!(refusal.starts_with("not get valid pod") && refusal.contains(why), "{refusal}");
    }
    assert_eq!(fs::read_dir(node.path("soft/pods")).unwrap().count(), 1);

    node.stop(Signal::SIGKILL).await;
    volcano.delete(&node, "b");
    fs::write(node.path("soft/notes"), "").unwrap();
    node.succeed(&format!("cleanup {} --cdi-dir=cdi --job-files-root=user", flags.join(" "))).await;
    assert_eq!(fs::read_dir(node.path("soft")).unwrap().count(), 1);
}

#[tokio::test]
async fn mixed_cards_are_resources_of_their_own_and_never_go_through_the_runtime() {
    let mut node = Node::bare(&format!("{}products: {{2: Atlas 300V Pro}}\n", machine_file(CARDS)));
    node.kubelet.start().unwrap();
    let mut run = node.command(&["run", "--mixed-insert"]);
    node.agent = Some(node.spawn(run.env("ASCEND_DOCKER_RUNTIME", "True")));
    let resource = "huawei.com/Ascend310P-VPro";
    node.offers("huawei.com/Ascend310P-IPro", 3).await;
    assert_eq!(node.offers(resource, 1).await, ["Ascend310P-VPro-2"]);
    let (_, reply) = node.kubelet.admit("video", resource, 1).await.unwrap();
    assert_eq!((chip_nodes(&reply), reply.envs.len()), (vec!["davinci2:davinci2".into()], 0));

    node.stop(Signal::SIGKILL).await;
    node.kubelet.remove("video");
    let report = node.succeed("cleanup --kubelet=false --cdi-dir=cdi --job-files-root=user").await;
    assert_eq!(report.matches("plugins/Ascend310P-").count(), 2, "{report}");
}

#[tokio::test]
async fn a_mode_that_is_ruled_out_is_refused_by_name() {
    let node = Node::new(SERVER);
    let soft = "--share-count=100 --soft-share-dir";
    for (flags, words) in [
        ("--dra --volcano", "dra conflicts with volcano"),
        ("--dra --share-count=2", "dra conflicts with share-count"),
        ("--dra --mixed-insert", "dra conflicts with mixed-insert"),
        ("--dra --inject=runtime", "dra conflicts with inject=runtime"),
        ("--dra --kubelet=false", "dra needs kubelet on"),
        ("--dynamic-vnpu", "dynamic-vnpu needs volcano or dra"),
        ("--dynamic-vnpu --volcano --share-count=2", "dynamic-vnpu conflicts with share-count"),
        ("--mixed-insert --volcano", "mixed-insert conflicts with volcano"),
        ("--share-count=2 --volcano", "needs soft-share-dir, or volcano off"),
        (&format!("{soft}=/a"), "soft-share-dir needs volcano"),
        (&format!("{soft}=a --volcano"), "needs an absolute path"),
    ] {
        let refusal = node.fail(&format!("run --node-name=node {flags}")).await;
        assert!(refusal.contains(words), "{flags}: {refusal}");
    }
    assert!(node.calls().is_empty());
    let report = text(&node.output("doctor --share-count=2").await.stdout);
    assert!(report.contains("share-count conflicts with the hardware"), "{report}");
}
