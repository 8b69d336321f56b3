//! Reading the record.

use std::ops::ControlFlow;

use jiff::Timestamp;
use rusqlite::types::Type;
use rusqlite::{Params, Row};
use serde::de::DeserializeOwned;

use crate::{Error, Event, Record, Recorded, Run, Verdict};

impl Record {
    /// Oldest first.
    pub fn runs(&self) -> Result<Vec<Run>, Error> {
        self.select_runs("ORDER BY rowid", [])
    }

    /// The run with this id, name or prefix of an id, or else the latest. Of several with one name,
    /// the latest.
    pub fn find(&self, wanted: Option<&str>) -> Result<Run, Error> {
        let Some(wanted) = wanted else {
            return self.select_runs("ORDER BY rowid DESC LIMIT 1", [])?.pop().ok_or(Error::Empty);
        };
        if let Some(run) = self
            .select_runs("WHERE id = ?1 OR name = ?1 ORDER BY rowid DESC LIMIT 1", [wanted])?
            .pop()
        {
            return Ok(run);
        }
        let mut found = self.select_runs(
            "WHERE id >= ?1 AND id < ?1 || 'g' AND substr(id, 1, length(?1)) = ?1 LIMIT 2",
            [wanted],
        )?;
        match (found.pop(), found.pop()) {
            (Some(run), None) => Ok(run),
            (Some(_), Some(_)) => Err(Error::Ambiguous(wanted.into())),
            (None, _) => Err(Error::NoSuchRun(wanted.into())),
        }
    }

    fn select_runs(&self, clause: &str, values: impl Params) -> Result<Vec<Run>, Error> {
        self.using(|db| {
            db.prepare(&format!("SELECT * FROM runs {clause}"))?.query_map(values, run)?.collect()
        })
    }

    /// Calls `visit` with each event of a run, in order, until it breaks off.
    pub fn events<B>(
        &self,
        run: &str,
        mut visit: impl FnMut(Recorded) -> ControlFlow<B>,
    ) -> Result<Option<B>, Error> {
        self.using(|db| {
            for event in db
                .prepare("SELECT * FROM events WHERE run = ? ORDER BY seq")?
                .query_map([run], event)?
            {
                if let ControlFlow::Break(reason) = visit(event?) {
                    return Ok(Some(reason));
                }
            }
            Ok(None)
        })
    }
}

fn run(row: &Row) -> rusqlite::Result<Run> {
    Ok(Run {
        id: row.get(0)?,
        name: row.get(1)?,
        started: time(row.get(2)?, 2)?,
        ended: row.get::<_, Option<i64>>(3)?.map(|ended| time(ended, 3)).transpose()?,
        status: row.get(4)?,
        uid: row.get(5)?,
        command: json(&row.get::<_, String>(6)?, 6)?,
        workspace: row.get(7)?,
        policy: json(&row.get::<_, String>(8)?, 8)?,
        decider: row.get(9)?,
        lost: row.get(10)?,
    })
}

fn event(row: &Row) -> rusqlite::Result<Recorded> {
    let event = Event {
        time: time(row.get(1)?, 1)?,
        pid: row.get(3)?,
        program: row.get(4)?,
        action: json(&format!("\"{}\"", row.get::<_, String>(5)?), 5)?,
        target: row.get(6)?,
        verdict: Verdict::of(row.get::<_, String>(7)? == Verdict::Allow.name()),
        enforced: row.get(8)?,
        rule: row.get(9)?,
        reason: row.get(10)?,
        fix: row.get(11)?,
    };
    Ok(Recorded { seq: row.get(0)?, run: row.get(2)?, event })
}

fn time(microseconds: i64, column: usize) -> rusqlite::Result<Timestamp> {
    Timestamp::from_microsecond(microseconds)
        .map_err(|_| rusqlite::Error::IntegralValueOutOfRange(column, microseconds))
}

fn json<T: DeserializeOwned>(text: &str, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(text).map_err(|error| {
        rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
    })
}
