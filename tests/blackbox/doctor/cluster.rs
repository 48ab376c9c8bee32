//! The checks of the API server, the clock and certificates.

use std::fs;
use std::net::TcpListener;

use super::{Report, doctor, put};
use crate::api_server::{ApiServer, Flaws};
use crate::certificates::self_signed;
use crate::node::*;

/// No driver is needed, and none is quicker.
async fn as_node(node: &Node, flags: &[&str]) -> Report {
    doctor(
        node,
        &[&["--node-name=node", "--driver-library=/dev/null", "--job-files-root=none"], flags]
            .concat(),
    )
    .await
}

#[tokio::test]
async fn a_sound_cluster_passes_under_the_right_name() {
    let node = Node::new(SERVER);
    ApiServer::serve(&node).await;
    (as_node(&node, &["--inject=cdi"]).await)
        .has("api-server", "pass", &["has node node"])
        .has("rbac", "pass", &["all 16"])
        .has("clock", "pass", &[])
        .has("certificates", "pass", &["3 read"])
        .has("cdi", "pass", &["containerd 2.1.0"]);
    doctor(&node, &["--node-name=typo"]).await.has("api-server", "fail", &["spec.nodeName"]);
}

#[tokio::test]
async fn only_what_the_enabled_features_call_is_required() {
    let node = Node::new(SERVER);
    let denied = &[("get", "pods"), ("create", "configmaps"), ("update", "configmaps")];
    ApiServer::flawed(&node, Flaws { denied, ..Flaws::default() }).await;
    as_node(&node, &["--mindcluster=false"]).await.has("rbac", "pass", &["all 7"]);
    (as_node(&node, &["--volcano"]).await)
        .has("rbac", "fail", &["Role in kube-system", "[configmaps], verbs: [create, update]"])
        .has("rbac", "fail", &["may not get pods", "ClusterRole"]);
}

#[tokio::test]
async fn each_way_of_not_reaching_the_api_server_has_its_cure() {
    let node = Node::new(SERVER);
    as_node(&node, &[]).await.has("api-server", "fail", &["KUBECONFIG"]).has(
        "rbac",
        "skipped",
        &[],
    );
    let server = ApiServer::flawed(&node, Flaws { unauthorized: true, ..Flaws::default() }).await;
    as_node(&node, &[]).await.has("api-server", "fail", &["credentials were refused"]);

    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let config = fs::read_to_string(node.path("kubeconfig")).unwrap();
    let config =
        config.replace(&server.address.to_string(), &silent.local_addr().unwrap().to_string());
    fs::write(node.path("kubeconfig"), config).unwrap();
    as_node(&node, &[QUICK_TIMEOUT]).await.has("api-server", "fail", &["within 2s", "kube-proxy"]);
}

#[tokio::test]
async fn a_clock_that_differs_is_measured() {
    let node = Node::new(SERVER);
    for (seconds_ahead, status, side) in [(40, "warn", "s behind"), (-600, "fail", "s ahead of")] {
        ApiServer::flawed(&node, Flaws { seconds_ahead, ..Flaws::default() }).await;
        as_node(&node, &[]).await.has("clock", status, &[side, "set-ntp"]);
    }
}

#[tokio::test]
async fn certificates_near_their_end_or_past_it_are_named() {
    let node = Node::new(SERVER);
    ApiServer::flawed(&node, Flaws { days: Some(9), ..Flaws::default() }).await;
    (as_node(&node, &[]).await)
        .has("certificates", "warn", &["the cluster CA ends", "our client certificate ends"])
        .has("certificates", "warn", &["the API server's certificate ends", "in 9 days"]);
    ApiServer::flawed(&node, Flaws { days: Some(-2), ..Flaws::default() }).await;
    as_node(&node, &[]).await.has("api-server", "fail", &["check-expiration"]);

    let pem = |days| self_signed(days).0.pem();
    put(&node, "/etc/kubernetes/pki/ca.crt", &(pem(-2) + &pem(300)));
    doctor(&node, &[]).await.has("certificates", "pass", &["pki/ca.crt"]);
    put(&node, "/etc/kubernetes/pki/etcd/server.crt", &pem(-2));
    put(&node, "/var/lib/kubelet/pki/kubelet-client-current.pem", &pem(3));
    (doctor(&node, &[]).await)
        .has("certificates", "fail", &["etcd/server.crt ended", "kubeadm certs renew"])
        .has("certificates", "fail", &["in 3 days", "rotateCertificates"]);
}
