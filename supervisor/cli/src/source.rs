//! The record and the live runs, wherever they are: with the daemon, or in the user's state directory.

use std::path::PathBuf;

use agent_run_daemon::Wire;
use agent_run_daemon::archive::{self, Rank, Visitor};
use agent_run_daemon::protocol::{Message, Obeyed, Order, Query, Request};
use agent_run_recorder::{Error, Filter, Record, Recorded, Run};
use anyhow::{Context, Result};

use crate::args::Options;
use crate::setting::own_context;

pub enum Source {
    Daemon(Wire),
    /// With no record until the first run.
    Own(PathBuf, Option<Record>),
}

/// Takes the one answer that a query has.
macro_rules! one {
    ($source:expr, $query:expr, $variant:ident) => {{
        let mut answer = None;
        let asked = $source.query($query, |message| {
            if let agent_run_daemon::protocol::Message::$variant(it) = message {
                answer = Some(it);
            }
            Ok(())
        });
        asked.and_then(|()| anyhow::Context::context(answer, "the record has no answer to that"))
    }};
}
pub(crate) use one;

impl Source {
    pub fn open(options: &Options) -> Result<Source> {
        match if options.local { None } else { Wire::to_daemon()? } {
            Some(wire) => Ok(Source::Daemon(wire)),
            None => Ok(Source::Own(own_context()?.state_dir, None)),
        }
    }

    pub fn query(&mut self, query: Query, each: impl FnMut(Message) -> Result<()>) -> Result<()> {
        match self {
            Source::Daemon(wire) => {
                _ = wire.send(&Request::Query(query));
                wire.answers(each)
            }
            Source::Own(directory, record) => {
                if record.is_none() && directory.exists() {
                    *record = Some(Record::open(directory)?);
                }
                match (record, query) {
                    // All of it is the user's own, whoever a run was started as.
                    (Some(record), query) => {
                        archive::answer(record, Visitor { uid: 0, rank: Rank::Admin }, query, each)
                    }
                    (None, Query::Runs(_) | Query::Events(_)) => Ok(()),
                    (None, _) => Err(Error::Empty.into()),
                }
            }
        }
    }

    pub fn find(&mut self, wanted: Option<&str>) -> Result<Run> {
        Ok(*one!(self, Query::Find(wanted.map(Into::into)), Run)?)
    }

    pub fn runs(&mut self, filter: &Filter) -> Result<Vec<Run>> {
        let mut runs = Vec::new();
        self.query(Query::Runs(filter.clone()), |message| {
            runs.extend(if let Message::Run(run) = message { Some(*run) } else { None });
            Ok(())
        })?;
        Ok(runs)
    }

    /// Returns the `seq` up to which it has looked.
    pub fn events(
        &mut self,
        filter: &Filter,
        mut each: impl FnMut(Recorded) -> Result<()>,
    ) -> Result<i64> {
        let mut reached = filter.after;
        self.query(Query::Events(filter.clone()), |message| {
            match message {
                Message::Event(event) => each(*event)?,
                Message::Reached(seq) => reached = seq,
                _ => {}
            }
            Ok(())
        })?;
        Ok(reached)
    }

    pub fn order(&mut self, run: &str, order: &Order) -> Result<Obeyed> {
        let request = Request::Control { run: run.into(), order: order.clone() };
        let ask = |wire: &mut Wire, sent: &dyn Fn()| {
            let mut obeyed = None;
            wire.send(&request)?;
            sent();
            wire.answers(|message| {
                obeyed = if let Message::Obeyed(it) = message { Some(it) } else { None };
                Ok(())
            })?;
            obeyed.context("its supervisor does not answer")
        };
        match self {
            Source::Daemon(wire) => ask(wire, &|| {}),
            Source::Own(directory, _) => {
                let mut wire =
                    Wire::to_supervisor(directory, run).ok().context("it is not running")?;
                wire.stream().set_read_timeout(Some(order.patience()))?;
                order.reach(wire.peer()?.pid, |sent| ask(&mut wire, sent))
            }
        }
    }
}
