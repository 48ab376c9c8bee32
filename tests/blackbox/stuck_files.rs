//! Files that never answer. Opening a named pipe blocks as a dead mount does.

use std::fs::{self, File};
use std::io::{self, Write};
use std::path::Path;

use nix::fcntl::{FcntlArg, fcntl};
use nix::sys::signal::Signal;
use nix::sys::stat::Mode;
use nix::unistd::mkfifo;

use crate::node::*;

fn make_stuck(path: &Path) {
    let pipe = path.with_extension("pipe");
    mkfifo(&pipe, Mode::S_IRWXU).unwrap();
    fs::rename(pipe, path).unwrap();
}

#[tokio::test]
async fn a_stuck_cdi_spec_is_a_problem_until_it_answers_and_delays_nothing_else() {
    let node = Node::running(SERVER, &["--inject=cdi", "--cdi-dir=cdi"]).await;
    let spec = node.path("cdi/npu-agent-huawei.com-Ascend910.json");
    make_stuck(&spec);
    node.problem("cannot write the CDI specs in cdi: the file system has not answered").await;
    node.mock("raise 0 80E18402").await;
    node.unhealthy(&[0]).await;
    assert_eq!(node.admit("job", 7).await, [1, 2, 3, 4, 5, 6, 7]);

    drop(File::options().write(true).open(&spec).unwrap());
    node.status_when("its end", |status| !status["problems"].to_string().contains("CDI")).await;
    assert!(spec.is_file());
}

#[tokio::test]
async fn a_stuck_file_of_the_driver_is_a_problem_and_delays_neither_faults_nor_the_stop() {
    let mut node = Node::new("atlas-350");
    let topology = node.host_path("/usr/local/Ascend/driver/topo/950/atlas_350_3.json");
    fs::create_dir_all(topology.parent().unwrap()).unwrap();
    make_stuck(&topology);
    node.start(&["--node-name=node"]);
    node.unhealthy(&[]).await;
    node.mock("raise 0 80E18402").await;
    node.unhealthy(&[0]).await;
    node.problem("rank tables may be incomplete: the file system has not answered").await;
    assert!(node.stop(Signal::SIGTERM).await.success());
}

#[tokio::test]
async fn sigterm_ends_an_agent_whose_start_is_stuck() {
    let mut node = Node::new(SERVER);
    let certificate = node.path("tls.crt");
    make_stuck(&certificate);
    node.start(&["--tls-cert-file=tls.crt", "--tls-key-file=tls.key"]);
    // This returns once the agent has opened the pipe. Its read then waits for us.
    let _writer = File::options().write(true).open(certificate).unwrap();
    assert_eq!(node.stop(Signal::SIGTERM).await.code(), Some(1));
}

#[tokio::test]
async fn a_log_that_nobody_reads_delays_nothing_and_catches_up() {
    let mut node = Node::new(SERVER);
    let (mut reader, mut writer) = io::pipe().unwrap();
    let capacity = fcntl(&writer, FcntlArg::F_GETPIPE_SZ).unwrap();
    writer.write_all(&vec![b'\n'; capacity as usize]).unwrap();
    node.agent = Some(node.command(&["run"]).stderr(writer).spawn().unwrap());
    node.unhealthy(&[]).await;
    node.mock("raise 0 80E18402").await;
    node.unhealthy(&[0]).await;
    assert_eq!(node.admit("job", 7).await, [1, 2, 3, 4, 5, 6, 7]);

    let mut copy = File::create(node.path("log")).unwrap();
    std::thread::spawn(move || io::copy(&mut reader, &mut copy));
    let place = |words| node.log().find(words);
    let allocated = eventually("the last line", async || place("allocated")).await;
    assert!(place("starting").unwrap() < place("chip withheld").unwrap());
    assert!(place("chip withheld").unwrap() < allocated);
}
