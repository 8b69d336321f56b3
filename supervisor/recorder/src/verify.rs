//! Checking the whole record.

use std::collections::{HashMap, HashSet};

use rusqlite::{Connection, Transaction};

use crate::check::Checker;
use crate::index::{BLOCK, Owners, Summary, open_block};
use crate::key::{Digest, PublicKey};
use crate::model::Mark;
use crate::read::{borrowed, from_json, recorded};
use crate::{Findings, Record, Result};

/// The database at one moment, and the anchors as they were no later than that.
pub struct Snapshot<'a> {
    _reading: Transaction<'a>,
    head: Option<i64>,
    pub anchors: HashMap<String, Mark>,
}

impl Record {
    /// `key` is the one that the record must be signed with; by default, the one beside it.
    pub fn verify(&self, key: Option<PublicKey>) -> Result<Findings> {
        let key = key.map_or_else(|| self.public_key(), Ok)?;
        let (snapshot, last) = (self.snapshot(&key)?, self.last_seq()?);
        let mut findings = Findings::new(key);
        self.using(|db| {
            let mut checkers = self.checkers(&snapshot, &mut findings)?;
            check_events(db, last, &mut checkers, &mut findings)?;

            let policies = whole_policies(db)?;
            for checker in checkers.into_values().flatten() {
                checker.finish(|digest| policies.contains(digest), &mut findings);
            }
            let verdict: String =
                db.query_one("PRAGMA integrity_check(1)", [], |row| row.get(0))?;
            if verdict != "ok" {
                findings.fault(None, None, format!("the database is damaged: {verdict}"));
            }
            Ok(())
        })?;
        findings.faults.sort_by(|a, b| (a.seq, &a.run).cmp(&(b.seq, &b.run)));
        findings.unfinished.sort_by(|a, b| a.run.cmp(&b.run));
        Ok(findings)
    }

    /// One for each run that can be read. Also checks that no run is missing.
    fn checkers(
        &self,
        snapshot: &Snapshot,
        findings: &mut Findings,
    ) -> rusqlite::Result<HashMap<String, Option<Checker>>> {
        let (mut checkers, mut numbers) = (HashMap::new(), self.pruned_runs(findings)?);
        let mut select = self.connection.prepare("SELECT * FROM runs")?;
        let mut rows = select.query([])?;
        while let Some(row) = rows.next()? {
            let (id, number) = (borrowed(row, 0).unwrap_or_default(), row.get(11)?);
            numbers.push((number, number));
            let checker = self
                .decode_run(row)
                .map(|run| Checker::new(run, snapshot.anchors.get(id), findings.key));
            if checker.is_err() {
                findings.fault(Some(id), None, "its description was edited, and cannot be read");
            }
            checkers.insert(id.to_owned(), checker.ok());
        }
        check_numbers(numbers, snapshot.head, findings);
        Ok(checkers)
    }

    pub(crate) fn snapshot(&self, key: &PublicKey) -> Result<Snapshot<'_>> {
        // With no writer in between, a run that has no end in the snapshot still has its anchor.
        let (head, other) = (self.hold_head()?, Record::open(&self.directory)?);
        other.writing(|| {
            let reading = self.using(|_| self.connection.unchecked_transaction())?;
            let open: Vec<String> = self.using(|db| {
                let mut select =
                    db.prepare("SELECT CAST(id AS TEXT) FROM runs WHERE seal IS NULL")?;
                Ok(select.query_map([], |row| row.get(0))?.flatten().collect())
            })?;
            let anchors =
                open.into_iter().filter_map(|id| self.read_anchor(&id).map(|it| (id, it)));
            Ok(Snapshot { _reading: reading, head: head.verified(key), anchors: anchors.collect() })
        })
    }

    /// The numbers of the runs that signed prunings account for, as first and last.
    fn pruned_runs(&self, findings: &mut Findings) -> rusqlite::Result<Vec<(i64, i64)>> {
        let mut select =
            self.connection.prepare("SELECT time, seq, runs, signature FROM prunings")?;
        let (mut rows, mut numbers) = (select.query([])?, Vec::new());
        while let Some(row) = rows.next()? {
            let signed = || {
                let (time, seq): (i64, i64) = (row.get(0).ok()?, row.get(1).ok()?);
                let runs: Vec<(i64, i64)> = from_json(row, 2).ok()?;
                findings
                    .key
                    .signed(&(crate::chain::Purpose::Pruning, time, seq, &runs), &row.get(3).ok()?)
                    .then_some(runs)
            };
            match signed() {
                Some(runs) => numbers.extend(runs),
                None => findings.fault(None, None, "a note of pruning is forged"),
            }
        }
        Ok(numbers)
    }
}

/// The digests of the stored policies that match their text.
fn whole_policies(db: &Connection) -> rusqlite::Result<HashSet<Digest>> {
    let mut policies = HashSet::new();
    let mut select = db.prepare("SELECT digest, layers FROM policies")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let digest = from_json::<crate::PolicyText>(row, 1).map(|text| text.digest()).ok();
        policies.extend(digest.filter(|digest| row.get(0) == Ok(*digest)));
    }
    Ok(policies)
}

fn check_numbers(mut numbers: Vec<(i64, i64)>, head: Option<i64>, findings: &mut Findings) {
    match head {
        Some(head) => numbers.push((head.saturating_add(1), head)),
        None => findings.fault(None, None, "its anchor is missing, or is signed with another key"),
    }
    numbers.sort_unstable();
    let mut reached = 0_i64;
    for (first, last) in numbers {
        let missing = (reached.saturating_add(1), first.saturating_sub(1));
        match missing {
            (first, last) if first > last => {}
            (only, last) if only == last => {
                findings.fault(None, None, format!("run number {only} was removed"))
            }
            (first, last) => {
                findings.fault(None, None, format!("runs number {first} to {last} were removed"))
            }
        }
        reached = reached.max(last);
    }
}

/// Also checks that the index hides no event from a query.
fn check_events(
    db: &Connection,
    last: i64,
    checkers: &mut HashMap<String, Option<Checker>>,
    findings: &mut Findings,
) -> rusqlite::Result<()> {
    let (mut scratch, mut owners, mut block) =
        (Vec::new(), Owners::default(), (0, Summary::default()));
    let mut hidden = None;
    let mut close = |(number, summary): (i64, Summary)| {
        let is_found = number >= open_block(last) || summary.is_indexed_as(db, number)?;
        hidden = hidden.or((!is_found).then_some(number * BLOCK));
        Ok::<_, rusqlite::Error>(())
    };
    let mut select = db.prepare("SELECT * FROM events ORDER BY seq")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let (seq, run): (i64, _) =
            (row.get(0)?, borrowed(row, crate::schema::column::RUN).unwrap_or_default());
        match (checkers.get_mut(run), recorded(row)) {
            (Some(Some(checker)), Ok(event)) => checker.feed(&event, &mut scratch),
            (Some(Some(checker)), Err(_)) => checker.unreadable(Some(seq)),
            (Some(None), _) => {}
            (None, _) => {
                findings.fault(
                    Some(run),
                    Some(seq),
                    "it has events, but was removed or never began",
                );
                checkers.insert(run.into(), None);
            }
        }
        if block.0 != seq / BLOCK {
            close(std::mem::replace(&mut block, (seq / BLOCK, Summary::default())))?;
        }
        // A row that cannot be read is its run's fault already.
        _ = block.1.add(db, row, &mut owners);
    }
    close(block)?;
    if hidden.is_some() {
        findings.fault(None, hidden, "the index does not match the events, and would hide some");
    }
    Ok(())
}
