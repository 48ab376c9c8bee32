//! The agent's admin socket. It works without kubelet and the API server.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use serde_json::{Value, json};

use super::api::items;
use super::testbed::Testbed;
use crate::lab::stdout;

/// In the agent's container.
pub const ADMIN_SOCKET: &str = "run/npu-agent/admin.sock";
const ANSWER_LIMIT: Duration = Duration::from_secs(20);

impl Testbed {
    fn admin_socket(&self) -> Option<PathBuf> {
        Some(self.process_file(self.pid_of("run")?, "root").join(ADMIN_SOCKET))
    }

    /// Runs the agent's command line.
    pub fn command(&self, line: &str) -> Result<String, String> {
        let socket = self.admin_socket().ok_or("no agent is running")?;
        let mut command = Command::new(self.node.scratch("npu-agent"));
        command.args(line.split(' ')).env("NPU_AGENT_ADMIN_SOCKET", socket);
        stdout(command.output().unwrap())
    }

    /// What `status --json` prints, or `None` while the agent is away or lists no chips. This is
    /// needed several times a second, so it asks the socket and starts no process.
    pub fn status(&self) -> Option<Value> {
        let mut stream = UnixStream::connect(self.admin_socket()?).ok()?;
        stream.set_read_timeout(Some(ANSWER_LIMIT)).unwrap();
        let request = format!("{}\n", json!({"command": "status"}));
        let mut reply = Vec::new();
        stream.write_all(request.as_bytes()).and_then(|()| stream.read_to_end(&mut reply)).ok()?;
        let status = serde_json::from_slice::<Value>(&reply).ok()?["Ok"].take();
        (!items(&status["chips"]).is_empty()).then_some(status)
    }
}

pub fn reasons(status: &Value, chip: u32) -> &[Value] {
    items(&status["chips"][chip as usize]["reasons"])
}

pub fn has_reason(status: &Value, chip: u32, kind: &str) -> bool {
    reasons(status, chip).iter().any(|reason| reason["kind"] == kind)
}
