//! The checks of what else the cluster runs: ClusterD, kubelet's release and the runtime.

use std::fs;
use std::sync::{Arc, Mutex};

use axum::Router;
use axum::http::{StatusCode, Uri};
use serde_json::{Value, json};

use super::{Report, doctor, put};
use crate::node::*;

/// What an API server lists, by kind. It forbids any other kind.
#[derive(Clone, Default)]
struct Lists(Arc<Mutex<Value>>);

impl Lists {
    async fn serve(node: &Node) -> Self {
        let lists = Self::default();
        let shared = lists.clone();
        let routes = Router::new().fallback(move |uri: Uri| async move {
            match &shared.0.lock().unwrap()[uri.path().rsplit('/').next().unwrap()] {
                Value::Null => (StatusCode::FORBIDDEN, "forbidden".to_owned()),
                items => (StatusCode::OK, json!({"metadata": {}, "items": items}).to_string()),
            }
        });
        tokio::spawn(axum::serve(node.api_listener().await, routes).into_future());
        lists
    }

    fn set(&self, lists: Value) {
        *self.0.lock().unwrap() = lists;
    }

    fn set_node(&self, info: Value) {
        self.set(json!({"nodes": [{"metadata": {"name": "node"}, "status": {"nodeInfo": info}}]}));
    }
}

async fn with_flag(node: &Node, flag: &str) -> Report {
    doctor(node, &["--node-name=node", "--driver-library=/dev/null", flag]).await
}

#[tokio::test]
async fn under_volcano_a_repeat_offender_rule_that_nobody_applies_is_named() {
    const NOBODY: &str = "nobody applies the repeat-offender rule";
    const CURE: &str = "repeat-offenders: {enabled: true}";
    let node = Node::new(SERVER);
    with_flag(&node, "--volcano").await.has("clusterd", "warn", &["cannot tell", "not reached"]);
    let server = Lists::serve(&node).await;
    let one = json!([{"metadata": {"name": "clusterd"}}]);
    for (lists, status, words) in [
        (json!({"pods": one, "configmaps": one}), "pass", &["ClusterD runs"][..]),
        (json!({"pods": one, "configmaps": []}), "warn", &[NOBODY, "from 26.0", CURE]),
        (json!({"pods": one}), "warn", &["cannot tell", "clusterd-config-cm"]),
        (json!({"configmaps": one}), "warn", &["cannot tell", "cannot list pods"]),
        (json!({"pods": [], "configmaps": one}), "warn", &[NOBODY, "Install ClusterD", CURE]),
    ] {
        server.set(lists);
        with_flag(&node, "--volcano").await.has("clusterd", status, words);
    }
    with_flag(&node, "--volcano=false").await.has("clusterd", "skipped", &["only with volcano"]);

    for (enabled, status) in [(true, "pass"), (false, "skipped")] {
        let settings =
            format!("volcano: true\npolicy: {{repeat-offenders: {{enabled: {enabled}}}}}");
        fs::write(node.path("settings.yaml"), settings).unwrap();
        with_flag(&node, "--config=settings.yaml").await.has("clusterd", status, &[]);
    }
}

#[tokio::test]
async fn dra_is_warned_of_on_the_kubelets_that_deadlock() {
    let node = Node::new(SERVER);
    let server = Lists::serve(&node).await;
    for (version, status, words) in [
        ("v1.33.9", "fail", "turn dra off"),
        ("v1.34.0", "warn", "kubernetes#133920"),
        ("v1.34.2", "pass", "v1.34.2"),
        ("v1.34.10-eks-1", "pass", "v1.34.10"),
        ("v1.35.0", "pass", "v1.35.0"),
        ("custom", "warn", "cannot be read"),
        ("v1.34.1+k3s1", "warn", "1.34.2 or later"),
    ] {
        server.set_node(json!({"kubeletVersion": version}));
        with_flag(&node, "--dra").await.has("dra", status, &[words]);
    }
    with_flag(&node, "--dra=false").await.has("dra", "skipped", &[]);
}

#[tokio::test]
async fn cdi_is_warned_of_on_a_docker_node_even_if_docker_has_it_on() {
    let node = Node::new(SERVER);
    let server = Lists::serve(&node).await;
    server.set_node(json!({"containerRuntimeVersion": "docker://28.2.2"}));
    for flag in ["--inject=cdi", "--dra"] {
        with_flag(&node, flag).await.has("cdi", "warn", &["cri-dockerd", "inject=devices"]);
    }
    with_flag(&node, "--inject=devices").await.has("cdi", "skipped", &[]);
    put(&node, "/etc/docker/daemon.json", r#"{"features": {"cdi": false}}"#);
    with_flag(&node, "--inject=cdi").await.has("cdi", "fail", &["has CDI off", "cri-dockerd"]);
}
