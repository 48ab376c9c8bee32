//! gRPC on Unix sockets, as client and server.

use std::convert::Infallible;
use std::fs::{self, Permissions};
use std::io;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use http_body_util::BodyExt;
use hyper_util::rt::TokioIo;
use tokio::net::{UnixListener, UnixStream};
use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_stream::wrappers::ReceiverStream;
use tonic::body::Body;
use tonic::codegen::http::{Request, Response};
use tonic::service::Routes;
use tonic::transport::{Channel, Endpoint};
use tower::ServiceExt;

use crate::authority::AnyAuthority;
use crate::listener::{BoundedListener, Connection};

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
        let task = tokio::spawn(serve(BoundedListener::new(listener), routes));
        Ok(Self { identity: SocketIdentity::of(&path), path, task })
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

async fn serve(
    mut listener: BoundedListener,
    routes: Routes,
) -> Result<(), tonic::transport::Error> {
    let (accepted, incoming) = mpsc::channel::<io::Result<AnyAuthority>>(1);
    let accept = async {
        while let Ok(permit) = accepted.reserve().await {
            let (stream, connection) = listener.accept().await;
            permit.send(Ok(AnyAuthority::new(stream, connection)));
        }
    };
    let routes = routes.prepare();
    let service = tower::service_fn(move |request| answer(routes.clone(), request));
    // With a shutdown signal, even one that never comes, dropping the server also ends its
    // connections.
    let serving = tonic::transport::Server::builder().serve_with_incoming_shutdown(
        service,
        ReceiverStream::new(incoming),
        std::future::pending(),
    );
    tokio::select! {
        ended = serving => ended,
        () = accept => Ok(()),
    }
}

/// The connection counts as busy until the response has ended, which for a stream may be never.
async fn answer(routes: Routes, request: Request<Body>) -> Result<Response<Body>, Infallible> {
    let call = request.extensions().get::<Arc<Connection>>().map(Connection::begin_call);
    let response = routes.oneshot(request).await?;
    let hold_call = move |error| {
        let _held = &call;
        error
    };
    Ok(response.map(|body| Body::new(body.map_err(hold_call))))
}
