//! Answering queries about a record, for whoever may see all of it or only their own runs.

use agent_run_recorder::{Action, Error, Filter, Record, Run};
use anyhow::{Result, ensure};

use crate::protocol::{Message, Query};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Rank {
    User,
    /// Reads every run.
    Auditor,
    /// Also controls every run, and prunes.
    Admin,
}

#[derive(Clone, Copy, Debug)]
pub struct Visitor {
    pub uid: u32,
    pub rank: Rank,
}

impl Visitor {
    /// The only user whose runs exist for this one, if there is such a limit.
    fn confined_to(self) -> Option<u32> {
        (self.rank == Rank::User).then_some(self.uid)
    }

    /// Another's run is not told from one that never was.
    pub fn run(self, record: &Record, id: &str) -> Result<Run> {
        let run = Some(record.run(id)?)
            .filter(|run| self.confined_to().is_none_or(|it| it == run.start.uid));
        Ok(run.ok_or_else(|| Error::NoSuchRun(id.into()))?)
    }

    fn narrow(self, filter: Filter) -> Result<Filter> {
        let uid = self.confined_to().or(filter.uid);
        ensure!(
            filter.uid.is_none_or(|it| Some(it) == uid),
            "other users' runs are for the audit group to read"
        );
        Ok(Filter { uid, ..filter })
    }
}

pub fn answer(
    record: &Record,
    visitor: Visitor,
    query: Query,
    mut tell: impl FnMut(Message) -> Result<()>,
) -> Result<()> {
    match query {
        Query::Runs(filter) => record
            .runs(&visitor.narrow(filter)?)?
            .into_iter()
            .try_for_each(|run| tell(Message::Run(run.into()))),
        Query::Find(wanted) => {
            // An administrator's latest run is their own, if they have one.
            let own = wanted.is_none().then(|| record.find(None, Some(visitor.uid)).ok()).flatten();
            let own = own.filter(|_| visitor.uid != 0);
            let run =
                own.map_or_else(|| record.find(wanted.as_deref(), visitor.confined_to()), Ok)?;
            tell(Message::Run(run.into()))
        }
        Query::Events(filter) => {
            let last = record
                .events(&visitor.narrow(filter)?, |event| tell(Message::Event(event.into())))?;
            tell(Message::Reached(last))
        }
        Query::Policy { run, digest } => {
            let mut is_its = visitor.run(record, &run)?.start.policy_digest == Some(digest);
            let reloads =
                Filter { run: Some(run), action: Some(Action::Reload), ..Filter::default() };
            record.events(&reloads, |it| {
                is_its |= it.event.target == digest.to_string();
                anyhow::Ok(())
            })?;
            record
                .policy(&digest)?
                .filter(|_| is_its)
                .map_or(Ok(()), |text| tell(Message::Policy(text)))
        }
        Query::Export(run) => {
            record.export(&visitor.run(record, &run)?.start.id, |line| tell(Message::Line(line)))
        }
        Query::Key => tell(Message::Key(record.public_key()?)),
        Query::Prunings => tell(Message::Prunings(record.last_pruned()?)),
        Query::Verify(key) => {
            let mut findings = record.verify(key)?;
            let is_hidden =
                |run: &str| visitor.rank == Rank::User && visitor.run(record, run).is_err();
            findings.unfinished.retain(|it| !is_hidden(&it.run));
            for fault in &mut findings.faults {
                if fault.run.take_if(|run| is_hidden(run)).is_some() {
                    (fault.what, fault.seq) = ("another user's run does not verify".into(), None);
                }
            }
            tell(Message::Findings(findings))
        }
        Query::Prune(retention) => {
            ensure!(
                visitor.rank == Rank::Admin,
                "only root and the admin group may prune the host's record"
            );
            tell(Message::Pruned(record.prune(retention)?))
        }
    }
}
