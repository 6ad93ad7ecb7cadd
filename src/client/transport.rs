//! HTTP on a byte stream, and descriptors along with its first bytes.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, Interest, ReadBuf};
use tokio::net::UnixStream;

use crate::api::{Code, Result};
use crate::linux::socket;

pub(super) type Sender = http1::SendRequest<Full<Bytes>>;

/// Speaks HTTP on `stream`, in a task that ends once the sender and every answer are dropped.
pub(super) async fn speak(stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static) -> Result<Sender> {
    let (sender, connection) = http1::handshake(TokioIo::new(stream))
        .await
        .map_err(|error| Code::DaemonUnreachable.error(format!("cannot speak HTTP to the daemon: {error}")))?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// A socket whose first write carries `descriptors`.
pub(super) struct Passing {
    pub stream: UnixStream,
    pub descriptors: Vec<OwnedFd>,
}

impl AsyncRead for Passing {
    fn poll_read(mut self: Pin<&mut Self>, cx: &mut Context<'_>, buffer: &mut ReadBuf<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_read(cx, buffer)
    }
}

impl AsyncWrite for Passing {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.poll_write_ready(cx))?;
            let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
            match self.stream.try_io(Interest::WRITABLE, || socket::send(&self.stream, bytes, &descriptors)) {
                Err(error) if error.kind() == io::ErrorKind::WouldBlock => {}
                sent => {
                    self.descriptors.clear();
                    return Poll::Ready(sent);
                }
            }
        }
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.stream).poll_shutdown(cx)
    }
}
