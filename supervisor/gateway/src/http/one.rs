//! HTTP/1, with parsers only while they are in use.
//!
//! The two parsers' buffers are most of a connection's memory, and stay as large as a long body has
//! made them. So in a lull between requests the parsers are dropped, and the next request gets new
//! ones.

use std::future::poll_fn;
use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::sync::{Arc, Mutex};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use hyper::rt::{Sleep, Timer};
use hyper::{client, server};
use hyper_util::rt::TokioIo;
use tokio::io::AsyncWriteExt;
use tokio::time::{sleep, sleep_until};
use tokio_util::io::InspectReader;

use super::{MAX_HEAD, Sender, Session, until_closed};
use crate::connection::Stream;
use crate::shared::Shared;
use crate::{Connection, lock};

/// How long a connection may sit between requests, or within a request's head.
const IDLE: Duration = Duration::from_secs(300);
/// Long enough that a client with more to ask keeps its parsers.
const LULL: Duration = Duration::from_millis(50);

type Side = Shared<Box<dyn Stream>>;

/// What outlives the parsers.
pub struct Line {
    pub connection: Arc<Connection>,
    pub agent: Side,
    /// Or why it cannot be trusted.
    pub server: Result<Side, String>,
    pub confidential: bool,
}

impl Line {
    pub async fn forward(self) -> io::Result<()> {
        let line = Arc::new(self);
        let mut deadline = Instant::now() + IDLE;
        loop {
            let server_stirs = async { Some(line.server.as_ref().ok()?.readable().await) };
            tokio::select! {
                biased;
                asked = line.agent.readable() => asked?,
                // It has hung up, or speaks unasked.
                Some(_) = server_stirs => return line.agent.clone().shutdown().await,
                () = sleep_until(deadline.into()) => return Err(ErrorKind::TimedOut.into()),
            }
            match Box::pin(line.serve(deadline)).await? {
                Some(next) => deadline = next,
                None => return Ok(()),
            }
        }
    }

    /// Serves until the end, or until a lull. `deadline` is for the first request's head, and a lull
    /// returns the next one's.
    async fn serve(self: &Arc<Self>, deadline: Instant) -> io::Result<Option<Instant>> {
        let (sender, mut driver) = match &self.server {
            Ok(server) => {
                let mut builder = client::conn::http1::Builder::new();
                builder.preserve_header_case(true).writev(true);
                let (sender, driver) = Box::pin(builder.handshake(TokioIo::new(server.clone())))
                    .await
                    .map_err(io::Error::other)?;
                (Sender::One(sender.into()), Some(tokio::spawn(driver.with_upgrades())))
            }
            Err(why) => (Sender::Broken(why.clone()), None),
        };
        let session = Session::new(self.connection.clone(), sender, self.confidential);
        let carried = Arc::new(Mutex::new(Some(deadline)));
        let mut serving = {
            let tap = session.clone();
            let reader = InspectReader::new(self.agent.clone(), move |bytes| tap.overhear(bytes));
            let timer = HeadTimer {
                line: self.clone(),
                session: session.clone(),
                carried: carried.clone(),
                lull: Arc::new(Mutex::new(Box::pin(sleep(LULL)))),
            };
            let mut builder = server::conn::http1::Builder::new();
            builder.timer(timer).header_read_timeout(IDLE).max_header_size(MAX_HEAD);
            builder.half_close(true).preserve_header_case(true).auto_date_header(false);
            let service = hyper::service::service_fn(|it| Box::pin(session.clone().exchange(it)));
            Box::new(builder.serve_connection(TokioIo::new(reader), service).with_upgrades())
        };
        let served = until_closed!(Pin::new(&mut *serving), driver);

        let websocket = lock(&session.websocket).take();
        if let Some(relaying) = websocket {
            return relaying.await?.map(|()| None);
        }
        let next = lock(&carried).take();
        match served {
            Err(error) if error.is_timeout() && next.is_some() => {
                // Left to see its sender go, it would close the connection.
                driver.inspect(|it| it.abort());
                // The start of a head may have come with the request before it.
                serving.into_parts().inspect(|it| self.agent.unread(it.read_buf.to_vec()));
                Ok(next)
            }
            served => served.map(|()| None).map_err(io::Error::other),
        }
    }

    /// Whether the parsers hold nothing that is still to be sent, given that a head is awaited. An
    /// answer can end before its request does, and either may wait for a slow reader.
    fn is_at_rest(&self, session: &Session) -> bool {
        let (Ok(server), Sender::One(sender)) = (&self.server, &session.sender) else {
            return false;
        };
        sender.try_lock().is_ok_and(|it| it.is_ready())
            && server.is_flushed()
            && self.agent.is_flushed()
            && lock(&session.arriving).as_ref().is_some_and(Vec::is_empty)
    }
}

/// Times the wait for a head, and ends it early in a lull. By its timer alone does the parser show
/// that it is between requests, and a timeout stops it without a word to the agent.
struct HeadTimer {
    line: Arc<Line>,
    session: Arc<Session>,
    /// The deadline of a wait that began with the parser before, or goes on with the one after.
    carried: Arc<Mutex<Option<Instant>>>,
    /// One for all requests: to put a timer off is free, and a new one wakes the runtime.
    lull: Arc<Mutex<Pin<Box<tokio::time::Sleep>>>>,
}

impl Timer for HeadTimer {
    fn sleep(&self, duration: Duration) -> Pin<Box<dyn Sleep>> {
        self.sleep_until(Instant::now() + duration)
    }

    fn sleep_until(&self, deadline: Instant) -> Pin<Box<dyn Sleep>> {
        let (line, session, carried) =
            (self.line.clone(), self.session.clone(), self.carried.clone());
        let lull = self.lull.clone();
        let deadline = lock(&carried).take().unwrap_or(deadline);
        Box::pin(Wait(Box::pin(async move {
            lock(&lull).as_mut().reset((Instant::now() + LULL).into());
            poll_fn(|context| lock(&lull).as_mut().poll(context)).await;
            match line.is_at_rest(&session) {
                true => *lock(&carried) = Some(deadline),
                false => sleep_until(deadline.into()).await,
            }
        })))
    }
}

struct Wait(Pin<Box<dyn Future<Output = ()> + Send + Sync>>);

impl Future for Wait {
    type Output = ();

    fn poll(mut self: Pin<&mut Self>, context: &mut Context) -> Poll<()> {
        self.0.as_mut().poll(context)
    }
}

impl Sleep for Wait {}
