//! Adding to the record.

use jiff::Timestamp;
use rusqlite::{Transaction, TransactionBehavior, params};
use serde_json::json;

use crate::{Error, Event, Record, Run};

impl Record {
    pub fn begin(&self, run: &Run) -> Result<(), Error> {
        let Run { id, name, started, uid, command, workspace, policy, decider, .. } = run;
        let (command, policy) = (json!(command).to_string(), json!(policy).to_string());
        let values =
            params![id, name, started.as_microsecond(), uid, command, workspace, policy, decider];
        self.using(|db| {
            db.execute("INSERT INTO runs VALUES (?, ?, ?, NULL, NULL, ?, ?, ?, ?, ?, 0)", values)
                .map(drop)
        })
    }

    /// Adds all of `events`, or none.
    pub fn append(&self, run: &str, events: &[Event]) -> Result<(), Error> {
        self.using(|db| {
            let transaction = Transaction::new_unchecked(db, TransactionBehavior::Immediate)?;
            let mut insert = db.prepare_cached(
                "INSERT INTO events VALUES (NULL, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?, ?)",
            )?;
            for Event {
                time,
                pid,
                program,
                action,
                target,
                verdict,
                enforced,
                rule,
                reason,
                fix,
            } in events
            {
                let (time, action, verdict) =
                    (time.as_microsecond(), action.name(), verdict.name());
                insert.execute(params![
                    time, run, pid, program, action, target, verdict, enforced, rule, reason, fix
                ])?;
            }
            transaction.commit()
        })
    }

    pub fn finish(&self, run: &str, status: i32, lost: i64) -> Result<(), Error> {
        let values = params![Timestamp::now().as_microsecond(), status, lost, run];
        self.using(|db| {
            db.execute("UPDATE runs SET ended = ?, status = ?, lost = ? WHERE id = ?", values)
                .map(drop)
        })
    }
}
