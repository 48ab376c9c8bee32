//! Pods that ask for chips through DRA.

use serde_json::{Value, json};

use super::cluster::*;

const DRIVER: &str = "npu.huawei.com";

fn job(changes: Value) -> Value {
    let container = json!({"name": "main", "resources": {"claims": [{"name": "chips"}]}});
    let spec = json!({"containers": [container], "resourceClaims": [{"name": "chips", "resourceClaimName": "own"}]});
    merged(pod("job", 0, json!({"spec": spec})), changes)
}

fn claim(name: &str, request: Value) -> Value {
    let exactly = merged(json!({"deviceClassName": DRIVER}), request);
    json!({
        "kind": "ResourceClaim",
        "metadata": {"name": name, "namespace": "ml"},
        "spec": {"devices": {"requests": [{"name": "chips", "exactly": exactly}]}},
    })
}

fn allocated(name: &str) -> Value {
    let result =
        json!({"request": "chips", "driver": DRIVER, "pool": "a", "device": "ascend910-1"});
    merged(
        claim(name, json!({})),
        json!({"status": {"allocation": {"devices": {"results": [result]}}}}),
    )
}

fn slice() -> Value {
    let devices = [0, 1].map(|chip| json!({"name": format!("ascend910-{chip}"), "attributes": {"type": {"string": "chip"}}}));
    json!({"kind": "ResourceSlice", "metadata": {}, "spec": {"driver": DRIVER, "pool": {"name": "a"}, "devices": devices}})
}

fn dra_node(changes: Value) -> Value {
    merged(node("a", json!({"status": {"capacity": null, "allocatable": null}})), changes)
}

#[tokio::test]
async fn a_claim_that_gets_no_chips() {
    let selector = json!({"selectors": [{"cel": {"expression": "memory > 1Ti"}}]});
    let tainted = json!({"spec": {"taints": [{"key": "team", "effect": "NoSchedule"}]}});
    let own = |request| claim("own", request);
    for (objects, changes, cause, words) in [
        (vec![slice()], json!({}), "claim-missing", "ResourceClaim own does not exist"),
        (vec![own(json!({}))], json!({}), "unknown-resource", "`dra` is on"),
        (vec![slice(), own(json!({"count": 3}))], json!({}), "too-many-chips", "has 2 devices"),
        (
            vec![slice(), own(json!({"count": 2})), allocated("other")],
            json!({}),
            "chips-taken",
            "Other claims",
        ),
        (vec![slice(), own(selector)], json!({}), "claim-unmatched", "memory > 1Ti"),
        (
            vec![slice(), own(json!({"deviceClassName": "npu"}))],
            json!({}),
            "claim-unmatched",
            "deviceClassName",
        ),
        (vec![slice(), own(json!({}))], tainted, "taint", "team"),
    ] {
        let answer = why(objects.into_iter().chain([job(json!({})), dra_node(changes)])).await;
        answer.has_causes(&[cause]).says(words);
    }
    let from_template = json!({"spec": {"resourceClaims": [{"name": "chips", "resourceClaimTemplateName": "typo"}]}});
    why([job(from_template)]).await.has_causes(&["claim-missing"]).says("Template typo");
    why([pod("job", 1, json!({})), dra_node(json!({}))])
        .await
        .has_causes(&["unknown-resource"])
        .says("through a ResourceClaim");
}

#[tokio::test]
async fn a_claim_whose_chip_is_unfit() {
    let bound = job(json!({"spec": {"nodeName": "a"}}));
    let refusal = event("FailedPrepareDynamicResources", "Ascend910-1 is unfit: HBM", 1);
    let answer = why([bound, allocated("own"), with_fault(dra_node(json!({})), 1), refusal]).await;
    answer.has_causes(&["chip-faulty", "claim-not-prepared"]).says("It was given Ascend910-1.");
}
