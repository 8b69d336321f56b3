//! What is true of a connection under any policy: who made it, and what has crossed it.

use std::ffi::OsString;
use std::net::SocketAddr;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use agent_run_policy::Judgement;
use agent_run_recorder::{Action, Detail};
use tokio::net::TcpStream;
use tokio_util::io::{InspectReader, InspectWriter};

use crate::Witness;
use crate::connection::Stream;

/// Its end is recorded when the last task that serves it has let go.
pub struct Passage {
    pub witness: Arc<dyn Witness>,
    pub executables: Vec<OsString>,
    /// The server's, unless a proxy chose it.
    pub address: Option<SocketAddr>,
    /// The rule that asked about it, if a person then approved.
    pub approved: Option<String>,
    target: String,
    grant: Judgement,
    sent: AtomicU64,
    received: AtomicU64,
    parsed: AtomicBool,
    sending: AtomicUsize,
}

/// While this lives, the agent can send more without making another request.
pub struct Sending(Arc<Passage>);

impl Drop for Sending {
    fn drop(&mut self) {
        self.0.sending.fetch_sub(1, Relaxed);
    }
}

impl Passage {
    pub fn new(
        witness: Arc<dyn Witness>,
        executables: Vec<OsString>,
        target: String,
        grant: Judgement,
        address: Option<SocketAddr>,
        approved: Option<String>,
    ) -> Arc<Passage> {
        let (sent, received, parsed, sending) = Default::default();
        Arc::new(Passage {
            witness,
            executables,
            address,
            approved,
            target,
            grant,
            sent,
            received,
            parsed,
            sending,
        })
    }

    pub fn count_sent(&self, bytes: &[u8]) {
        self.sent.fetch_add(bytes.len() as u64, Relaxed);
    }

    pub fn count_received(&self, bytes: usize) {
        self.received.fetch_add(bytes as u64, Relaxed);
    }

    /// The server's side, with all that crosses it counted.
    pub fn counted(self: &Arc<Self>, upstream: TcpStream) -> Box<dyn Stream> {
        let (outward, inward) = (self.clone(), self.clone());
        let upstream = InspectWriter::new(upstream, move |bytes| outward.count_sent(bytes));
        Box::new(InspectReader::new(upstream, move |bytes| inward.count_received(bytes.len())))
    }

    /// From now on each request on it is judged and recorded.
    pub fn set_parsed(&self) {
        self.parsed.store(true, Relaxed);
    }

    pub fn sending(self: &Arc<Self>) -> Sending {
        self.sending.fetch_add(1, Relaxed);
        Sending(self.clone())
    }

    /// Whether all that the agent sends from now on will begin with a request that is judged.
    pub fn is_between_requests(&self) -> bool {
        self.parsed.load(Relaxed) && self.sending.load(Relaxed) == 0
    }
}

impl Drop for Passage {
    fn drop(&mut self) {
        let detail = Detail {
            sent: Some(*self.sent.get_mut()),
            received: Some(*self.received.get_mut()),
            opened: Some(*self.parsed.get_mut()),
            ..Detail::default()
        };
        let grant = Judgement { allowed: true, asks: false, fix: None, ..self.grant.clone() };
        self.witness.saw(Action::Close, &self.target, grant, detail);
    }
}
