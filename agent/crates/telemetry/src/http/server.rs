//! Accepts connections. No failure to accept one ends the server.

use std::io;
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use nix::errno::Errno;
use socket2::SockRef;
use tokio::net::{TcpListener, TcpSocket};
use tokio::task::yield_now;
use tokio::time::{Instant, sleep};
use tracing::{info, warn};

use super::connection::HttpService;
use super::limiter::ConnectionLimiter;
use super::tls::Tls;

/// New connections wait in the kernel's queue while the limiter is full. A client that finds the
/// queue full too tries again only after a second.
const BACKLOG: u32 = 1024;
const ACCEPT_RETRY: Duration = Duration::from_millis(50);
const WARNING_INTERVAL: Duration = Duration::from_secs(60);

/// As in Go, `0.0.0.0` and `[::]` both stand for every address of IPv4 and IPv6. A pod's address can
/// be of either kind, and the kernel may have no IPv6.
pub fn bind(address: SocketAddr) -> io::Result<TcpListener> {
    if !address.ip().is_unspecified() {
        return bind_exactly(address);
    }
    bind_exactly((Ipv6Addr::UNSPECIFIED, address.port()).into()).or_else(|error| {
        let listener = bind_exactly((Ipv4Addr::UNSPECIFIED, address.port()).into())?;
        info!(%error, "listening on IPv4 only");
        Ok(listener)
    })
}

fn bind_exactly(address: SocketAddr) -> io::Result<TcpListener> {
    let socket = if address.is_ipv4() { TcpSocket::new_v4() } else { TcpSocket::new_v6() }?;
    if address.is_ipv6() {
        // The default depends on the host's `net.ipv6.bindv6only`.
        SockRef::from(&socket).set_only_v6(false)?;
    }
    socket.set_reuseaddr(true)?;
    socket.bind(address)?;
    socket.listen(BACKLOG)
}

pub async fn run(listener: TcpListener, tls: Option<Tls>, routes: Router) -> Result<()> {
    let accepting = accept(listener, HttpService::new(routes, tls.clone()));
    match tls {
        Some(tls) => tokio::select! {
            ended = accepting => ended,
            ended = tls.watch_files() => ended,
        },
        None => accepting.await,
    }
}

async fn accept(listener: TcpListener, service: HttpService) -> Result<()> {
    let mut limiter = ConnectionLimiter::within_file_limit()?;
    let mut last_warning: Option<Instant> = None;
    loop {
        match listener.accept().await {
            Ok((stream, peer)) => {
                limiter.admit(peer.ip(), |slot| service.clone().serve(stream, slot)).await;
                // Lets open connections be served during a burst of new ones.
                yield_now().await;
            }
            Err(error) => {
                if last_warning.is_none_or(|at| at.elapsed() >= WARNING_INTERVAL) {
                    warn!(%error, "cannot accept a connection");
                    last_warning = Some(Instant::now());
                }
                let made_room = out_of_files(&error) && limiter.close_one().await;
                if !made_room {
                    sleep(ACCEPT_RETRY).await;
                }
            }
        }
    }
}

fn out_of_files(error: &io::Error) -> bool {
    matches!(error.raw_os_error().map(Errno::from_raw), Some(Errno::EMFILE | Errno::ENFILE))
}
