//! Clients that connect to the agent's Unix sockets and say nothing.

use std::fs;
use std::path::Path;

use nix::sys::resource::{Resource, getrlimit, setrlimit};
use npu_kubelet::device_plugin::Empty;
use npu_kubelet::device_plugin::device_plugin_client::DevicePluginClient;
use npu_kubelet::plugin_registration::InfoRequest;
use npu_kubelet::plugin_registration::registration_client::RegistrationClient;
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::dra::Cluster;
use crate::node::*;

const CLIENTS: usize = 200;

async fn flood(socket: &Path) -> Vec<UnixStream> {
    let (_, hard) = getrlimit(Resource::RLIMIT_NOFILE).unwrap();
    setrlimit(Resource::RLIMIT_NOFILE, hard, hard).unwrap();
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        // This fails while the kernel's queue is full.
        clients.push(
            eventually("a connection", async || UnixStream::connect(socket).await.ok()).await,
        );
    }
    clients
}

/// Call it after a later client has been answered, when the agent has accepted the whole flood.
fn assert_few_descriptors(node: &Node) {
    let open = fs::read_dir(format!("/proc/{}/fd", node.pid())).unwrap().count();
    assert!(open < CLIENTS * 3 / 4, "{open} descriptors");
}

#[tokio::test]
async fn they_cut_no_stream_of_kubelet_and_keep_no_caller_out() {
    let node = Node::running(SERVER, &[]).await;
    let endpoint = node.kubelet.view().borrow().plugins[ASCEND910].endpoint.clone();
    let socket = node.path("plugins").join(endpoint);
    let _silent = (flood(&socket).await, flood(&node.path("admin.sock")).await);

    let mut newcomer = DevicePluginClient::new(npu_kubelet::connect(&socket).await.unwrap());
    timeout(PATIENCE, newcomer.get_device_plugin_options(Empty {})).await.unwrap().unwrap();
    node.succeed("cordon 0").await;
    assert_few_descriptors(&node);
    node.unhealthy(&[0]).await;
    assert_eq!(node.admit("job", 7).await, [1, 2, 3, 4, 5, 6, 7]);
    assert_eq!(node.kubelet.view().borrow().registrations, 1);
}

#[tokio::test]
async fn nor_do_clients_that_call_once_and_stay() {
    let node = Node::running(SERVER, &[]).await;
    let endpoint = node.kubelet.view().borrow().plugins[ASCEND910].endpoint.clone();
    let socket = node.path("plugins").join(endpoint);
    let mut clients = Vec::new();
    for _ in 0..CLIENTS {
        let mut client = DevicePluginClient::new(npu_kubelet::connect(&socket).await.unwrap());
        timeout(PATIENCE, client.get_device_plugin_options(Empty {})).await.unwrap().unwrap();
        clients.push(client);
    }
    assert_few_descriptors(&node);
    node.mock("raise 2 80E18402").await;
    node.unhealthy(&[2]).await;
    assert_eq!(node.kubelet.view().borrow().registrations, 1);
}

#[tokio::test]
async fn they_do_not_close_kubelets_idle_connection_to_the_dra_driver() {
    let mut cluster = Cluster::new(SERVER).await;
    cluster.start(&[]).await;
    let mut registry = fs::read_dir(cluster.node.path("kubelet/plugins_registry")).unwrap();
    let socket = registry.next().unwrap().unwrap().path();
    let dial = async || RegistrationClient::new(npu_kubelet::connect(&socket).await.unwrap());
    let mut kubelet = dial().await;
    kubelet.get_info(InfoRequest {}).await.unwrap();

    let _silent = flood(&socket).await;
    timeout(PATIENCE, dial().await.get_info(InfoRequest {})).await.unwrap().unwrap();
    assert_few_descriptors(&cluster.node);
    kubelet.get_info(InfoRequest {}).await.unwrap();
}
