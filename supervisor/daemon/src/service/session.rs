//! One connection to the daemon. Nothing that arrives on it is believed but the kernel's word on
//! who sent it.

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use agent_run_policy::{DAEMON_STATE, lock};
use agent_run_recorder::{Chain, End, Event, PolicyText, Record, Start};
use anyhow::{Context, Result, anyhow, bail, ensure};
use jiff::Timestamp;

use super::Daemon;
use super::account::Seat;
use super::live::Live;
use crate::archive::{self, Rank};
use crate::protocol::{Message, Order, Query, Request};
use crate::wire::Peer;
use crate::{Wire, kernel};

/// What the index, the hashes and the signatures add to a request's own length, at most.
const OVERHEAD: usize = 512;

struct Session {
    daemon: Arc<Daemon>,
    seat: Seat,
    wire: Wire,
    /// Its process and user.
    peer: Peer,
    record: Option<Record>,
    writing: Option<(Arc<Live>, Chain)>,
}

pub fn start(daemon: &Arc<Daemon>, stream: UnixStream) -> Result<()> {
    let mut wire = Wire::new(stream)?;
    let peer = wire.peer()?;
    let seat = match daemon.seat(peer.uid) {
        Ok(seat) => seat,
        Err(error) => {
            daemon.counters.refused.fetch_add(1, SeqCst);
            return Ok(_ = wire.conclude(Err(error)));
        }
    };
    let session = Session { daemon: daemon.clone(), seat, wire, peer, record: None, writing: None };
    std::thread::Builder::new().spawn(|| _ = session.serve())?;
    Ok(())
}

fn opened(record: &mut Option<Record>) -> Result<&Record> {
    match record {
        Some(record) => Ok(record),
        None => Ok(record.insert(Record::open(Path::new(DAEMON_STATE))?)),
    }
}

impl Session {
    fn serve(mut self) -> std::io::Result<()> {
        loop {
            let (request, len) = match self.wire.request(&self.seat.0.long_request) {
                Ok(Some(request)) => request,
                Ok(None) => return Ok(()),
                Err(error) => return self.wire.conclude(Err(error.into())),
            };
            let outcome = match request {
                Ok(Request::Attach { run }) => return self.attach(&run),
                Ok(request) => self.obey(request, len),
                Err(why) => Err(anyhow!(why)),
            };
            self.daemon.counters.refused.fetch_add(outcome.is_err().into(), SeqCst);
            self.wire.conclude(outcome)?;
        }
    }

    fn obey(&mut self, request: Request, len: usize) -> Result<()> {
        let daemon = &self.daemon.clone();
        if matches!(request, Request::Begin { .. } | Request::KeepPolicy(_) | Request::Append(_)) {
            self.seat.0.spend(len + OVERHEAD, daemon.settings.record_per_user)?;
        }
        let answer = match request {
            Request::Hello => Message::Hello {
                no_ebpf: daemon.kernel.as_ref().err().cloned(),
                edition: kernel::edition(),
            },
            Request::Query(query) => return self.query(query),
            Request::Control { run, order } => return self.control(&run, &order),
            Request::Enrol { run, init, tables } => {
                Message::Enrolled(daemon.enrol(self.peer, &run, init, tables.as_ref())?.path)
            }
            Request::Reload { run, tables } => {
                let live = self.own(&run)?;
                return daemon.kernel()?.reload(live.cgroup_id, &tables);
            }
            Request::Begin { start, policy } => return self.begin(*start, &policy),
            Request::Resume { run } => {
                // Or it would wait for its own lock.
                self.writing = None;
                let (live, record) = (self.own(&run)?, opened(&mut self.record)?);
                ensure!(
                    self.peer.uid == 0 || record.run(&run)?.start.uid == self.peer.uid,
                    "that id is taken"
                );
                Message::Reached(self.writing.insert((live, record.resume(&run)?)).1.position())
            }
            Request::KeepPolicy(policy) => {
                ensure!(self.writing.is_some(), NOT_WRITING);
                return Ok(opened(&mut self.record)?.keep_policy(&policy)?);
            }
            Request::Append(events) => return self.append(events),
            Request::Finish(end) => {
                let (live, chain) = self.writing.take().context(NOT_WRITING)?;
                opened(&mut self.record)?.finish(chain, &End { ended: Timestamp::now(), ..end })?;
                live.finished.store(true, SeqCst);
                daemon.sweep();
                return Ok(());
            }
            Request::Attach { .. } | Request::Obeyed { .. } | Request::Drain => {
                bail!("this connection is not attached")
            }
        };
        Ok(self.wire.tell(&answer)?)
    }

