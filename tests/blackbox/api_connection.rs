//! Connections to the API server that die in silence, and watches that expire.

use std::fs;
use std::net::SocketAddr;
use std::ops::RangeInclusive;

use serde_json::json;
use tokio::io::copy_bidirectional;
use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;

use crate::api_server::{ApiServer, Expiry, Flaws};
use crate::node::*;
use crate::vnpu::REAL;
use crate::vnpu::volcano::Volcano;

/// A load balancer on loopback. While it is stalled it forwards nothing and closes nothing, and the
/// connections of that time never recover.
struct Proxy {
    stalled: watch::Sender<bool>,
}

impl Proxy {
    /// Puts itself into the node's kubeconfig.
    async fn before(server: SocketAddr, node: &Node) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
        let (path, address) = (node.path("kubeconfig"), listener.local_addr().unwrap());
        let config = fs::read_to_string(&path).unwrap();
        fs::write(path, config.replace(&server.to_string(), &address.to_string())).unwrap();
        let (stalled, state) = watch::channel(false);
        tokio::spawn(async move {
            while let Ok((client, _)) = listener.accept().await {
                tokio::spawn(forward(client, server, state.clone()));
            }
        });
        Self { stalled }
    }
}

async fn forward(mut client: TcpStream, server: SocketAddr, mut stalled: watch::Receiver<bool>) {
    let mut server = TcpStream::connect(server).await.unwrap();
    tokio::select! {
        biased;
        _ = stalled.wait_for(|stalled| *stalled) => {}
        _ = copy_bidirectional(&mut client, &mut server) => return,
    }
    std::future::pending().await
}

async fn silence_is_shown_and_the_agent_catches_up(flaws: Flaws) -> ApiServer {
    let mut node = Node::new(SERVER);
    let volcano = Volcano(ApiServer::flawed(&node, flaws).await);
    let proxy = Proxy::before(volcano.0.address, &node).await;
    node.start(&["--node-name=node", QUICK_TIMEOUT]);
    volcano.reports("huawei.com/Ascend910-Unhealthy", "").await;
    eventually("a watch", async || volcano.0.is_watched_from(0).then_some(())).await;

    proxy.stalled.send_replace(true);
    volcano.inherit(&node, "job", ASCEND910, vec!["Ascend910-3".into()], json!({}));
    node.problem("API server, watch pods").await;
    proxy.stalled.send_replace(false);
    // This takes both a new watch and a write.
    assert_eq!(volcano.annotation("job", REAL).await, "Ascend910-3");
    node.status_when("no problem", |status| status["problems"] == json!([])).await;
    volcano.0
}

fn watches_last(api: &ApiServer, seconds: RangeInclusive<u32>) {
    let requests = &api.objects().requests;
    let limits: Vec<_> = seconds.map(|limit| format!("timeoutSeconds={limit}&")).collect();
    let has_limit = |request: &String| limits.iter().any(|limit| request.contains(limit));
    let mut watches = requests.iter().filter(|request| request.contains("watch="));
    assert!(watches.all(has_limit), "{requests:?}");
}

#[tokio::test]
async fn pings_find_a_silent_connection_without_more_requests() {
    watches_last(&silence_is_shown_and_the_agent_catches_up(Flaws::default()).await, 217..=290);
}

#[tokio::test]
async fn short_watches_find_a_silent_connection_without_http2() {
    let flaws = Flaws { no_http2: true, ..Flaws::default() };
    watches_last(&silence_is_shown_and_the_agent_catches_up(flaws).await, 1..=1);
}

#[tokio::test]
async fn an_expired_watch_lists_again_and_is_no_error() {
    let mut node = Node::new(SERVER);
    let volcano = Volcano::serve(&node).await;
    let api = &volcano.0;
    api.hold_watches_at(Some(0));
    node.start(&["--node-name=node"]);
    for (chip, expiry) in [Expiry::HttpStatus, Expiry::ErrorEvent].into_iter().enumerate() {
        let (pod, id, seen) = (format!("job-{chip}"), format!("Ascend910-{chip}"), api.version());
        eventually("a watch", async || api.is_watched_from(seen).then_some(())).await;
        // One harmless event ends the open watch. Only a new listing can show the pod.
        api.change_pod("ADDED", "other", |other| other["metadata"]["name"] = json!("other"));
        volcano.inherit(&node, &pod, ASCEND910, vec![id.clone()], json!({}));
        api.objects().expiry = Some(expiry);
        api.hold_watches_at(Some(seen + 1));
        assert_eq!(volcano.annotation(&pod, REAL).await, id);
        api.hold_watches_at(Some(api.version()));
    }
    assert_eq!(node.metrics().await.node("npu_agent_api_errors_total"), Some(0.0));
    let log = node.log();
    assert!(!log.contains("API server") && !log.contains("Expired"), "{log}");
}
