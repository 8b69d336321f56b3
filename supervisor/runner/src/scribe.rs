//! The thread that writes a run's events to the record, and keeps count of its denials.

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::{Duration, Instant};

use agent_run_policy::Action;
use agent_run_recorder::{Event, Record, Verdict};
use anyhow::{Context, Result};

use crate::supervise::{Alarm, RaiseAlarm};

/// Past this many unwritten events, whoever has another waits, and so in turn does the agent.
const BACKLOG: usize = 512;
/// How long an event waits for others to share its transaction.
const LINGER: Duration = Duration::from_millis(20);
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
    positions: HashMap<(Action, String), usize>,
}

impl Summary {
    fn count(&mut self, event: &Event) {
        if event.verdict == Verdict::Allow {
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
    /// Dropped once all before it is written.
    Flush(SyncSender<()>),
}

#[derive(Clone)]
pub struct Pen(SyncSender<Entry>);

impl Pen {
    pub fn write(&self, event: Event) {
        // If the scribe is gone, it has raised the alarm that ends the run.
        _ = self.0.send(Entry::Event(event.into()));
    }

    pub fn flush(&self) {
        let (sender, written) = sync_channel(0);
        _ = self.0.send(Entry::Flush(sender));
        _ = written.recv();
    }
}

pub struct Scribe {
    pen: Pen,
    run: String,
    thread: JoinHandle<Result<(Record, Summary)>>,
}

impl Scribe {
    pub fn start(record: Record, run: String, alarm: Arc<RaiseAlarm>) -> Result<Scribe> {
        let (sender, entries) = sync_channel(BACKLOG);
        let id = run.clone();
        let thread = std::thread::Builder::new().spawn(move || {
            let summary = write_all(&record, &id, &entries)
                .inspect_err(|_| _ = alarm.send(&Alarm::Failure, &[]));
            Ok((
                record,
                summary.context("the run was ended, because it can no longer be recorded")?,
            ))
        })?;
        Ok(Scribe { pen: Pen(sender), run, thread })
    }

    pub fn pen(&self) -> Pen {
        self.pen.clone()
    }

    /// Call once every other pen is dropped.
    pub fn finish(self, status: i32, lost: u64) -> Result<Summary> {
        drop(self.pen);
        let (record, summary) =
            self.thread.join().ok().context("the scribe's thread panicked")??;
        record.finish(&self.run, status, lost as i64)?;
        Ok(Summary { lost, ..summary })
    }
}

fn write_all(record: &Record, run: &str, entries: &Receiver<Entry>) -> Result<Summary> {
    let mut summary = Summary::default();
    while let Ok(first) = entries.recv() {
        let deadline = Instant::now() + LINGER;
        let more = std::iter::from_fn(|| {
            entries.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()
        });
        let (mut batch, mut waiter) = (Vec::new(), None);
        for entry in std::iter::once(first).chain(more) {
            match entry {
                Entry::Event(event) => batch.push(*event),
                Entry::Flush(sender) => {
                    waiter = Some(sender);
                    break;
                }
            }
        }
        record.append(run, &batch)?;
        batch.iter().for_each(|event| summary.count(event));
        drop(waiter);
    }
    Ok(summary)
}
