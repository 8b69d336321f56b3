//! Where a run is written: the user's own record, or the daemon's.

use std::path::Path;

use agent_run_daemon::Wire;
use agent_run_daemon::protocol::{Message, Query, Request};
use agent_run_recorder::{Chain, End, Event, PolicyText, Record, Start, State};
use anyhow::{Context, Result};

use crate::link::Link;

/// Keeps a request well within the daemon's limit, whatever its text needs escaping.
const REQUEST_BYTES: usize = 512 << 10;

pub enum Shelf {
    Own(Record),
    Daemons(Link),
}

pub enum Book {
    Own(Record, Box<Chain>),
    Daemons { link: Link, run: String, written: i64 },
}

impl Shelf {
    pub fn open(state: &Path, link: Option<Link>) -> Result<Shelf> {
        if let Some(link) = link {
            return Ok(Shelf::Daemons(link));
        }
        let record = Record::open(state)?;
        // Now, so that the command need not wait for the key to be read.
        record.public_key()?;
        Ok(Shelf::Own(record))
    }

    pub fn begin(self, start: Start, policy: PolicyText) -> Result<Book> {
        match self {
            Shelf::Own(record) => {
                Ok(record.begin(&start, &policy).map(|chain| Book::Own(record, chain.into()))?)
            }
            Shelf::Daemons(mut link) => {
                let (run, begin) =
                    (start.id.clone(), Request::Begin { start: start.into(), policy });
                link.persist(|wire, is_new| {
                    if is_new && resume(wire, &run).is_ok() { Ok(None) } else { wire.ask(&begin) }
                })?;
                Ok(Book::Daemons { link, run, written: 0 })
            }
        }
    }
}

impl Book {
    pub fn append(&mut self, mut events: Vec<Event>) -> Result<()> {
        let (link, run, written) = match self {
            Book::Own(record, chain) => return Ok(record.append(chain, &events)?),
            Book::Daemons { link, run, written } => (link, run, written),
        };
        while !events.is_empty() {
            let mut size = 0;
            let fits = |event: &&Event| {
                let before = size;
                size += 256 + event.target.len() + event.fix.as_ref().map_or(0, String::len);
                before < REQUEST_BYTES
            };
            let len = events.iter().take_while(fits).count();
            let append = Request::Append(events.drain(..len).collect());
            // A daemon may die between its commit and its answer.
            link.persist(|wire, is_new| {
                if is_new && resume(wire, run)? > *written { Ok(None) } else { wire.ask(&append) }
            })?;
            *written += len as i64;
        }
        Ok(())
    }

    pub fn keep_policy(&mut self, policy: PolicyText) -> Result<()> {
        match self {
            Book::Own(record, _) => Ok(record.keep_policy(&policy)?),
            Book::Daemons { link, run, .. } => {
                let keep = Request::KeepPolicy(policy);
                link.persist(|wire, is_new| {
                    if is_new {
                        resume(wire, run)?;
                    }
                    wire.ask(&keep).map(drop)
                })
            }
        }
    }

    pub fn finish(self, end: End) -> Result<()> {
        match self {
            Book::Own(record, chain) => Ok(record.finish(*chain, &end)?),
            Book::Daemons { mut link, run, .. } => link.persist(|wire, is_new| {
                if is_new {
                    let found = wire.ask(&Request::Query(Query::Find(Some(run.clone()))))?;
                    if matches!(found, Some(Message::Run(run)) if run.state == State::Ended) {
                        return Ok(());
                    }
                    resume(wire, &run)?;
                }
                wire.ask(&Request::Finish(end)).map(drop)
            }),
        }
    }
}

/// Returns how many events the daemon has.
fn resume(wire: &mut Wire, run: &str) -> Result<i64> {
    let answer = wire.ask(&Request::Resume { run: run.into() })?;
    answer
        .and_then(|it| if let Message::Reached(at) = it { Some(at) } else { None })
        .context("no answer")
}
