//! A stream that can be handed to a parser, and still be looked at or taken back.

use std::future::poll_fn;
use std::io::{self, IoSlice};
use std::mem::MaybeUninit;
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll, ready};

use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};

use crate::connection::Stream;
use crate::lock;

/// Enough for the head of most requests.
const AHEAD: usize = 4 << 10;

pub struct Shared<S>(Arc<Mutex<State<S>>>);

struct State<S> {
    stream: S,
    /// What has been taken from `stream`, and is to be read first.
    unread: Vec<u8>,
    flushed: bool,
    /// Whether a shutdown is still to let the other tasks go first.
    closes_last: bool,
}

impl<S: Stream> Shared<S> {
    pub fn new(stream: S) -> Shared<S> {
        let state = State { stream, unread: Vec::new(), flushed: true, closes_last: false };
        Shared(Arc::new(Mutex::new(state)))
    }

    /// Has a shutdown wait one turn, so that what was read last is passed on before it.
    pub fn closing_last(self) -> Shared<S> {
        lock(&self.0).closes_last = true;
        self
    }

    pub fn inspect<T>(&self, look: impl FnOnce(&S) -> T) -> T {
        look(&lock(&self.0).stream)
    }

    /// Puts `bytes` back, to be read again.
    pub fn unread(&self, mut bytes: Vec<u8>) {
        let mut state = lock(&self.0);
        bytes.append(&mut state.unread);
        state.unread = bytes;
    }

    /// Whether a flush has been completed since the last attempt to write.
    pub fn is_flushed(&self) -> bool {
        lock(&self.0).flushed
    }

    /// Waits, with no buffer, for something to read or for the end.
    pub async fn readable(&self) -> io::Result<()> {
        poll_fn(|context| {
            let State { stream, unread, .. } = &mut *lock(&self.0);
            if unread.is_empty() {
                let mut space = [MaybeUninit::uninit(); AHEAD];
                let mut ahead = ReadBuf::uninit(&mut space);
                ready!(Pin::new(stream).poll_read(context, &mut ahead))?;
                *unread = ahead.filled().into();
            }
            Poll::Ready(Ok(()))
        })
        .await
    }

    fn write<T>(&self, write: impl FnOnce(Pin<&mut S>) -> T) -> T {
        let mut state = lock(&self.0);
        state.flushed = false;
        write(Pin::new(&mut state.stream))
    }
}

impl<S> Clone for Shared<S> {
    fn clone(&self) -> Shared<S> {
        Shared(self.0.clone())
    }
}

impl<S: Stream> AsyncRead for Shared<S> {
    fn poll_read(
        self: Pin<&mut Self>,
        context: &mut Context,
        buffer: &mut ReadBuf,
    ) -> Poll<io::Result<()>> {
        let State { stream, unread, .. } = &mut *lock(&self.0);
        if unread.is_empty() {
            return Pin::new(stream).poll_read(context, buffer);
        }
        let (now, later) = unread.split_at(unread.len().min(buffer.remaining()));
        buffer.put_slice(now);
        *unread = later.into();
        Poll::Ready(Ok(()))
    }
}

impl<S: Stream> AsyncWrite for Shared<S> {
    fn poll_write(
        self: Pin<&mut Self>,
        context: &mut Context,
        bytes: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.write(|stream| stream.poll_write(context, bytes))
    }

    fn poll_write_vectored(
        self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        self.write(|stream| stream.poll_write_vectored(context, slices))
    }

    fn is_write_vectored(&self) -> bool {
        self.inspect(S::is_write_vectored)
    }

    fn poll_flush(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        let mut state = lock(&self.0);
        ready!(Pin::new(&mut state.stream).poll_flush(context))?;
        state.flushed = true;
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context) -> Poll<io::Result<()>> {
        if std::mem::take(&mut lock(&self.0).closes_last) {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.write(|stream| stream.poll_shutdown(context))
    }
}
