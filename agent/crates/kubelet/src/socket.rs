//! gRPC on Unix sockets, as client and server.

use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio::task::JoinHandle;
use tokio_stream::StreamExt;
use tokio_stream::wrappers::UnixListenerStream;
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint};

use crate::authority::AnyAuthority;

/// Connects once. The channel never reconnects, because a new socket at the same path belongs to a
/// different peer.
pub async fn connect(path: &Path) -> io::Result<Channel> {
    let mut stream = Some(UnixStream::connect(path).await?);
    let once = tower::service_fn(move |_| {
        let closed = || io::Error::from(io::ErrorKind::ConnectionReset);
        std::future::ready(stream.take().map(TokioIo::new).ok_or_else(closed))
    });
    let endpoint = Endpoint::from_static("http://localhost");
    endpoint.connect_with_connector(once).await.map_err(io::Error::other)
}

/// Distinguishes a socket from a later one at the same path. The later one often gets the same
/// inode, so the modification time is compared too.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SocketIdentity(u64, i64, i64);

impl SocketIdentity {
    pub fn of(path: &Path) -> Option<Self> {
        fs::metadata(path).ok().map(|file| Self(file.ino(), file.mtime(), file.mtime_nsec()))
    }
}

/// Serves until dropped, then removes its socket unless another has taken its place.
pub struct Server {
    path: PathBuf,
    identity: Option<SocketIdentity>,
    task: JoinHandle<Result<(), tonic::transport::Error>>,
}

impl Server {
    pub fn bind(path: PathBuf, routes: Routes) -> io::Result<Self> {
        let listener = UnixListener::bind(&path)?;
        fs::set_permissions(&path, Permissions::from_mode(0o600))?;
        let incoming = UnixListenerStream::new(listener).then(|accepted| async {
            if accepted.is_err() {
                // The process may be out of file descriptors. Retrying at once would spin.
                tokio::time::sleep(Duration::from_millis(100)).await;
            }
            accepted.map(AnyAuthority::new)
        });
        // With a shutdown signal, even one that never comes, dropping the server also ends its
        // connections.
        let serve = tonic::transport::Server::builder()
            .add_routes(routes)
            .serve_with_incoming_shutdown(incoming, std::future::pending());
        Ok(Self { identity: SocketIdentity::of(&path), path, task: tokio::spawn(serve) })
    }

    pub fn is_reachable(&self) -> bool {
        !self.task.is_finished() && SocketIdentity::of(&self.path) == self.identity
    }
}

impl Drop for Server {
    fn drop(&mut self) {
        if SocketIdentity::of(&self.path) == self.identity {
            let _ = fs::remove_file(&self.path);
        }
        self.task.abort();
    }
}
