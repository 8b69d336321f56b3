//! Adding to the record.

use rusqlite::{OptionalExtension, Statement, params};
use serde::Serialize;

use crate::anchor::Anchor;
use crate::chain::{Purpose, Tip};
use crate::key::Signature;
use crate::model::json;
use crate::{Action, Detail, End, Error, Event, PolicyText, Record, Result, Start, State};

const COLUMNS: usize = 17;
/// One statement for this many events spares SQLite most of its seeking.
const ROWS_AT_ONCE: usize = 32;

/// `OR FAIL` needs no journal of its own, and the transaction is rolled back anyway.
pub fn insertion(rows: usize) -> String {
    let row = format!("({})", ["?"; COLUMNS].join(","));
    format!("INSERT OR FAIL INTO events VALUES {}", vec![row; rows].join(","))
}

/// The right to add to one run.
pub struct Chain {
    run: String,
    tip: Tip,
    lost: i64,
    anchor: Anchor,
}

impl Chain {
    /// How many events the run has.
    pub fn position(&self) -> i64 {
        self.tip.position
    }
}

impl Record {
    /// `start` names `policy` by its digest.
    pub fn begin(&self, start: &Start, policy: &PolicyText) -> Result<Chain> {
        let (key, run) = (self.key()?, start.id.clone());
        let head = self.hold_head()?;
        let (number, tip, anchor) = self.writing(|| {
            let last = "SELECT ifnull(max(number), 0) FROM runs";
            let last: i64 = self.using(|db| db.query_one(last, [], |row| row.get(0)))?;
            let number = last.max(head.claimed()).saturating_add(1);
            let tip = self.insert_run(number, start)?;
            self.keep_policy(policy)?;
            let anchor = self.hold_anchor(&run)?;
            anchor.advance(&run, tip, key).map(|()| (number, tip, anchor))
        })?;
        head.advance(number, key)?;
        Ok(Chain { run, tip, lost: 0, anchor })
    }

    /// Takes up a run whose writer has gone. Nothing is signed on top of what does not verify.
    pub fn resume(&self, run: &str) -> Result<Chain> {
        let key = self.key()?.public();
        if self.run(run)?.state == State::Ended {
            return Err(Error::Ended(run.into()));
        }
        let anchor = self.hold_anchor(run)?;
        let found = self.run(run)?;
        if found.state == State::Ended {
            return anchor.remove().and(Err(Error::Ended(run.into())));
        }
        let anchored = self.read_anchor(run).and_then(|mark| mark.tip(Purpose::Anchor, run, &key));
        let anchored = anchored.ok_or_else(|| self.tampered(format!("run {run} has no anchor")))?;
        let last = "SELECT position, hash, signature FROM events WHERE run = ? AND position > ?
            ORDER BY seq DESC LIMIT 1";
        let later = self.using(|db| {
            db.query_one(last, params![run, anchored.position], |row| {
                Ok((Tip { position: row.get(0)?, hash: row.get(1)? }, row.get(2)?))
            })
            .optional()
        })?;
        let tip = match later {
            None => anchored,
            Some((tip, by)) if key.signed(&tip.claim(Purpose::Checkpoint, run), &by) => tip,
            Some(_) => return Err(self.tampered(format!("the end of run {run} is not signed"))),
        };
        Ok(Chain { run: run.into(), tip, lost: found.lost, anchor })
    }

    /// Stores a policy that a run or a reload is about to name.
    pub fn keep_policy(&self, policy: &PolicyText) -> Result<()> {
        let insert = "INSERT OR IGNORE INTO policies VALUES (?, ?)";
        self.using(|db| db.execute(insert, params![policy.digest(), json(policy)]).map(drop))
    }

