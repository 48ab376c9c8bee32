//! Finds the runtime's sockets and connects to them. It does not know which API each one serves.

use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::time::Duration;

use npu_agent_engine::{BlockingError, BlockingWorker};
use npu_agent_model::excerpt;
use npu_hal::Host;
use thiserror::Error;
use tokio::time::timeout;
use tonic::transport::Channel;
use tonic::{Response, Status};

const CALL_LIMIT: Duration = Duration::from_secs(5);
pub const MAX_REPLY_BYTES: usize = 8 << 20;

/// A node that runs Docker or iSula often has a containerd too, so their sockets come first.
const USUAL_NAMES: [&str; 8] = [
    "dockershim.sock",
    "cri-dockerd.sock",
    "isulad.sock",
    "containerd/containerd.sock",
    "k3s/containerd/containerd.sock",
    "crio/crio.sock",
    "docker/containerd/containerd.sock",
    "docker/containerd/docker-containerd.sock",
];

/// Where runtimes put their sockets. In a pod, `/var/run` need not be a link to `/run`.
pub fn usual_sockets() -> impl Iterator<Item = PathBuf> {
    let under_both = |name| ["/run", "/var/run"].map(|parent| Path::new(parent).join(name));
    USUAL_NAMES.into_iter().flat_map(under_both)
}

#[derive(Clone, Debug, Error)]
pub enum RuntimeError {
    #[error("no path in runtime-sockets has a socket")]
    NoSocket,
    #[error("cannot look for its sockets: {0}")]
    Search(#[from] BlockingError),
    #[error("{}: {why}", .path.display())]
    Socket { path: PathBuf, why: String },
}

/// The paths on the host at which a runtime may listen.
pub struct Sockets {
    host: Host,
    paths: Vec<PathBuf>,
    files: BlockingWorker,
}

/// It is of no further use once the runtime has restarted.
#[derive(Clone)]
pub struct Connection {
    pub path: PathBuf,
    pub channel: Channel,
}

impl Sockets {
    pub fn new(host_root: &Path, paths: Vec<PathBuf>) -> Self {
        Self { host: Host::new(host_root), paths, files: BlockingWorker::default() }
    }

    /// A connection to each socket that accepts one, in the order of the paths. There is at least
    /// one.
    pub async fn connect(&self) -> Result<Vec<Connection>, RuntimeError> {
        let (host, paths) = (self.host.clone(), self.paths.clone());
        let mut connections = Vec::new();
        let mut first_error = None;
        for path in self.files.run(move || existing_sockets(&host, &paths)).await? {
            let connected = timeout(CALL_LIMIT, npu_kubelet::connect(&path)).await;
            match connected.unwrap_or_else(|elapsed| Err(elapsed.into())) {
                Ok(channel) => connections.push(Connection { path, channel }),
                Err(error) => {
                    first_error
                        .get_or_insert(RuntimeError::Socket { path, why: error.to_string() });
                }
            }
        }
        if connections.is_empty() {
            return Err(first_error.unwrap_or(RuntimeError::NoSocket));
        }
        Ok(connections)
    }
}

impl Connection {
    pub fn error(&self, status: &Status) -> RuntimeError {
        let why = match status.message() {
            "" => status.code().description().to_owned(),
            message => excerpt(message),
        };
        RuntimeError::Socket { path: self.path.clone(), why }
    }
}

/// Each socket once, however many links lead to it. Where a pod mounts a socket that the host
/// lacks, it gets an empty directory.
fn existing_sockets(host: &Host, paths: &[PathBuf]) -> Vec<PathBuf> {
    let mut sockets = Vec::new();
    for path in paths.iter().filter_map(|path| host.locate(path)) {
        let is_socket = path.metadata().is_ok_and(|file| file.file_type().is_socket());
        if is_socket && !sockets.contains(&path) {
            sockets.push(path);
        }
    }
    sockets
}

/// A call's reply, within the time limit.
pub async fn reply<T>(
    call: impl Future<Output = Result<Response<T>, Status>>,
) -> Result<T, Status> {
    match timeout(CALL_LIMIT, call).await {
        Ok(response) => response.map(Response::into_inner),
        Err(_) => Err(Status::deadline_exceeded("it gives no answer")),
    }
}
