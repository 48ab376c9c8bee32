use std::fs;

use nix::sys::signal::Signal;
use npu_kubelet::device_plugin::PreStartContainerRequest;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::UnixStream;
use tokio::time::timeout;

use crate::node::*;

fn sockets(node: &Node) -> Vec<String> {
    let entries = fs::read_dir(node.path("plugins")).unwrap();
    let names = entries.map(|entry| entry.unwrap().file_name().into_string().unwrap());
    names.filter(|name| name != "kubelet.sock").collect()
}

fn endpoint(node: &Node) -> String {
    node.kubelet.view().borrow().plugins[ASCEND910].endpoint.clone()
}

#[tokio::test]
async fn k1_it_registers_when_kubelet_appears_with_the_same_ids_at_every_boot() {
    let mut node = Node::bare(machine_file("atlas-300i-pro"));
    for _boot in 0..2 {
        // No timer can find the socket in time, so only noticing it can.
        node.start(&["--poll-interval=30m", "--answer-timeout=1h"]);
        node.not_ready("is not registered with kubelet: cannot reach").await;
        node.kubelet.start().unwrap();
        node.ready().await;
        node.unhealthy(&[]).await;

        let ids = node.kubelet.view().borrow().allocatable("huawei.com/Ascend310P");
        assert_eq!(ids, ["Ascend310P-0", "Ascend310P-2", "Ascend310P-3", "Ascend310P-5"]);
        assert_eq!(node.history(), [NONE], "the first list is already healthy");
        node.stop(Signal::SIGKILL).await;
        node.kubelet.stop();
    }
}

#[tokio::test]
async fn k2_the_new_instance_registers_again_when_the_old_one_takes_it_down() {
    let mut node = Node::running(SERVER, &[]).await;
    let old_socket = endpoint(&node);
    let mut old = node.agent.take().unwrap();
    node.start(&["--admin-socket=new.sock", "--state-dir=new-state"]);
    node.kubelet_sees("two streams", |view| view.open_streams == 2).await;
    assert!(sockets(&node).contains(&old_socket), "the other instance's socket stays");

    signal(old.id().unwrap(), Signal::SIGTERM);
    assert!(old.wait().await.unwrap().success());
    node.kubelet_sees("a third registration", |view| view.registrations == 3).await;
    node.mock("raise 4 80E18402").await;
    node.unhealthy(&[4]).await;
    assert_eq!(sockets(&node), [endpoint(&node)]);
}

#[tokio::test]
async fn k3_kubelet_is_answered_while_every_driver_call_hangs() {
    let node = Node::running(SERVER, &["--answer-timeout=1h"]).await;
    node.mock("hang").await;
    assert_eq!(node.admit("job", 2).await, [0, 1]);
    let mut plugin = node.kubelet.view().borrow().plugins[ASCEND910].client.clone();
    let request = PreStartContainerRequest { device_ids: vec!["Ascend910-0".into()] };
    assert!(plugin.pre_start_container(request).await.is_ok());
}

#[tokio::test]
async fn k4_any_run_of_restarts_leaves_one_stream_that_began_with_the_current_list() {
    let mut node = Node::running(SERVER, &[]).await;
    node.mock("raise 2 80E18402").await;
    node.unhealthy(&[2]).await;
    node.kubelet.forget_lists();

    let mut random = fastrand::Rng::with_seed(4);
    for _ in 0..24 {
        let before = node.kubelet.view().borrow().registrations;
        match random.u8(0..4) {
            0 => node.kubelet.start().unwrap(),
            1 => node.kubelet.replace_sockets().unwrap(),
            2 => {
                node.kubelet.stop();
                let _ = fs::remove_dir_all(node.path("plugins"));
                node.kubelet.start().unwrap();
            }
            _ => (0..3).for_each(|_| node.kubelet.start().unwrap()),
        }
        if random.bool() {
            node.kubelet_sees("a registration", |view| view.registrations > before).await;
        }
    }
    node.unhealthy(&[2]).await;
    assert!(node.history().iter().all(|unhealthy| unhealthy == &[2]), "{:?}", node.history());
    node.mock("mend").await;
    node.unhealthy(&[]).await;
    node.kubelet_sees("one stream", |view| view.open_streams == 1 && view.plugins.len() == 1).await;
    assert_eq!(sockets(&node), [endpoint(&node)]);
}

#[tokio::test]
async fn it_registers_again_when_only_its_own_socket_is_removed() {
    let node = Node::running(SERVER, &[]).await;
    fs::remove_file(node.path("plugins").join(endpoint(&node))).unwrap();
    node.kubelet_sees("a second registration", |view| view.registrations == 2).await;
    node.unhealthy(&[]).await;
}

/// By hand, since no client built on `h2` can send a path as its authority.
#[tokio::test]
async fn k5_every_form_of_authority_is_accepted() {
    let node = Node::running(SERVER, &[]).await;
    let socket = node.path("plugins").join(endpoint(&node));
    let frame = |kind: u8, flags: u8, stream: u8, payload: &[u8]| {
        [&[0, 0, payload.len() as u8, kind, flags, 0, 0, 0, stream], payload].concat()
    };
    for authority in ["localhost", "/var/lib/kubelet/x.sock", "%2Fvar%2Flib%2Fkubelet%2Fx.sock"] {
        let headers = [
            (":method", "POST"),
            (":scheme", "http"),
            (":path", "/v1beta1.DevicePlugin/GetDevicePluginOptions"),
            (":authority", authority),
            ("content-type", "application/grpc"),
            ("te", "trailers"),
        ];
        let indexed_literal = |(name, value): (&str, &str)| {
            [&[0x40, name.len() as u8], name.as_bytes(), &[value.len() as u8], value.as_bytes()]
                .concat()
        };
        let request = [
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n".to_vec(),
            frame(4, 0, 0, &[]),
            frame(1, 4, 1, &headers.map(indexed_literal).concat()),
            frame(0, 1, 1, &[0; 5]),
        ];
        let mut stream = UnixStream::connect(&socket).await.unwrap();
        stream.write_all(&request.concat()).await.unwrap();
        let body = loop {
            let mut head = [0; 9];
            timeout(PATIENCE, stream.read_exact(&mut head)).await.unwrap().unwrap();
            let mut payload = vec![0; head[2].into()];
            stream.read_exact(&mut payload).await.unwrap();
            assert!(![3, 7].contains(&head[3]), "{authority} was reset");
            if head[3] == 0 {
                break payload;
            }
        };
        assert_eq!(body, [0, 0, 0, 0, 2, 0x10, 1], "field 2, preferred allocation, is true");
    }
}

#[tokio::test]
async fn sigterm_ends_the_agent_and_its_probe_and_removes_its_sockets() {
    let mut node = Node::running(SERVER, &[]).await;
    node.mock("hang").await;
    let probe = node.probes()[0];
    assert_eq!(node.stop(Signal::SIGTERM).await.code(), Some(0));
    assert_eq!(sockets(&node), [""; 0]);
    assert!(!node.path("admin.sock").exists());
    ended(probe).await;
}

#[tokio::test]
async fn a_hung_probe_dies_with_a_killed_agent() {
    let mut node = Node::running(SERVER, &[]).await;
    let probe = node.probes()[0];
    signal(probe, Signal::SIGSTOP);
    node.stop(Signal::SIGKILL).await;
    ended(probe).await;
}

async fn ended(pid: u32) {
    let running = || {
        fs::read_to_string(format!("/proc/{pid}/status"))
            .is_ok_and(|status| !status.contains("zombie"))
    };
    eventually("the probe to end", async || (!running()).then_some(())).await;
}