    fn query(&mut self, query: Query) -> Result<()> {
        let (visitor, record) = (self.daemon.visitor(self.peer.uid), opened(&mut self.record)?);
        if !matches!(query, Query::Verify(_) | Query::Prune(_)) {
            return archive::answer(record, visitor, query, |message| {
                Ok(self.wire.tell(&message)?)
            });
        }
        // The turn is given up before the client, who may never read, is told.
        let (turn, mut answers) =
            ((lock(&self.seat.0.reading_all), lock(&self.daemon.reading_all)), Vec::new());
        archive::answer(record, visitor, query, |message| {
            answers.push(message);
            Ok(())
        })?;
        drop(turn);
        Ok(answers.iter().try_for_each(|message| self.wire.tell(message))?)
    }

    fn control(&mut self, id: &str, order: &Order) -> Result<()> {
        let visitor = self.daemon.visitor(self.peer.uid);
        visitor.run(opened(&mut self.record)?, id)?;
        let live = lock(&self.daemon.runs).get(id).cloned().context("it is not running")?;
        let may = visitor.rank == Rank::Admin || visitor.uid == live.owner;
        if *order != Order::Status {
            ensure!(may, "only whoever started it, root and the admin group may control it");
            log::info!("user {} orders run {id} of user {}: {order:?}", visitor.uid, live.owner);
        }
        let mut obeyed = live.order(visitor, order)?;
        // A question is not redacted as the record is, and is for whoever can answer it.
        obeyed
            .questions
            .iter_mut()
            .filter(|_| !may)
            .for_each(|it| it.target = "(see the record)".into());
        Ok(self.wire.tell(&Message::Obeyed(obeyed))?)
    }

    /// The run that this very client has enrolled.
    fn own(&self, id: &str) -> Result<Arc<Live>> {
        let live = lock(&self.daemon.runs).get(id).cloned();
        live.filter(|it| (it.supervisor, it.owner) == (self.peer.pid, self.peer.uid))
            .context("this client has enrolled no such run")
    }

    fn begin(&mut self, start: Start, policy: &PolicyText) -> Result<()> {
        let live = self.own(&start.id)?;
        ensure!(
            self.peer.uid == 0 || start.uid == self.peer.uid,
            "only root can start a run as another user"
        );
        let start =
            Start { started: Timestamp::now(), policy_digest: Some(policy.digest()), ..start };
        self.writing = Some((live, opened(&mut self.record)?.begin(&start, policy)?));
        self.daemon.counters.runs.fetch_add(1, SeqCst);
        Ok(())
    }

    fn append(&mut self, mut events: Vec<Event>) -> Result<()> {
        let ((_, chain), now) = (self.writing.as_mut().context(NOT_WRITING)?, Timestamp::now());
        // An event from the future would never be pruned, nor would any after it.
        events.iter_mut().for_each(|event| event.time = event.time.min(now));
        opened(&mut self.record)?.append(chain, &events)?;
        events.iter().for_each(|event| self.daemon.counters.count(event));
        Ok(())
    }

    fn attach(mut self, id: &str) -> std::io::Result<()> {
        let live = match self.own(id) {
            Ok(live) => live,
            Err(error) => return self.wire.conclude(Err(error)),
        };
        self.wire.conclude(Ok(()))?;
        let (attachment, wire) = (live.attach(), self.wire.try_clone()?);
        std::thread::scope(|scope| {
            std::thread::Builder::new().spawn_scoped(scope, || live.feed(attachment, wire))?;
            while let Ok(Some((Ok(request), _))) = self.wire.request(&self.seat.0.long_request) {
                match request {
                    Request::Obeyed { id, outcome } => live.obeyed(id, outcome),
                    Request::Drain if !live.is_behind() => {
                        self.daemon.pass_on_denials();
                        let reports =
                            self.daemon.kernel().ok().and_then(|it| it.reports(live.cgroup_id));
                        live.push(Message::Drained(reports));
                    }
                    _ => break,
                }
            }
            live.detach(attachment);
            self.wire.stream().shutdown(std::net::Shutdown::Both)
        })
    }
}

const NOT_WRITING: &str = "this connection writes no run's record";
