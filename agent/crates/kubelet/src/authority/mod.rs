//! Lets a server accept any `:authority`.
//!
//! Kubelets before 1.26 send a device plugin's socket path as the authority, and the plugin watcher
//! of every kubelet sends a percent-encoded path. `h2` resets such streams before a handler runs,
//! so the header is replaced before `h2` reads it.

mod rewriter;

use std::io;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use rewriter::Rewriter;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::net::UnixStream;
use tonic::transport::server::Connected;

use crate::listener::Connection;

pub struct AnyAuthority {
    stream: UnixStream,
    connection: Arc<Connection>,
    rewriter: Rewriter,
    rewritten: Vec<u8>,
    delivered: usize,
}

impl AnyAuthority {
    pub fn new(stream: UnixStream, connection: Arc<Connection>) -> Self {
        Self { stream, connection, rewriter: Rewriter::new(), rewritten: Vec::new(), delivered: 0 }
    }
}

impl Connected for AnyAuthority {
    type ConnectInfo = Arc<Connection>;

    fn connect_info(&self) -> Arc<Connection> {
        self.connection.clone()
    }
}

impl AsyncRead for AnyAuthority {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        out: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        let this = self.get_mut();
        while this.delivered == this.rewritten.len() {
            let mut space = [std::mem::MaybeUninit::uninit(); 2048];
            let mut raw = ReadBuf::uninit(&mut space);
            ready!(Pin::new(&mut this.stream).poll_read(context, &mut raw))?;
            if raw.filled().is_empty() {
                return Poll::Ready(Ok(()));
            }
            this.rewritten.clear();
            this.delivered = 0;
            this.rewriter.feed(raw.filled(), &mut this.rewritten).map_err(io::Error::other)?;
        }
        let waiting = &this.rewritten[this.delivered..];
        let count = waiting.len().min(out.remaining());
        out.put_slice(&waiting[..count]);
        this.delivered += count;
        Poll::Ready(Ok(()))
    }
}

impl AsyncWrite for AnyAuthority {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context<'_>,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.get_mut().stream).poll_write(context, bytes)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_flush(context)
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.get_mut().stream).poll_shutdown(context)
    }
}
