//! Reading runs and policies, and turning rows into values.

use jiff::Timestamp;
use rusqlite::types::Type;
use rusqlite::{OptionalExtension, Params, Row, params};
use serde::de::DeserializeOwned;
use serde::de::value::{Error as ValueError, StrDeserializer};

use crate::key::Digest;
use crate::{Error, Event, Filter, PolicyText, Record, Recorded, Result, Run, Start, State};

impl Record {
    /// Oldest first. Of the filter, what is about runs counts, and its span of time.
    pub fn runs(&self, filter: &Filter) -> Result<Vec<Run>> {
        let clause =
            "WHERE id = ifnull(?1, id) AND (?2 IS NULL OR name = ?2) AND uid = ifnull(?3, uid)
            AND ifnull(ended, ?4) >= ?4 AND started < ?5 AND (ended IS NULL OR NOT ?6) ORDER BY number";
        let span = filter.span();
        let mut runs = self.select_runs(
            clause,
            params![filter.run, filter.name, filter.uid, span.start, span.end, filter.running],
        )?;
        // One that crashed has no end to go by.
        runs.retain(|run| {
            run.state != State::Crashed || (!filter.running && self.last_sign_of(run) >= span.start)
        });
        Ok(runs)
    }

    fn last_sign_of(&self, run: &Run) -> i64 {
        let last = "SELECT time FROM events WHERE run = ? ORDER BY seq DESC LIMIT 1";
        let time = self.connection.query_one(last, [&run.start.id], |row| row.get(0));
        time.unwrap_or(run.start.started.as_microsecond())
    }

    /// The run with this id, name or prefix of an id, or else the latest. Of several with one name,
    /// the latest. With `uid`, only that user's runs exist.
    pub fn find(&self, wanted: Option<&str>, uid: Option<u32>) -> Result<Run> {
        let latest = "WHERE (?1 IS NULL OR id = ?1 OR name = ?1) AND uid = ifnull(?2, uid)
            ORDER BY number DESC LIMIT 1";
        if let Some(run) = self.select_runs(latest, params![wanted, uid])?.pop() {
            return Ok(run);
        }
        let wanted = wanted.ok_or(Error::Empty)?;
        let begun = "WHERE id >= ?1 AND id < ?1 || 'g' AND substr(id, 1, length(?1)) = ?1
            AND uid = ifnull(?2, uid) LIMIT 2";
        let mut found = self.select_runs(begun, params![wanted, uid])?;
        match (found.pop(), found.pop()) {
            (Some(run), None) => Ok(run),
            (Some(_), Some(_)) => Err(Error::Ambiguous(wanted.into())),
            (None, _) => Err(Error::NoSuchRun(wanted.into())),
        }
    }

    pub fn run(&self, id: &str) -> Result<Run> {
        self.select_runs("WHERE id = ?", [id])?.pop().ok_or_else(|| Error::NoSuchRun(id.into()))
    }

    pub fn policy(&self, digest: &Digest) -> Result<Option<PolicyText>> {
        let select = "SELECT layers FROM policies WHERE digest = ?";
        self.using(|db| db.query_one(select, [digest], |row| from_json(row, 0)).optional())
    }

    fn select_runs(&self, clause: &str, values: impl Params) -> Result<Vec<Run>> {
        self.using(|db| {
            let mut select = db.prepare_cached(&format!("SELECT * FROM runs {clause}"))?;
            select.query_map(values, |row| self.decode_run(row))?.collect()
        })
    }

    pub(crate) fn decode_run(&self, row: &Row) -> rusqlite::Result<Run> {
        let start = Start {
            id: row.get(0)?,
            name: row.get(1)?,
            started: time(row, 2)?,
            uid: row.get(5)?,
            command: from_json(row, 6)?,
            workspace: row.get(7)?,
            policy: from_json(row, 8)?,
            policy_digest: row.get(12)?,
            mode: optional(row, 13, from_word)?,
            level: optional(row, 14, from_word)?,
            decider: row.get(9)?,
            enforcers: from_json(row, 15)?,
        };
        let ended = optional(row, 3, time)?;
        Ok(Run {
            number: row.get(11)?,
            signature: row.get(16)?,
            state: match ended {
                Some(_) => State::Ended,
                None if self.is_being_written(&start.id) => State::Running,
                None => State::Crashed,
            },
            start,
            ended,
            status: row.get(4)?,
            outcome: optional(row, 17, from_word)?,
            events: row.get(18)?,
            seal: row.get(19)?,
            lost: row.get(10)?,
            pruned: optional(row, 20, from_json)?,
        })
    }
}

pub fn recorded(row: &Row) -> rusqlite::Result<Recorded> {
    Ok(Recorded {
        seq: row.get(0)?,
        run: row.get(2)?,
        position: row.get(14)?,
        event: event(row)?,
        hash: row.get(15)?,
        signature: row.get(16)?,
    })
}

pub fn event(row: &Row) -> rusqlite::Result<Event> {
    Ok(Event {
        time: time(row, 1)?,
        pid: row.get(3)?,
        program: row.get(4)?,
        action: from_word(row, 5)?,
        target: row.get(6)?,
        verdict: from_word(row, 7)?,
        enforced: row.get(8)?,
        rule: row.get(9)?,
        reason: row.get(10)?,
        fix: row.get(11)?,
        count: row.get(12)?,
        detail: optional(row, 13, from_json)?.unwrap_or_default(),
    })
}

pub fn optional<T>(
    row: &Row,
    column: usize,
    decode: fn(&Row, usize) -> rusqlite::Result<T>,
) -> rusqlite::Result<Option<T>> {
    (row.get_ref(column)?.data_type() != Type::Null).then(|| decode(row, column)).transpose()
}

pub fn time(row: &Row, column: usize) -> rusqlite::Result<Timestamp> {
    Timestamp::from_microsecond(row.get(column)?).map_err(undecodable(column))
}

pub fn borrowed<'r>(row: &'r Row, column: usize) -> rusqlite::Result<&'r str> {
    row.get_ref(column)?.as_str().map_err(undecodable(column))
}

pub fn from_json<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    serde_json::from_str(borrowed(row, column)?).map_err(undecodable(column))
}

fn from_word<T: DeserializeOwned>(row: &Row, column: usize) -> rusqlite::Result<T> {
    T::deserialize(StrDeserializer::<ValueError>::new(borrowed(row, column)?))
        .map_err(undecodable(column))
}

fn undecodable<E: std::error::Error + Send + Sync + 'static>(
    column: usize,
) -> impl FnOnce(E) -> rusqlite::Error {
    move |error| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, error.into())
}
