//! From an empty database, or one in an earlier format, to the present one.

use std::collections::HashMap;

use rusqlite::Row;

use crate::chain::Tip;
use crate::read::{event, from_json, time};
use crate::{End, Outcome, Record, Result, Start, schema};

/// The status with which `agent-run` reports its own failure.
const FAILED: i32 = 125;

impl Record {
    pub(crate) fn migrate(&self) -> Result<()> {
        let key = self.key()?;
        let head = self.hold_head()?;
        let runs = self.writing(|| match self.using(schema::version)? {
            0 => self.using(|db| db.execute_batch(schema::TABLES)).and_then(|()| self.stamp(0)),
            // Or whoever can write to the database could have us sign anything.
            1 if head.claimed() > 0 => Err(self.tampered("it has been put back to format 1")),
            1 => self.chain_format_1().and_then(|runs| self.stamp(runs)),
            _ => Ok(0),
        })?;
        if runs > 0 { head.advance(runs, key) } else { Ok(()) }
    }

    fn stamp(&self, runs: i64) -> Result<i64> {
        self.using(|db| db.pragma_update(None, "user_version", schema::VERSION)).map(|()| runs)
    }

    /// Format 1 has no chain, so its runs are vouched for from now on. Returns how many there are.
    fn chain_format_1(&self) -> Result<i64> {
        let key = self.key()?;
        let aside = "DROP INDEX events_of_run; ALTER TABLE runs RENAME TO old_runs;
            ALTER TABLE events RENAME TO old_events;";
        let runs: Vec<_> = self.using(|db| {
            db.execute_batch(&[aside, schema::TABLES].concat())?;
            db.prepare("SELECT * FROM old_runs ORDER BY rowid")?.query_map([], old_run)?.collect()
        })?;
        let mut tips = HashMap::new();
        for (number, (start, ..)) in (1..).zip(&runs) {
            tips.insert(start.id.clone(), self.insert_run(number, start)?);
        }
        self.using(|db| {
            let mut select = db.prepare("SELECT *, 1, NULL FROM old_events ORDER BY seq")?;
            let (mut rows, mut scratch) = (select.query([])?, Vec::new());
            let mut insert = db.prepare(&crate::write::insertion(1))?;
            while let Some(row) = rows.next()? {
                let (seq, run, event) = (row.get(0)?, row.get::<_, String>(2)?, event(row)?);
                let tip = tips.get_mut(&run).ok_or(rusqlite::Error::QueryReturnedNoRows)?;
                *tip = tip.next(seq, &event, &mut scratch);
                crate::write::bind_event(&mut insert, 0, seq, &run, &event, *tip, None)?;
                insert.raw_execute()?;
            }
            Ok(())
        })?;
        for (Start { id, .. }, end, lost) in &runs {
            let tip: Tip = tips[id];
            match end {
                Some(end) => self.insert_end(id, tip, end, *lost)?,
                None => self.hold_anchor(id)?.advance(id, tip, key)?,
            }
        }
        self.using(|db| db.execute_batch("DROP TABLE old_runs; DROP TABLE old_events"))?;
        self.index(0, self.last_seq()?)?;
        Ok(runs.len() as i64)
    }
}

fn old_run(row: &Row) -> rusqlite::Result<(Start, Option<End>, i64)> {
    let start = Start {
        id: row.get(0)?,
        name: row.get(1)?,
        started: time(row, 2)?,
        uid: row.get(5)?,
        command: from_json(row, 6)?,
        workspace: row.get(7)?,
        policy: from_json(row, 8)?,
        policy_digest: None,
        mode: None,
        level: None,
        decider: row.get(9)?,
        enforcers: Vec::new(),
    };
    let end = row.get::<_, Option<i32>>(4)?.map(|status| {
        let outcome = if status == FAILED { Outcome::Failed } else { Outcome::Exited };
        time(row, 3).map(|ended| End { ended, status, outcome })
    });
    Ok((start, end.transpose()?, row.get(10)?))
}
