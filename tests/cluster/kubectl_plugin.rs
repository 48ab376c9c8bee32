//! `kubectl npu` through the real kubectl, with the example roles. These checks run in other tests' labs.

use serde_json::{Value, json};

use crate::lab::{REPOSITORY, eventually};
use crate::node::{BINARY, Node, pod};

pub fn npu(node: &Node, line: &str) -> Result<String, String> {
    node.try_sh(&format!("ln -sf '{BINARY}' kubectl-npu; PATH=$PWD:$PATH kubectl npu {line}"))
}

/// Waits until this is the first cause that `why` gives, and returns the answer.
pub fn why(node: &Node, arguments: &str, cause: &str) -> Value {
    eventually(&format!("{cause} for {arguments}"), || {
        let answer: Value =
            serde_json::from_str(&npu(node, &format!("why {arguments} --json")).unwrap()).unwrap();
        (answer["findings"][0]["cause"] == cause).then_some(answer)
    })
}

/// Needs a node with 8 fit and free chips, and leaves it so.
pub fn an_operator_and_a_user_find_out_what_is_wrong(node: &Node) {
    const OPERATOR: &str = "--as=li --as-group=npu-operators";
    const USER: &str = "--as=wang --as-group=npu-users";
    node.sh(&format!(
        "cd '{REPOSITORY}/deploy/examples/roles'; kubectl apply -f operator.yaml -f user.yaml"
    ));
    let mut refused = pod("refused", 8);
    refused["spec"]["nodeName"] = json!("lab");
    node.run(&pod("stuck", 1));
    assert!(npu(node, &format!("why stuck {USER}")).unwrap().contains("Nothing is wrong"));
    node.mock("raise 0 80E18402");
    node.allocatable(7);
    node.apply(
        &json!({"apiVersion": "v1", "kind": "List", "items": [pod("waiting", 7), refused]})
            .to_string(),
    );

    let answer = why(node, &format!("waiting {OPERATOR}"), "pods-on-faulty-chips");
    assert_eq!(answer["findings"][0]["pods"], json!(["default/stuck"]));
    assert_eq!(answer["not_checked"], json!([]));
    why(node, &format!("waiting {USER}"), "chips-unavailable");
    why(node, &format!("refused {USER}"), "admission-no-healthy-chips");
    let answer = why(node, &format!("stuck {USER}"), "chip-faulty");
    assert!(answer["history"].to_string().contains("64 rows retired"), "{answer}");
    node.sh(&format!(
        "kubectl apply -f '{REPOSITORY}/deploy/examples/roles/user-cluster-view.yaml'"
    ));
    why(node, &format!("waiting {USER}"), "pods-on-faulty-chips");

    let status = npu(node, &format!("{OPERATOR} status --node lab")).unwrap();
    assert!(status.contains("Ascend910-0 is FAULTY"), "{status}");
    npu(node, &format!("fleet {OPERATOR}")).unwrap();
    npu(node, &format!("bundle --node lab --output lab.tar.gz {OPERATOR}")).unwrap();
    let bundled = |file: &str| node.sh(&format!("tar xzOf lab.tar.gz npu-bundle/{file}"));
    for file in ["history/history.txt", "logs/pod-0.log"] {
        assert!(bundled(file).contains("80E18402"), "{}", bundled(file));
    }
    // The lab's host may itself lack a capability, and the tools are then not run.
    let manifest = bundled("manifest.json");
    let ran_tools = bundled("environment_check/npu_info_after.txt").contains("link status: UP");
    assert!(ran_tools != manifest.contains("runs without the capabilities"), "{manifest}");
    assert!(npu(node, &format!("cordon 1 --node lab {USER}")).unwrap_err().contains("forbidden"));
    let error = npu(node, "cordon 99 --node lab").unwrap_err();
    assert!(error.starts_with("kubectl npu: ") && error.lines().count() == 1, "{error}");
    assert!(npu(node, "status --node typo").unwrap_err().contains("has no node typo"));
    assert!(npu(node, "status --watch --json --node lab | head -n 1").unwrap().starts_with('{'));
    eventually("the watch to end in the pod too", || {
        node.try_sh("grep -saq 'status.--wat[c]h' /proc/[0-9]*/cmdline").err()
    });
    client_certificates_that_rustls_refuses_work(node);

    node.sh("kubectl delete pod waiting refused stuck");
    node.mock("mend");
    node.allocatable(8);
}

/// `openssl x509 -req` makes a certificate of version 1, and ring has no P-521.
fn client_certificates_that_rustls_refuses_work(node: &Node) {
    node.sh(&format!(
        "cp $KUBECONFIG old.conf; export KUBECONFIG=old.conf
         kubectl config set-credentials lab --client-certificate=old.crt --client-key=old.key
         for key in 'genrsa -traditional 2048' 'ecparam -genkey -name secp521r1'; do
           openssl $key >old.key
           openssl req -new -key old.key -subj /O=npu-operators/CN=li |
             openssl x509 -req -CA /run/lab/ca.crt -CAkey /run/lab/ca.key -out old.crt
           '{BINARY}' why stuck
         done"
    ));
}
