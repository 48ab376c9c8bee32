//! What the exporter learns from the real containerd. This runs in the lab of `drop_in.rs`.

use serde_json::json;

use crate::lab::eventually;
use crate::node::{Node, pod};

/// The pod `job` must have chip 0. `scrape` gives the page of an exporter that has containerd's
/// socket and no pod-resources.
pub fn exporter_finds_containers(node: &Node, scrape: impl Fn() -> Option<String>) {
    // The privileged pod is first, so a page that has the other one has seen both.
    for (name, chip, privileged) in [("privileged", "3", true), ("by-variable", "4", false)] {
        let mut pod = pod(name, 0);
        let container = &mut pod["spec"]["containers"][0];
        container["env"] = json!([{"name": "ASCEND_VISIBLE_DEVICES", "value": chip}]);
        container["securityContext"] = json!({"privileged": privileged});
        node.run(&pod);
    }
    let page = eventually("both pods in the exporter's series", || {
        let has_both = |page: &String| {
            let mut lines = page.lines().filter(|line| line.starts_with("container_npu_util"));
            lines.clone().any(|line| line.contains(r#"pod_name="job""#))
                && lines.any(|line| line.contains(r#"pod_name="by-variable""#))
        };
        scrape().filter(has_both)
    });
    let job = node.get("pod/job");
    let id = job["status"]["containerStatuses"][0]["containerID"].as_str().unwrap();
    let id = id.strip_prefix("containerd://").unwrap();
    let infos: Vec<_> =
        page.lines().filter(|line| line.starts_with("npu_container_info")).collect();
    // The agents' own pods are privileged and have no variable, so they are not among these.
    assert_eq!(infos.len(), 3, "{infos:#?}");
    let has =
        |words: [&str; 2]| infos.iter().any(|line| words.iter().all(|word| line.contains(word)));
    assert!(has([r#"npuID="0""#, id]), "{infos:#?}");
    assert!(has([r#"npuID="3""#, "default_privileged_main"]), "{infos:#?}");
    assert!(has([r#"npuID="4""#, "default_by-variable_main"]), "{infos:#?}");
    node.sh("kubectl delete pod privileged by-variable --wait=false");
}
