//! Finding events.

use std::ops::{Range, RangeInclusive};

use jiff::Timestamp;
use rusqlite::{Connection, Row};
use serde::{Deserialize, Serialize};

use crate::index::{BLOCK, Owners, Term, old_name, open_block};
use crate::read::{borrowed, recorded};
use crate::schema::column;
use crate::target::subject;
use crate::{Action, Error, Record, Recorded, Verdict};

/// A reader that is slow to take its events holds no snapshot meanwhile, and so cannot make the
/// write-ahead log grow. It gets them this many blocks at a time.
const BLOCKS_AT_ONCE: i64 = 32;

/// An event must meet all that is set.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Filter {
    /// A whole id.
    pub run: Option<String>,
    pub name: Option<String>,
    pub uid: Option<u32>,
    pub since: Option<Timestamp>,
    pub until: Option<Timestamp>,
    pub verdict: Option<Verdict>,
    pub action: Option<Action>,
    pub program: Option<String>,
    /// A host, or a path with all beneath it.
    pub subject: Option<String>,
    /// For a list of runs: only those that have not ended or crashed.
    pub running: bool,
    /// Only what has a greater `seq`.
    pub after: i64,
}

impl Filter {
    /// In microseconds.
    pub(crate) fn span(&self) -> Range<i64> {
        let bound = |time: Option<Timestamp>, open| time.map_or(open, Timestamp::as_microsecond);
        bound(self.since, i64::MIN)..bound(self.until, i64::MAX)
    }

    fn kind(&self) -> [Option<&str>; 3] {
        [self.verdict.map(Verdict::name), self.action.map(Action::name), self.program.as_deref()]
    }

    fn root(&self) -> Option<&str> {
        self.subject.as_deref().map(|subject| subject.trim_end_matches('/'))
    }

    fn terms(&self) -> Vec<Term> {
        let kind = self.kind().map(Option::unwrap_or_default);
        let terms = [
            self.root().map(Term::subject),
            (kind != [""; 3]).then(|| Term::kind(kind)),
            self.run.as_deref().map(Term::run),
            self.name.as_deref().map(Term::name),
            self.uid.map(Term::uid),
        ];
        terms.into_iter().flatten().collect()
    }

    fn admits(&self, db: &Connection, row: &Row, owners: &mut Owners) -> rusqlite::Result<bool> {
        for (wanted, column) in self.kind().into_iter().chain([self.run.as_deref()]).zip([
            column::VERDICT,
            column::ACTION,
            column::PROGRAM,
            column::RUN,
        ]) {
            if wanted.is_some() && wanted != Some(borrowed(row, column)?) {
                return Ok(false);
            }
        }
        if let Some(root) = self.root() {
            let within = |path: &str| {
                path.strip_prefix(root).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
            };
            if !within(subject(borrowed(row, column::ACTION)?, borrowed(row, column::TARGET)?))
                && !old_name(row).is_some_and(|name| within(&name))
            {
                return Ok(false);
            }
        }
        if self.name.is_some() || self.uid.is_some() {
            let (name, uid) = owners.of(db, borrowed(row, column::RUN)?)?;
            if (self.name.is_some() && self.name != *name)
                || (self.uid.is_some() && self.uid != *uid)
            {
                return Ok(false);
            }
        }
        Ok(self.span().contains(&row.get(column::TIME)?))
    }
}

impl Record {
    /// Calls `visit` with each event that matches, in order. Returns the `seq` up to which it looked.
    pub fn events<E: From<Error>>(
        &self,
        filter: &Filter,
        mut visit: impl FnMut(Recorded) -> Result<(), E>,
    ) -> Result<i64, E> {
        let (last, mut owners) = (self.last_seq()?, Owners::default());
        for stretch in self.using(|db| candidates(db, filter, last))? {
            let found = self.using(|db| {
                let mut select =
                    db.prepare_cached("SELECT * FROM events WHERE seq BETWEEN ? AND ?")?;
                let (mut rows, mut found) =
                    (select.query([stretch.start(), stretch.end()])?, Vec::new());
                while let Some(row) = rows.next()? {
                    if filter.admits(db, row, &mut owners)? {
                        found.push(recorded(row)?);
                    }
                }
                Ok(found)
            })?;
            found.into_iter().try_for_each(&mut visit)?;
        }
        Ok(last)
    }
}

/// The stretches of `seq`, up to `last`, in which a match can be.
fn candidates(
    db: &Connection,
    filter: &Filter,
    last: i64,
) -> rusqlite::Result<Vec<RangeInclusive<i64>>> {
    let (mut from, mut to) = (filter.after.clamp(0, last) + 1, last);
    if let Some(run) = &filter.run {
        let ends = "SELECT (SELECT ifnull(min(seq), 1) FROM events WHERE run = ?1),
            (SELECT ifnull(max(seq), 0) FROM events WHERE run = ?1)";
        let (first, latest): (i64, i64) = db.query_one(ends, [run], |row| row.try_into())?;
        (from, to) = (from.max(first), to.min(latest));
    }
    let (terms, span, mut blocks) = (filter.terms(), filter.span(), Vec::new());
    let mut select = db.prepare_cached(
        "SELECT number, terms FROM blocks WHERE number BETWEEN ? AND ? AND latest >= ? AND earliest < ?",
    )?;
    let full = (to / BLOCK).min(open_block(last) - 1);
    let mut rows = select.query([from / BLOCK, full, span.start, span.end])?;
    while let Some(row) = rows.next()? {
        let held = row.get_ref(1)?.as_blob().unwrap_or_default();
        if terms.iter().all(|term| term.may_be_in(held)) {
            blocks.push(row.get::<_, i64>(0)?);
        }
    }
    blocks.push(open_block(last));
    let stretches =
        blocks.chunk_by(|a, b| a + 1 == *b && b % BLOCKS_AT_ONCE != 0).map(|adjacent| {
            (adjacent[0] * BLOCK).max(from)
                ..=((adjacent[adjacent.len() - 1] + 1) * BLOCK - 1).min(to)
        });
    Ok(stretches.collect())
}
