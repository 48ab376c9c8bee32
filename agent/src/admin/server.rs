//! The agent's end of the admin socket.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::os::unix::fs::{FileTypeExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use npu_agent_engine::clock::until_tick;
use npu_agent_engine::policy::explain::{self, explain};
use npu_agent_engine::{BlockingWorker, EngineError, EngineHandle, NodeReader};
use npu_agent_history::{History, ReadError};
use npu_agent_model::Action;
use npu_agent_telemetry::status::Status;
use npu_kubelet::{BoundedListener, Connection};
use serde_json::{Value, json};
use thiserror::Error;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::{UnixListener, UnixStream};
use tokio::time::{sleep, timeout};
use tracing::warn;

use super::pause::{PauseError, pause, resume};
use super::request::Request;
use crate::bundle::AgentFacts;
use crate::report;

const MAX_REQUEST_BYTES: u64 = 16 << 10;
/// How long a reply waits for the state to reach the disk.
const STATUS_STORE_LIMIT: Duration = Duration::from_secs(1);
const COMMAND_STORE_LIMIT: Duration = Duration::from_secs(10);
const EXCHANGE_LIMIT: Duration = Duration::from_secs(15);

#[derive(Debug, Error)]
enum RequestError {
    #[error("the agent does not understand the request: {0}")]
    Malformed(serde_json::Error),
    #[error(transparent)]
    Engine(EngineError),
    #[error(transparent)]
    Pause(#[from] PauseError),
    #[error(transparent)]
    History(#[from] ReadError),
    #[error("not stored, so {consequence}: {why}")]
    NotStored { consequence: &'static str, why: EngineError },
}

pub struct Server {
    listener: BoundedListener,
    path: PathBuf,
    /// For reports.
    node_name: Option<String>,
}

/// This blocks, and must be called within the runtime.
fn listen(path: &Path) -> Result<BoundedListener> {
    fs::create_dir_all(path.parent().unwrap_or(path))?;
    if path.metadata().is_ok_and(|file| file.file_type().is_socket()) {
        let answers = std::os::unix::net::UnixStream::connect(path).is_ok();
        ensure!(!answers, "another agent is using it");
        fs::remove_file(path)?;
    }
    let listener = BoundedListener::new(UnixListener::bind(path)?);
    fs::set_permissions(path, Permissions::from_mode(0o600))?;
    Ok(listener)
}

/// Returns a new listener once the socket has been deleted, as it is with a drop-in's state directory.
async fn listen_after_deletion(path: &Path, interval: Duration) -> BoundedListener {
    let worker = BlockingWorker::default();
    let mut has_failed = false;
    loop {
        sleep(until_tick(interval)).await;
        let socket = path.to_owned();
        let check = move || matches!(socket.try_exists(), Ok(false)).then(|| listen(&socket));
        // A listener that came too late would be dropped, and leave a socket that nobody answers.
        match worker.run_to_end(check, |_| {}).await {
            Ok(Some(Ok(listener))) => {
                warn!(path = %path.display(), "the admin socket was deleted, and is made again");
                return listener;
            }
            Ok(Some(Err(error))) if !has_failed => {
                warn!(path = %path.display(), %error, "cannot make the deleted admin socket again");
                has_failed = true;
            }
            _ => {}
        }
    }
}

async fn accept_all(
    listener: &mut BoundedListener,
    engine: &EngineHandle,
    reader: &NodeReader,
    history: &History,
    facts: &AgentFacts,
    node_name: &Option<String>,
) -> Infallible {
    loop {
        let (stream, connection) = listener.accept().await;
        let exchange = exchange(
            stream,
            connection,
            engine.clone(),
            reader.clone(),
            history.clone(),
            facts.clone(),
            node_name.clone(),
        );
        tokio::spawn(timeout(EXCHANGE_LIMIT, exchange));
    }
}

impl Server {
    pub fn bind(path: &Path, node_name: Option<String>) -> Result<Self> {
        let listener = listen(path)
            .with_context(|| format!("cannot make the admin socket {}", path.display()))?;
        Ok(Self { listener, path: path.to_owned(), node_name: report::node_name(node_name) })
    }

    pub async fn serve(
        mut self,
        engine: EngineHandle,
        reader: NodeReader,
        history: History,
        facts: AgentFacts,
    ) -> Result<()> {
        let interval = reader.timing.intervals().store_check;
        loop {
            self.listener = tokio::select! {
                listener = listen_after_deletion(&self.path, interval) => listener,
                never = accept_all(&mut self.listener, &engine, &reader, &history, &facts, &self.node_name) => match never {},
            };
        }
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        let _ = fs::remove_file(&self.path);
    }
}

async fn exchange(
    mut stream: UnixStream,
    connection: Arc<Connection>,
    engine: EngineHandle,
    reader: NodeReader,
    history: History,
    facts: AgentFacts,
    node_name: Option<String>,
) -> Result<()> {
    let mut line = Vec::new();
    BufReader::new(&mut stream).take(MAX_REQUEST_BYTES).read_until(b'\n', &mut line).await?;
    let _call = connection.begin_call();
    let reply = answer(&line, &engine, &reader, &history, &facts, node_name)
        .await
        .map_err(|error| error.to_string());
    Ok(stream.write_all(&serde_json::to_vec(&reply)?).await?)
}

async fn answer(
    line: &[u8],
    engine: &EngineHandle,
    reader: &NodeReader,
    history: &History,
    facts: &AgentFacts,
    node_name: Option<String>,
) -> Result<Value, RequestError> {
    match serde_json::from_slice(line).map_err(RequestError::Malformed)? {
        Request::Status => {
            let status = Status::gather(reader);
            // What an operator is shown should survive a crash, so wait for the disk. If the disk
            // fails, the status is still shown.
            let _ = engine.stored(STATUS_STORE_LIMIT).await;
            Ok(json!(status))
        }
        Request::History(query) => Ok(json!(history.read(query).await?)),
        Request::Report { chip } => {
            Ok(json!(report::gather(&chip, node_name, reader, history).await?))
        }
        Request::Facts => Ok(json!(facts.gather(reader, history))),
        Request::Pause => Ok(json!(pause(engine, reader).await?)),
        Request::Resume => Ok(json!(resume(engine, reader).await?)),
        Request::Explain { code } => {
            let (snapshot, policy) = (reader.current(), reader.policy.borrow());
            let node =
                explain::Node { policy: &policy, recovery: &reader.recovery, snapshot: &snapshot };
            Ok(json!(explain(&code, &node)))
        }
        Request::Act { chip, action } => Ok(json!(act(chip, action, engine).await?)),
    }
}

/// Executes an operator's command, and returns the text to show once its effect is on disk.
async fn act(chip: String, action: Action, engine: &EngineHandle) -> Result<String, RequestError> {
    let consequence = match action {
        Action::Reset => "the reset is called off",
        _ => "the change holds for now, and a restart would undo it",
    };
    let outcome = engine.act(chip, action).await.map_err(RequestError::Engine)?;
    let stored = engine.stored_twice(COMMAND_STORE_LIMIT).await;
    stored.map_err(|why| RequestError::NotStored { consequence, why })?;
    Ok(outcome)
}