    /// Adds all of `events`, or none.
    pub fn append(&self, chain: &mut Chain, events: &[Event]) -> Result<()> {
        let (key, run) = (self.key()?, chain.run.as_str());
        let gaps = events.iter().filter(|event| event.action == Action::Gap);
        let lost = chain.lost + gaps.map(|event| i64::from(event.count)).sum::<i64>();
        let tip = self.writing(|| {
            let (before, mut tip, mut scratch) = (self.last_seq()?, chain.tip, Vec::new());
            let last = before + events.len() as i64;
            self.using(|db| {
                let (many, few) = events.split_at(events.len() - events.len() % ROWS_AT_ONCE);
                let mut numbers = before + 1..;
                for (events, rows) in
                    [(many, ROWS_AT_ONCE), (few, 1)].into_iter().filter(|it| !it.0.is_empty())
                {
                    let mut insert = db.prepare_cached(&insertion(rows))?;
                    for group in events.chunks(rows) {
                        for ((row, event), seq) in group.iter().enumerate().zip(&mut numbers) {
                            tip = tip.next(seq, event, &mut scratch);
                            let signature = (seq == last)
                                .then(|| key.sign(&tip.claim(Purpose::Checkpoint, run)));
                            bind_event(&mut insert, row, seq, run, event, tip, signature)?;
                        }
                        insert.raw_execute()?;
                    }
                }
                if lost != chain.lost {
                    db.execute("UPDATE runs SET lost = ? WHERE id = ?", params![lost, run])?;
                }
                Ok(())
            })?;
            self.index(before, last).map(|()| tip)
        })?;
        (chain.tip, chain.lost) = (tip, lost);
        chain.anchor.advance(&chain.run, tip, key)
    }

    pub fn finish(&self, chain: Chain, end: &End) -> Result<()> {
        self.insert_end(&chain.run, chain.tip, end, chain.lost)?;
        chain.anchor.remove()
    }

    /// No `seq` is given out twice, even once everything has been pruned.
    pub(crate) fn last_seq(&self) -> Result<i64> {
        let last = "SELECT ifnull((SELECT max(seq) FROM events),
            (SELECT ifnull(max(seq), 0) FROM prunings))";
        self.using(|db| db.prepare_cached(last)?.query_one([], |row| row.get(0)))
    }

    pub(crate) fn insert_run(&self, number: i64, start: &Start) -> Result<Tip> {
        let tip = Tip::first(number, start);
        let values = params![
            start.id,
            start.name,
            start.started.as_microsecond(),
            start.uid,
            json(&start.command),
            start.workspace,
            json(&start.policy),
            start.decider,
            number,
            start.policy_digest,
            start.mode.map(word),
            start.level.map(word),
            json(&start.enforcers),
            self.key()?.sign(&tip.claim(Purpose::Checkpoint, &start.id)),
        ];
        let insert = "INSERT INTO runs VALUES
            (?, ?, ?, NULL, NULL, ?, ?, ?, ?, ?, 0, ?, ?, ?, ?, ?, ?, NULL, NULL, NULL, NULL)";
        self.using(|db| db.execute(insert, values)).map(|_| tip)
    }

    pub(crate) fn insert_end(&self, run: &str, tip: Tip, end: &End, lost: i64) -> Result<()> {
        let (seal, ended) =
            (self.key()?.sign(&tip.seal(run, *end, lost)), end.ended.as_microsecond());
        let values = params![ended, end.status, word(end.outcome), tip.position, lost, seal, run];
        let update = "UPDATE runs SET ended = ?, status = ?, outcome = ?, events = ?, lost = ?,
            seal = ? WHERE id = ?";
        self.using(|db| db.execute(update, values).map(drop))
    }
}

pub fn bind_event(
    insert: &mut Statement,
    row: usize,
    seq: i64,
    run: &str,
    event: &Event,
    tip: Tip,
    signature: Option<Signature>,
) -> rusqlite::Result<()> {
    let values = params![
        seq,
        event.time.as_microsecond(),
        run,
        event.pid,
        event.program,
        event.action.name(),
        event.target,
        event.verdict.name(),
        event.enforced,
        event.rule,
        event.reason,
        event.fix,
        event.count,
        (event.detail != Detail::default()).then(|| json(&event.detail)),
        tip.position,
        tip.hash,
        signature,
    ];
    (row * COLUMNS + 1..)
        .zip(values)
        .try_for_each(|(at, value)| insert.raw_bind_parameter(at, value))
}

/// A variant's name, as JSON has it.
fn word(variant: impl Serialize) -> String {
    json(&variant).trim_matches('"').into()
}
