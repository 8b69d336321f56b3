//! The index of the events: for each block of them, its span of time and a Bloom filter of all that
//! can be searched for. A query reads only the blocks that may match.
//!
//! SQL indexes on these columns would cost each event several writes at random places. This costs
//! one row for each block, at the end of its table.

use std::collections::HashMap;
use std::ops::Range;

use rusqlite::{Connection, OptionalExtension, Row, params};

use crate::read::borrowed;
use crate::schema::column;
use crate::target::subject;
use crate::{Detail, Record, Result};

/// Block `n` holds the events from `n * BLOCK` up to the next block.
pub const BLOCK: i64 = 128;

/// These make one answer in 300 a false one.
const BITS_PER_TERM: usize = 12;
const PROBES: u64 = 8;

/// Something that can be searched for, hashed with FNV-1a. The hashes are part of the format.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Term(u64);

impl Term {
    fn of(kind: u8, parts: &[&str]) -> Term {
        let first = Term(0xcbf2_9ce4_8422_2325).then(kind);
        parts.iter().fold(first, |term, part| part.bytes().fold(term.then(0), Term::then))
    }

    fn then(self, byte: u8) -> Term {
        Term((self.0 ^ u64::from(byte)).wrapping_mul(0x100_0000_01b3))
    }

    pub fn run(id: &str) -> Term {
        Term::of(b'r', &[id])
    }

    pub fn name(name: &str) -> Term {
        Term::of(b'n', &[name])
    }

    pub fn uid(uid: u32) -> Term {
        Term::of(b'u', &[&uid.to_string()])
    }

    /// A verdict, an action and a program that go together. Any of them may be empty.
    pub fn kind(parts: [&str; 3]) -> Term {
        Term::of(b'k', &parts)
    }

    pub fn subject(subject: &str) -> Term {
        Term::of(b's', &[subject])
    }

    fn bits(self, len: usize) -> impl Iterator<Item = (usize, u8)> {
        let mixed = (self.0 ^ self.0 >> 29).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        (0..PROBES).map(move |probe| {
            let spread = mixed.wrapping_add(probe.wrapping_mul(mixed.rotate_left(32))) >> 32;
            let bit = ((spread * 8 * len as u64) >> 32) as usize;
            (bit / 8, 1 << (bit % 8))
        })
    }

    pub fn may_be_in(self, filter: &[u8]) -> bool {
        self.bits(filter.len()).all(|(at, bit)| filter.get(at).is_none_or(|byte| byte & bit != 0))
    }
}

/// The runs' names and users, each looked up once.
#[derive(Default)]
pub struct Owners(HashMap<String, (Option<String>, Option<u32>)>);

impl Owners {
    pub fn of(
        &mut self,
        db: &Connection,
        run: &str,
    ) -> rusqlite::Result<&(Option<String>, Option<u32>)> {
        if !self.0.contains_key(run) {
            let mut select = db.prepare_cached("SELECT name, uid FROM runs WHERE id = ?")?;
            let found = select.query_one([run], |row| Ok((row.get(0)?, row.get(1)?))).optional()?;
            self.0.insert(run.into(), found.unwrap_or_default());
        }
        Ok(&self.0[run])
    }
}

/// A renamed file's old name, by which it can be found too.
pub fn old_name(row: &Row) -> Option<String> {
    let detail = borrowed(row, column::DETAIL).ok().filter(|detail| detail.contains("\"from\""))?;
    serde_json::from_str::<Detail>(detail).ok()?.from
}

/// What one block holds.
#[derive(Default)]
pub struct Summary {
    pub times: Option<Range<i64>>,
    terms: Vec<Term>,
    /// Neighbours mostly have these in common.
    last_run: String,
    last_kind: Option<Term>,
}

impl Summary {
    /// `row` is all of an event.
    pub fn add(&mut self, db: &Connection, row: &Row, owners: &mut Owners) -> rusqlite::Result<()> {
        let (time, run): (i64, _) = (row.get(column::TIME)?, borrowed(row, column::RUN)?);
        let times = self.times.get_or_insert(time..time);
        *times = times.start.min(time)..times.end.max(time);
        if self.last_run != run {
            let (name, uid) = owners.of(db, run)?;
            self.terms.extend(
                [Some(Term::run(run)), name.as_deref().map(Term::name), uid.map(Term::uid)]
                    .iter()
                    .flatten(),
            );
            run.clone_into(&mut self.last_run);
        }
        let kind = [
            borrowed(row, column::VERDICT)?,
            borrowed(row, column::ACTION)?,
            borrowed(row, column::PROGRAM)?,
        ];
        if self.last_kind.replace(Term::kind(kind)) != self.last_kind {
            let some =
                |mask: usize| [0, 1, 2].map(|at| if mask >> at & 1 == 1 { kind[at] } else { "" });
            self.terms.extend((1..8).map(|mask| Term::kind(some(mask))));
        }
        self.add_subject(subject(kind[1], borrowed(row, column::TARGET)?));
        old_name(row).iter().for_each(|name| self.add_subject(name));
        Ok(())
    }

    /// A path counts for each directory above it too.
    fn add_subject(&mut self, subject: &str) {
        let mut term = Term::subject("");
        for byte in subject.bytes() {
            if byte == b'/' {
                self.terms.push(term);
            }
            term = term.then(byte);
        }
        self.terms.push(term);
    }

    fn filter(mut self) -> Vec<u8> {
        self.terms.sort_unstable();
        self.terms.dedup();
        let mut filter = vec![0; self.terms.len() * BITS_PER_TERM / 8 + 8];
        let len = filter.len();
        self.terms.iter().flat_map(|term| term.bits(len)).for_each(|(at, bit)| filter[at] |= bit);
        filter
    }

    /// Whether a query would find all of this through the index's row for block `number`.
    pub fn is_indexed_as(&self, db: &Connection, number: i64) -> rusqlite::Result<bool> {
        let Some(times) = &self.times else { return Ok(true) };
        let select = "SELECT terms FROM blocks WHERE number = ? AND earliest <= ? AND latest >= ?";
        let covers = |row: &Row| {
            let filter = row.get_ref(0)?.as_blob();
            Ok(filter.is_ok_and(|filter| self.terms.iter().all(|term| term.may_be_in(filter))))
        };
        let found = db.prepare_cached(select)?.query_one([number, times.start, times.end], covers);
        Ok(found.optional()? == Some(true))
    }
}

/// The blocks before this one are full when `seq` is the last event.
pub fn open_block(seq: i64) -> i64 {
    (seq + 1) / BLOCK
}

impl Record {
    /// Indexes the blocks that the events after `before`, up to `last`, have filled.
    pub(crate) fn index(&self, before: i64, last: i64) -> Result<()> {
        let mut owners = Owners::default();
        self.using(|db| {
            for number in open_block(before)..open_block(last) {
                let mut select =
                    db.prepare_cached("SELECT * FROM events WHERE seq BETWEEN ? AND ?")?;
                let mut rows = select.query([number * BLOCK, (number + 1) * BLOCK - 1])?;
                let mut summary = Summary::default();
                while let Some(row) = rows.next()? {
                    summary.add(db, row, &mut owners)?;
                }
                let Some(times) = summary.times.clone() else { continue };
                db.prepare_cached("INSERT OR REPLACE INTO blocks VALUES (?, ?, ?, ?)")?
                    .execute(params![number, times.start, times.end, summary.filter()])?;
            }
            Ok(())
        })
    }
}
