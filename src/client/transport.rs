//! HTTP on a byte stream, and descriptors along with its first bytes.

use std::io::{self, ErrorKind};
use std::os::fd::{AsFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use bytes::Bytes;
use http_body_util::Full;
use hyper::client::conn::http1;
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::unix::OwnedWriteHalf;

use crate::api::{Code, Result};
use crate::linux::socket;

pub(super) type Sender = http1::SendRequest<Full<Bytes>>;

/// Speaks HTTP in a task that ends once the sender and every answer are dropped.
pub(super) async fn speak(
    answers: impl AsyncRead + Send + Unpin + 'static,
    requests: impl AsyncWrite + Send + Unpin + 'static,
) -> Result<Sender> {
    let stream = tokio::io::join(answers, IgnoringClose(requests));
    let (sender, connection) = http1::handshake(TokioIo::new(stream))
        .await
        .map_err(|error| Code::DaemonUnreachable.error(format!("cannot speak HTTP to the daemon: {error}")))?;
    tokio::spawn(connection.with_upgrades());
    Ok(sender)
}

/// Discards what is written after the daemon has closed its end. The daemon can refuse a request before it has read the
/// body, and hyper would report the failed write in place of that answer. If there is no answer, the read fails.
struct IgnoringClose<W>(W);

impl<W: AsyncWrite + Unpin> AsyncWrite for IgnoringClose<W> {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        Pin::new(&mut self.0).poll_write(cx, bytes).map(|written| match written {
            Err(error) if matches!(error.kind(), ErrorKind::BrokenPipe | ErrorKind::ConnectionReset) => Ok(bytes.len()),
            written => written,
        })
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        Pin::new(&mut self.0).poll_shutdown(cx)
    }
}

/// A socket whose first write carries `descriptors`.
pub(super) struct Passing {
    pub stream: OwnedWriteHalf,
    pub descriptors: Vec<OwnedFd>,
}

impl AsyncWrite for Passing {
    fn poll_write(mut self: Pin<&mut Self>, cx: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        loop {
            ready!(self.stream.as_ref().poll_write_ready(cx))?;
            let descriptors: Vec<_> = self.descriptors.iter().map(AsFd::as_fd).collect();
            let stream = self.stream.as_ref();
            match stream.try_io(Interest::WRITABLE, || socket::send(stream, bytes, &descriptors)) {
                Err(error) if error.kind() == ErrorKind::WouldBlock => {}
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
