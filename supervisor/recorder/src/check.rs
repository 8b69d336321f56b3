//! Following one run's chain, whether it comes from the database or from an export.

use std::collections::HashSet;
use std::fmt;

use serde::{Deserialize, Serialize};

use crate::chain::{Purpose, Tip};
use crate::key::{Digest, PublicKey};
use crate::model::Mark;
use crate::{Action, End, Recorded, Run, State};

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Fault {
    /// `None` for what is wrong with the record as a whole.
    pub run: Option<String>,
    pub seq: Option<i64>,
    pub what: String,
}

impl fmt::Display for Fault {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        self.run.iter().try_for_each(|run| write!(f, "run {run}: "))?;
        f.write_str(&self.what)?;
        self.seq.iter().try_for_each(|seq| write!(f, " (at seq {seq})"))
    }
}

/// A run that has no end, and is whole as far as it goes.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Unfinished {
    pub run: String,
    pub state: State,
    pub events: i64,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Findings {
    pub key: PublicKey,
    pub runs: u64,
    pub events: u64,
    /// Denials that the chains count as not recorded.
    pub lost: u64,
    pub unfinished: Vec<Unfinished>,
    pub faults: Vec<Fault>,
}

impl Findings {
    pub(crate) fn new(key: PublicKey) -> Findings {
        Findings { key, runs: 0, events: 0, lost: 0, unfinished: Vec::new(), faults: Vec::new() }
    }

    pub(crate) fn fault(&mut self, run: Option<&str>, seq: Option<i64>, what: impl Into<String>) {
        self.faults.push(Fault { run: run.map(String::from), seq, what: what.into() });
    }
}

/// Nothing after a break in a chain can be relied on, so a run has one fault at most.
pub struct Checker {
    run: Run,
    key: PublicKey,
    tip: Tip,
    /// The last position that a signature vouches for.
    vouched: i64,
    anchor: Option<Tip>,
    lost: i64,
    /// The digests of the policies that the run names.
    policies: HashSet<Digest>,
    fault: Option<(Option<i64>, String)>,
    /// Where events are wanted that may yet turn up out of order.
    skipped: Option<std::ops::Range<i64>>,
}

impl Checker {
    pub fn new(run: Run, anchor: Option<&Mark>, key: PublicKey) -> Checker {
        let (id, first) = (&run.start.id, Tip::first(run.number, &run.start));
        let pruned = run.pruned.as_ref().map(|mark| mark.tip(Purpose::Pruned, id, &key));
        let tip = pruned.flatten().unwrap_or(first);
        let fault = match key.signed(&first.claim(Purpose::Checkpoint, id), &run.signature) {
            false => Some("its description was edited, or is signed with another key"),
            true => (pruned == Some(None)).then_some("its note of pruning is forged"),
        };
        Checker {
            anchor: anchor.and_then(|mark| mark.tip(Purpose::Anchor, id, &key)),
            policies: run.start.policy_digest.into_iter().collect(),
            fault: fault.map(|what| (None, what.into())),
            vouched: tip.position,
            lost: 0,
            skipped: None,
            run,
            key,
            tip,
        }
    }

    pub fn unreadable(&mut self, seq: Option<i64>) {
        let what = format!("event {} was edited, and cannot be read", self.tip.position + 1);
        self.fault.get_or_insert((seq, what));
    }

    pub fn feed(&mut self, recorded: &Recorded, scratch: &mut Vec<u8>) {
        let Recorded { seq, position, event, hash, signature, .. } = recorded;
        if let Some((_, what)) = &mut self.fault {
            if self.skipped.take_if(|skipped| skipped.contains(position)).is_some() {
                *what = format!("event {position} was reordered");
            }
            return;
        }
        let (tip, id) = (self.tip.next(*seq, event, scratch), &self.run.start.id);
        let what = if *position < tip.position {
            format!("an event was inserted after event {}", self.tip.position)
        } else if *position > tip.position {
            self.skipped = Some(tip.position..*position);
            format!("{} removed", were(tip.position, position - 1))
        } else if *hash != tip.hash || recorded.run != *id {
            format!("event {position} was edited, inserted or reordered")
        } else if signature
            .is_some_and(|by| !self.key.signed(&tip.claim(Purpose::Checkpoint, id), &by))
            || self.anchor.is_some_and(|anchor| anchor.position == *position && anchor != tip)
        {
            format!("{} rewritten, hashes and all", were(self.vouched + 1, *position))
        } else {
            if signature.is_some() || self.anchor == Some(tip) {
                self.vouched = tip.position;
            }
            match event.action {
                Action::Gap => self.lost += i64::from(event.count),
                Action::Reload => self.policies.extend(event.target.parse::<Digest>()),
                _ => {}
            }
            self.tip = tip;
            return;
        };
        self.fault = Some((Some(*seq), what));
    }

    /// `has_policy`: whether the text with this digest is there.
    pub fn finish(mut self, has_policy: impl Fn(&Digest) -> bool, findings: &mut Findings) {
        let changed = self.policies.iter().find(|digest| !has_policy(digest));
        let changed =
            changed.map(|digest| format!("its policy {digest:.12} was edited or removed"));
        let fault = self.fault.take().or_else(|| Some((None, self.end().or(changed)?)));
        let Run { start, state, lost, pruned, .. } = self.run;
        findings.runs += 1;
        if let Some((seq, what)) = fault {
            return findings.fault(Some(&start.id), seq, what);
        }
        findings.events += (self.tip.position - pruned.map_or(0, |mark| mark.position)) as u64;
        findings.lost += lost as u64;
        if self.run.seal.is_none() {
            let state = if state == State::Running { state } else { State::Crashed };
            findings.unfinished.push(Unfinished {
                run: start.id,
                state,
                events: self.tip.position,
            });
        }
    }

    /// What is wrong with where the chain ends.
    fn end(&self) -> Option<String> {
        let Run { start, ended, status, outcome, events, seal, lost, pruned, .. } = &self.run;
        let reached = self.tip.position;
        let cut = |wanted: i64| {
            (wanted > reached)
                .then(|| format!("its tail was cut: {} removed", were(reached + 1, wanted)))
        };
        match (*ended, *status, *outcome, *events, seal) {
            (Some(ended), Some(status), Some(outcome), Some(events), Some(seal)) => {
                let claim = self.tip.seal(&start.id, End { ended, status, outcome }, *lost);
                let sealed = events == reached && self.key.signed(&claim, seal);
                cut(events).or((!sealed).then(|| match reached - self.vouched {
                    0 => "its end was edited".into(),
                    _ => format!("{} rewritten or inserted", were(self.vouched + 1, reached)),
                }))
            }
            (None, None, None, None, None) => match self.anchor {
                // A crash leaves the anchor.
                None => {
                    Some(format!("its tail was cut: its end is missing, after event {reached}"))
                }
                Some(anchor) => cut(anchor.position).or(match reached - self.vouched {
                    0 => (pruned.is_none() && *lost != self.lost && start.level.is_some())
                        .then(|| "its count of lost events was edited".into()),
                    _ => Some(format!("{} inserted", were(self.vouched + 1, reached))),
                }),
            },
            _ => Some("its end was edited".into()),
        }
    }
}

fn were(first: i64, last: i64) -> String {
    if first == last {
        format!("event {first} was")
    } else {
        format!("events {first} to {last} were")
    }
}
