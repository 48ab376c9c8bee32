//! A client whose requests go through a `kubectl proxy` of its own.
//!
//! The proxy lends the user's credentials to whoever connects, so it listens on a Unix socket in a
//! directory that only this user can enter, and ends with the client.

use std::ffi::OsString;
use std::fs::Permissions;
use std::io;
use std::os::unix::fs::PermissionsExt;
use std::path::PathBuf;
use std::process::{ExitStatus, Stdio};
use std::sync::Arc;

use hyper::body::Incoming;
use hyper::{Response, Uri};
use hyper_util::client::legacy::Builder;
use hyper_util::rt::{TokioExecutor, TokioIo};
use kube::Client;
use kube::client::middleware::BaseUriLayer;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use tempfile::TempDir;
use thiserror::Error;
use tokio::io::{AsyncBufReadExt, BufReader};
use tokio::net::UnixStream;
use tokio::process::{Child, Command};
use tokio::sync::Mutex;
use tower::{BoxError, ServiceBuilder, service_fn};

use crate::access::Access;
use crate::retry_after::RetryAfter;

#[derive(Debug, Error)]
pub enum ProxyError {
    #[error("kubectl is not in PATH, and without it")]
    NotInstalled,
    #[error("cannot run kubectl")]
    Io(#[from] io::Error),
    #[error("kubectl has failed ({0})")]
    Ended(ExitStatus),
}

pub struct Launch {
    pub access: Access,
    /// Kubectl before 1.23 refuses the flag for a server URL with a path, so it is left out if possible.
    pub server_may_have_path: bool,
}

struct Proxy {
    child: Child,
    /// The process that listens, if `child` is only a script around it.
    wrapped: Option<Pid>,
    socket: PathBuf,
    _directory: TempDir,
}

impl Proxy {
    async fn start(launch: &Launch) -> Result<Self, ProxyError> {
        let directory = tempfile::Builder::new()
            .prefix("kubectl-npu-")
            .permissions(Permissions::from_mode(0o700))
            .tempdir()?;
        let socket = directory.path().join("socket");
        let mut socket_flag = OsString::from("--unix-socket=");
        socket_flag.push(&socket);
        let mut kubectl = Command::from(launch.access.kubectl());
        kubectl.arg("proxy").arg(socket_flag).stdout(Stdio::piped()).kill_on_drop(true);
        if launch.server_may_have_path {
            kubectl.arg("--append-server-path");
        }
        let mut child = kubectl.spawn().map_err(|error| match error.kind() {
            io::ErrorKind::NotFound => ProxyError::NotInstalled,
            _ => ProxyError::Io(error),
        })?;
        // It prints one line once it listens. A wrapper script may print others first.
        if let Some(stdout) = &mut child.stdout {
            let mut lines = BufReader::new(stdout).lines();
            while lines.next_line().await?.is_some() {
                if let Ok(stream) = UnixStream::connect(&socket).await {
                    let listener = stream.peer_cred()?.pid().filter(|pid| *pid > 0);
                    let wrapped = listener.filter(|pid| child.id() != Some(pid.unsigned_abs()));
                    let wrapped = wrapped.map(Pid::from_raw);
                    return Ok(Self { child, wrapped, socket, _directory: directory });
                }
            }
        }
        Err(ProxyError::Ended(child.wait().await?))
    }

    /// Starts kubectl again if it has ended, since an agent keeps its client for good.
    async fn connect(&mut self, launch: &Launch) -> Result<UnixStream, ProxyError> {
        if self.child.try_wait()?.is_some() {
            *self = Self::start(launch).await?;
        }
        Ok(UnixStream::connect(&self.socket).await?)
    }
}

impl Drop for Proxy {
    fn drop(&mut self) {
        // The script waits for its kubectl, so while the script runs no other process has that id.
        if let (Some(kubectl), Ok(None)) = (self.wrapped, self.child.try_wait()) {
            let _ = kill(kubectl, Signal::SIGKILL);
        }
    }
}

pub async fn client(launch: Launch, retry_after: RetryAfter) -> Result<Client, ProxyError> {
    let proxy = Mutex::new(Proxy::start(&launch).await?);
    let shared = Arc::new((proxy, launch));
    let connector = service_fn(move |_: Uri| {
        let shared = shared.clone();
        Box::pin(async move {
            let (proxy, launch) = &*shared;
            proxy.lock().await.connect(launch).await.map(TokioIo::new)
        })
    });
    let service = ServiceBuilder::new()
        .layer(BaseUriLayer::new(Uri::from_static("http://localhost")))
        .map_response(move |response: Response<Incoming>| {
            retry_after.note_response(&response);
            response
        })
        .map_err(BoxError::from)
        .service(Builder::new(TokioExecutor::new()).build(connector));
    Ok(Client::new(service, "default"))
}
