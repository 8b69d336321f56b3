//! A supervisor's connection to the daemon, which may die and come back.

use std::time::{Duration, Instant};

use agent_run_daemon::protocol::{Message, Request};
use agent_run_daemon::{Refused, Wire};
use anyhow::{Context, Result, bail};

/// How long a run is held back for a daemon that has gone, before it is ended.
pub const PATIENCE: Duration = Duration::from_secs(60);
const RETRY_EVERY: Duration = Duration::from_millis(50);

#[derive(Default)]
pub struct Link(Option<Wire>);

/// What the daemon has to offer.
pub struct Offer {
    pub link: Link,
    /// Why its eBPF programs cannot be used, if they cannot.
    pub no_ebpf: Option<String>,
}

impl Offer {
    /// `None` if there is no daemon.
    pub fn find() -> Result<Option<Offer>> {
        let Some(wire) = Wire::to_daemon()? else { return Ok(None) };
        let mut link = Link(Some(wire));
        let Some(Message::Hello { no_ebpf, edition }) = link.ask(&Request::Hello)? else {
            bail!("the daemon's greeting makes no sense")
        };
        let is_stale = edition != agent_run_daemon::kernel::edition();
        let stale = is_stale.then(|| "the daemon is of another version; restart it".into());
        Ok(Some(Offer { link, no_ebpf: no_ebpf.or(stale) }))
    }
}

impl Link {
    /// For a request that may be made twice.
    pub fn ask(&mut self, request: &Request) -> Result<Option<Message>> {
        self.persist(|wire, _| wire.ask(request))
    }

    /// Tries `work` until it has an answer. Its flag says that the connection is a new one.
    pub fn persist<T>(&mut self, mut work: impl FnMut(&mut Wire, bool) -> Result<T>) -> Result<T> {
        let mut failing_since = None;
        loop {
            let is_new = self.0.is_none();
            if is_new {
                self.0 = Wire::to_daemon().ok().flatten();
            }
            let outcome =
                self.0.as_mut().context("it is not listening").and_then(|it| work(it, is_new));
            match outcome {
                Err(error) if error.is::<Refused>() => {
                    return Err(error).context("the daemon refuses");
                }
                Err(error)
                    if failing_since.get_or_insert_with(Instant::now).elapsed() > PATIENCE =>
                {
                    return Err(error).context("the daemon has gone");
                }
                Err(_) => self.0 = None,
                done => return done,
            }
            std::thread::sleep(RETRY_EVERY);
        }
    }
}
