//! The thread that writes a run's events to the record, and keeps count of its denials.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, RecvTimeoutError, SyncSender, sync_channel};
use std::sync::{Arc, Mutex, MutexGuard};
use std::thread::{JoinHandle, Thread};
use std::time::{Duration, Instant};

use agent_run_policy::lock;
use agent_run_recorder::{Action, Consumption, End, Event, Folder, PolicyText, Verdict};
use anyhow::{Context, Result};

use crate::book::Book;
use crate::supervise::{Alarm, RaiseAlarm};

/// Past this many unwritten events, whoever has another waits, and so in turn does the agent.
const BACKLOG: usize = 2048;
/// How long an event waits for others to share its transaction, and how many may.
const LINGER: Duration = Duration::from_millis(20);
const MAX_BATCH: usize = 4096;
/// Meanwhile the scribe looks this often, so that whoever has an event need not wake it.
const LOOK_EVERY: Duration = Duration::from_millis(4);
const MAX_DISTINCT: usize = 1000;

/// One denied target, however often it was tried.
pub struct Denial {
    pub first: Event,
    pub count: u64,
}

#[derive(Default)]
pub struct Summary {
    /// In the order of their first attempts.
    pub denials: Vec<Denial>,
    pub denied: u64,
    pub lost: u64,
    pub consumption: Consumption,
    positions: HashMap<(Action, String), usize>,
}

impl Summary {
    fn count(&mut self, event: &Event) {
        if event.action == Action::Gap {
            return self.lost += u64::from(event.count);
        }
        self.consumption.add(&event.detail, 1);
        let is_denial = event.verdict == Verdict::Deny || !event.enforced;
        if !is_denial || event.action == Action::Limit {
            return;
        }
        self.denied += 1;
        let key = (event.action, event.target.clone());
        if let Some(position) = self.positions.get(&key) {
            self.denials[*position].count += 1;
        } else if self.denials.len() < MAX_DISTINCT {
            self.positions.insert(key, self.denials.len());
            self.denials.push(Denial { first: event.clone(), count: 1 });
        }
    }
}

enum Entry {
    Event(Box<Event>),
    Policy(PolicyText),
    /// Dropped once all before it is written.
    Flush(SyncSender<()>),
    End(End),
}

#[derive(Clone)]
pub struct Pen {
    entries: SyncSender<Entry>,
    writing: Arc<Mutex<()>>,
    scribe: Thread,
}

impl Pen {
    pub fn write(&self, event: Event) {
        // If the scribe is gone, it has raised the alarm that ends the run.
        _ = self.entries.send(Entry::Event(event.into()));
    }

    pub fn keep(&self, policy: PolicyText) {
        self.urge(Entry::Policy(policy));
    }

    pub fn flush(&self) {
        let (sender, written) = sync_channel(0);
        self.urge(Entry::Flush(sender));
        _ = written.recv();
    }

    fn urge(&self, entry: Entry) {
        _ = self.entries.send(entry);
        self.scribe.unpark();
    }

    /// Keeps the scribe out of the database. To be stopped in there would hold up every other run.
    pub fn hold(&self) -> MutexGuard<'_, ()> {
        lock(&self.writing)
    }
}

pub struct Scribe {
    pub pen: Pen,
    thread: JoinHandle<Result<Summary>>,
}

impl Scribe {
    pub fn start(book: Book, alarm: Arc<RaiseAlarm>) -> Result<Scribe> {
        let (sender, entries) = sync_channel(BACKLOG);
        let writing = Arc::<Mutex<()>>::default();
        let turn = writing.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            write_all(book, &entries, &turn)
                .inspect_err(|_| _ = alarm.send(&Alarm::Failure, &[]))
                .context("the run was ended, because it can no longer be recorded")
        })?;
        Ok(Scribe {
            pen: Pen { entries: sender, writing, scribe: thread.thread().clone() },
            thread,
        })
    }

    pub fn finish(self, end: End) -> Result<Summary> {
        self.pen.urge(Entry::End(end));
        self.thread.join().ok().context("the scribe's thread panicked")?
    }
}

fn write_all(mut book: Book, entries: &Receiver<Entry>, writing: &Mutex<()>) -> Result<Summary> {
    let (mut summary, mut folder, mut lingers_until) =
        (Summary::default(), Folder::default(), None);
    loop {
        let entry = match (lingers_until, folder.due()) {
            (None, None) => entries.recv().map_err(Into::into),
            (None, Some(due)) => {
                entries.recv_timeout(due.saturating_duration_since(Instant::now()))
            }
            (Some(until), _) => match entries.try_recv() {
                Ok(entry) => Ok(entry),
                Err(_) if Instant::now() < until => {
                    std::thread::park_timeout(LOOK_EVERY);
                    continue;
                }
                Err(_) => Err(RecvTimeoutError::Timeout),
            },
        };
        let other = match entry {
            Ok(Entry::Event(event)) => {
                summary.count(&event);
                folder.push(*event);
                let until = *lingers_until.get_or_insert_with(|| Instant::now() + LINGER);
                if folder.waiting() < MAX_BATCH && Instant::now() < until {
                    continue;
                }
                None
            }
            Err(RecvTimeoutError::Timeout) => None,
            other => Some(other?),
        };
        let (_turn, batch) = (lock(writing), folder.take(other.is_some()));
        lingers_until = None;
        if !batch.is_empty() {
            book.append(batch)?;
        }
        match other {
            Some(Entry::Policy(policy)) => book.keep_policy(policy)?,
            Some(Entry::End(end)) => return book.finish(end).map(|()| summary),
            Some(Entry::Flush(waiter)) => drop(waiter),
            Some(Entry::Event(_)) | None => {}
        }
    }
}
