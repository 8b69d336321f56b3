//! Retention. The oldest events go first, and signed notes say what went, so that the rest verifies.

use std::time::Duration;

use jiff::Timestamp;
use rusqlite::{OptionalExtension, params};
use serde::{Deserialize, Serialize};

use crate::chain::{Purpose, Tip};
use crate::index::open_block;
use crate::model::json;
use crate::read::{optional, time};
use crate::{Action, Filter, Record, Result, State};

/// Events to a transaction, so that no run waits long for its turn to write.
const AT_ONCE: i64 = 100_000;

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Retention {
    pub max_age: Option<Duration>,
    /// In bytes.
    pub max_size: Option<u64>,
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Pruned {
    pub runs: u64,
    pub events: u64,
}

impl Record {
    pub fn prune(&self, retention: Retention) -> Result<Pruned> {
        let age = retention.max_age.map(|age| i64::try_from(age.as_micros()).unwrap_or(i64::MAX));
        let cutoff =
            age.map_or(i64::MIN, |age| Timestamp::now().as_microsecond().saturating_sub(age));
        let (mut pruned, mut verified) = (Pruned::default(), false);
        loop {
            let (first, last) = (self.first_seq()?, self.last_seq()?);
            let (through, before) = self.next_cut(first, last, cutoff, retention.max_size)?;
            if through < first && self.emptied(through, before)?.is_empty() {
                return Ok(pruned);
            }
            // A note of pruning would vouch for whatever had been done before it.
            if !std::mem::replace(&mut verified, true)
                && let Some(fault) = self.verify(None)?.faults.first()
            {
                return Err(self.tampered(fault));
            }
            let (runs, events) = self.writing(|| self.cut(through, before))?;
            runs.iter().for_each(|run| self.drop_anchor(run));
            pruned =
                Pruned { runs: pruned.runs + runs.len() as u64, events: pruned.events + events };
            self.using(|db| {
                db.prepare("PRAGMA incremental_vacuum")?.query_map([], |_| Ok(()))?.count();
                db.execute_batch("PRAGMA wal_checkpoint(PASSIVE)")
            })?;
        }
    }

    pub fn last_pruned(&self) -> Result<Option<Timestamp>> {
        self.using(|db| {
            db.query_one("SELECT max(time) FROM prunings", [], |row| optional(row, 0, time))
        })
    }

    fn first_seq(&self) -> Result<i64> {
        let first = self.using(|db| {
            db.query_one("SELECT min(seq) FROM events", [], |row| row.get::<_, Option<i64>>(0))
        })?;
        first.map_or_else(|| self.last_seq().map(|last| last + 1), Ok)
    }

    /// The last event to remove now, and the time before which a run that has none left goes too.
    fn next_cut(
        &self,
        first: i64,
        last: i64,
        cutoff: i64,
        max_size: Option<u64>,
    ) -> Result<(i64, i64)> {
        self.using(|db| {
            let young = "SELECT seq - 1 FROM events WHERE seq < ? AND time >= ? LIMIT 1";
            let by_age =
                db.query_one(young, [first + AT_ONCE, cutoff], |row| row.get(0)).optional()?;
            let by_age = by_age.unwrap_or(last.min(first + AT_ONCE - 1));
            let used = "SELECT (page_count - freelist_count) * page_size
                FROM pragma_page_count, pragma_freelist_count, pragma_page_size";
            let used = db.query_one(used, [], |row| row.get::<_, i64>(0))? as f64;
            let excess = max_size.map_or(0.0, |most| 1.0 - most as f64 / used);
            if excess <= 0.0 {
                return Ok((by_age, cutoff));
            }
            let by_size = first + ((excess * (last - first) as f64) as i64).min(AT_ONCE);
            let through = by_age.max(by_size.min(last));
            let time = "SELECT time FROM events WHERE seq > ? LIMIT 1";
            let time = db.query_one(time, [through], |row| row.get(0)).optional()?;
            Ok((through, cutoff.max(time.unwrap_or(i64::MAX))))
        })
    }

    /// The runs that are over, and have nothing after event `through` or from the time `before`.
    fn emptied(&self, through: i64, before: i64) -> Result<Vec<(i64, String)>> {
        let select = "SELECT number, id FROM runs WHERE ifnull(ended, started) < ?
            AND NOT EXISTS (SELECT 1 FROM events WHERE run = id AND seq > ?) ORDER BY number";
        let mut runs: Vec<(i64, String)> = self.using(|db| {
            db.prepare(select)?.query_map([before, through], |row| row.try_into())?.collect()
        })?;
        runs.retain(|(_, id)| self.run(id).is_ok_and(|run| run.state != State::Running));
        Ok(runs)
    }

    /// Returns the ids of the runs that went, and how many events did.
    fn cut(&self, through: i64, before: i64) -> Result<(Vec<String>, u64)> {
        let (key, runs) = (self.key()?, self.emptied(through, before)?);
        let numbers: Vec<_> = runs
            .chunk_by(|a, b| a.0 + 1 == b.0)
            .map(|adjacent| (adjacent[0].0, adjacent[adjacent.len() - 1].0))
            .collect();
        let now = Timestamp::now().as_microsecond();
        let signature = key.sign(&(Purpose::Pruning, now, through, &numbers));
        let events = self.using(|db| {
            let note = params![now, through, json(&numbers), signature];
            db.execute("INSERT INTO prunings VALUES (?, ?, ?, ?)", note)?;
            let mut tips =
                db.prepare("SELECT run, max(position), hash FROM events NOT INDEXED WHERE seq <= ? GROUP BY run")?;
            let mut rows = tips.query([through])?;
            while let Some(row) = rows.next()? {
                let (run, tip): (String, _) = (row.get(0)?, Tip { position: row.get(1)?, hash: row.get(2)? });
                let mark = json(&tip.mark(Purpose::Pruned, &run, key));
                db.execute("UPDATE runs SET pruned = ? WHERE id = ?", [mark, run])?;
            }
            for range in &numbers {
                db.execute("DELETE FROM runs WHERE number BETWEEN ? AND ?", *range)?;
            }
            db.execute("DELETE FROM blocks WHERE number < ?", [open_block(through)])?;
            db.execute("DELETE FROM events WHERE seq <= ?", [through])
        })?;
        self.forget_policies()?;
        Ok((runs.into_iter().map(|(_, id)| id).collect(), events as u64))
    }

    fn forget_policies(&self) -> Result<()> {
        // A reload stores its policy just before the event that names it.
        if !self.runs(&Filter { running: true, ..Filter::default() })?.is_empty() {
            return Ok(());
        }
        let mut reloaded = Vec::new();
        self.events(&Filter { action: Some(Action::Reload), ..Filter::default() }, |recorded| {
            reloaded.push(recorded.event.target);
            Ok::<_, crate::Error>(())
        })?;
        let unused = "DELETE FROM policies
            WHERE digest NOT IN (SELECT policy_digest FROM runs WHERE policy_digest NOT NULL)
            AND lower(hex(digest)) NOT IN (SELECT value FROM json_each(?))";
        self.using(|db| db.execute(unused, [json(&reloaded)]).map(drop))
    }
}
