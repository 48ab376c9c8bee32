//! Serves one connection, from its handshake to its last answer.

use std::convert::Infallible;
use std::sync::Arc;

use anyhow::Result;
use axum::Router;
use axum::http::{HeaderValue, Request, StatusCode, header};
use axum::response::{IntoResponse, Response};
use hyper::body::Incoming;
use hyper::server::conn::http1;
use hyper::service::{Service, service_fn};
use hyper_util::rt::TokioIo;
use hyper_util::service::TowerToHyperService;
use socket2::SockRef;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::Mutex;
use tokio::task::yield_now;

use super::limiter::Slot;
use super::tls::Tls;

const MAX_HEAD_BYTES: usize = 32 << 10;
/// How much of an answer may wait for a slow client in the kernel, whose buffers count towards the
/// container's memory, and in the TLS layer.
const MAX_UNSENT_BYTES: u32 = 64 << 10;
const MAX_UNSENT_TLS_BYTES: usize = 16 << 10;
/// Kubelet calls these without a client certificate, and with a short timeout.
const PROBE_PATHS: [&str; 2] = ["/healthz", "/readyz"];

/// What all connections share.
#[derive(Clone)]
pub struct HttpService {
    routes: TowerToHyperService<Router>,
    tls: Option<Arc<Tls>>,
    /// Requests other than probes pass through this lock one by one.
    queue: Arc<Mutex<()>>,
}

impl HttpService {
    pub fn new(routes: Router, tls: Option<Tls>) -> Self {
        let routes = TowerToHyperService::new(routes);
        Self { routes, tls: tls.map(Arc::new), queue: Arc::default() }
    }

    pub async fn serve(self, stream: TcpStream, slot: Slot) -> Result<()> {
        stream.set_nodelay(true)?;
        // Some sandboxes lack this option.
        let _ = SockRef::from(&stream).set_tcp_notsent_lowat(MAX_UNSENT_BYTES);
        let Some(tls) = &self.tls else {
            return self.serve_requests(stream, &slot, true).await;
        };
        let mut stream = tls.acceptor().accept(stream).await?;
        stream.get_mut().1.set_buffer_limit(Some(MAX_UNSENT_TLS_BYTES));
        // A certificate that does not verify has already failed the handshake.
        let trusted = !tls.checks_clients() || stream.get_ref().1.peer_certificates().is_some();
        self.serve_requests(stream, &slot, trusted).await
    }

    /// A client that is not `trusted` may only call the probes.
    async fn serve_requests(
        &self,
        stream: impl AsyncRead + AsyncWrite + Unpin,
        slot: &Slot,
        trusted: bool,
    ) -> Result<()> {
        let service = service_fn(|mut request: Request<Incoming>| async move {
            request.extensions_mut().insert(slot.clone());
            let mut response = slot.while_answering(self.answer(request, trusted)).await;
            // Only a connection that waits for its client can be evicted. A client that sends
            // request after request is asked to close instead.
            if slot.is_needed() {
                let close = HeaderValue::from_static("close");
                response.headers_mut().insert(header::CONNECTION, close);
            }
            Ok::<_, Infallible>(response)
        });
        let connection = http1::Builder::new()
            .max_header_size(MAX_HEAD_BYTES)
            .max_buf_size(MAX_HEAD_BYTES)
            // Otherwise each connection may copy its page.
            .writev(true)
            // For `nc` and the like, which close their side once the request is sent.
            .half_close(true)
            .serve_connection(TokioIo::new(stream), service);
        Ok(connection.await?)
    }

    async fn answer(&self, request: Request<Incoming>, trusted: bool) -> Response {
        if !PROBE_PATHS.contains(&request.uri().path()) {
            if !trusted {
                return (StatusCode::FORBIDDEN, "a client certificate is needed\n").into_response();
            }
            // Admit one such request in each round of the scheduler, so that the engine and the
            // probes get to run between any two of them.
            let _turn = self.queue.lock().await;
            yield_now().await;
        }
        self.routes.call(request).await.into_response()
    }
}
