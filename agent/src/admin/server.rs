//! The agent's end of the admin socket.

use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::json;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};

use super::Request;
use npu_agent_model::Action;
use npu_agent_engine::EngineHandle;
use npu_agent_engine::policy::explain::explain;
use npu_agent_telemetry::status::Status;
use npu_agent_engine::NodeReader;

const MAX_REQUEST_BYTES: u64 = 16 << 10;
const STATUS_PATIENCE: Duration = Duration::from_secs(1);
const COMMAND_PATIENCE: Duration = Duration::from_secs(10);
const EXCHANGE_LIMIT: Duration = Duration::from_secs(15);

pub struct Server {
    listener: UnixListener,
    path: PathBuf,
}

impl Server {
    pub fn bind(path: &Path) -> Result<Self> {
        let bind = || {
            fs::create_dir_all(path.parent().unwrap_or(path))?;
            if path.metadata().is_ok_and(|file| file.file_type().is_socket()) {
                let answers = std::os::unix::net::UnixStream::connect(path).is_ok();
                ensure!(!answers, "another agent is using it");
                fs::remove_file(path)?;
            }
            let listener = UnixListener::bind(path)?;
            fs::set_permissions(path, Permissions::from_mode(0o600))?;
            Ok(Self { listener, path: path.to_owned() })
        };
        bind().with_context(|| format!("cannot make the admin socket {}", path.display()))
    }

    pub async fn serve(self, engine: EngineHandle, reader: NodeReader) -> Result<()> {
        loop {
            match self.listener.accept().await {
                Ok((stream, _)) => drop(tokio::spawn(timeout(
                    EXCHANGE_LIMIT,
                    exchange(stream, engine.clone(), reader.clone()),
                ))),
                // Out of descriptors: accepting again at once would spin.
                Err(_) => sleep(Duration::from_millis(100)).await,
            }
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn exchange(mut stream: UnixStream, engine: EngineHandle, reader: NodeReader) -> Result<()> {
    let mut line = Vec::new();
    BufReader::new(&mut stream).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?;
    let reply = match serde_json::from_slice(&line) {
        Ok(Request::Status) => {
            // What an operator has been shown should survive a crash, but a bad disk hides nothing.
            let status = Status::gather(&reader);
            let _ = engine.stored(&reader, STATUS_PATIENCE).await;
            Ok(json!(status))
        }
        Ok(Request::Explain { code }) => {
            Ok(json!(explain(code, &reader.policy.borrow(), &reader.current())))
        }
        Ok(Request::Act { chip, action }) => {
            act(chip, action, &engine, &reader).await.map(|done| json!(done))
        }
        Err(error) => Err(format!("the agent does not understand the request: {error}")),
    };
    Ok(stream.write_all(&serde_json::to_vec(&reply)?).await?)
}

async fn act(chip: String, action: Action, engine: &EngineHandle, reader: &NodeReader) -> Result<String, String> {
    let consequence = match action {
        Action::Reset => "the reset is called off",
        _ => "the change holds for now, and a restart would undo it",
    };
    let done = engine.act(chip, action).await?;
    engine
        .stored(reader, COMMAND_PATIENCE)
        .await
        .map_err(|why| format!("not stored, so {consequence}: {why}"))?;
    Ok(done)
}
