//! What is hashed, and what is signed. `docs/record.md` says the same, for whoever checks by other means.

use serde::Serialize;
use sha2::{Digest as _, Sha256};

use crate::key::{Digest, Hex, Key, PublicKey};
use crate::model::{Mark, json};
use crate::{End, Event, Start};

/// The end of a run's chain so far.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tip {
    pub position: i64,
    pub hash: Digest,
}

/// Why something is signed. A signature for one purpose is worth nothing for another, so an anchor cannot
/// be made from what the database holds.
#[derive(Clone, Copy, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Purpose {
    Checkpoint,
    Anchor,
    Pruned,
    Seal,
    Head,
    Pruning,
}

impl Tip {
    pub fn first(number: i64, start: &Start) -> Tip {
        let Start {
            id,
            name,
            started,
            uid,
            command,
            workspace,
            policy,
            policy_digest,
            mode,
            level,
            decider,
            enforcers,
        } = start;
        let started = started.as_microsecond();
        let fields = (
            number,
            id,
            name,
            started,
            uid,
            command,
            workspace,
            policy,
            policy_digest,
            mode,
            level,
            decider,
            enforcers,
        );
        Tip { position: 0, hash: Hex(Sha256::digest(json(&fields)).into()) }
    }

    /// `scratch` only saves an allocation.
    pub fn next(self, seq: i64, event: &Event, scratch: &mut Vec<u8>) -> Tip {
        let Event {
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
            count,
            detail,
        } = event;
        let (position, time) = (self.position + 1, time.as_microsecond());
        let fields = (
            seq, position, time, pid, program, action, target, verdict, enforced, rule, reason,
            fix, count, detail,
        );
        scratch.clear();
        scratch.extend(self.hash.0);
        // Writing to memory cannot fail.
        _ = serde_json::to_writer(&mut *scratch, &fields);
        Tip { position, hash: Hex(Sha256::digest(scratch).into()) }
    }

    pub fn claim(self, purpose: Purpose, run: &str) -> impl Serialize {
        (purpose, run, self.position, self.hash)
    }

    pub fn seal(self, run: &str, end: End, lost: i64) -> impl Serialize {
        let End { ended, status, outcome } = end;
        (
            Purpose::Seal,
            run,
            self.position,
            self.hash,
            ended.as_microsecond(),
            status,
            outcome,
            lost,
        )
    }

    pub fn mark(self, purpose: Purpose, run: &str, key: &Key) -> Mark {
        let signature = key.sign(&self.claim(purpose, run));
        Mark { position: self.position, hash: self.hash, signature }
    }
}

impl Mark {
    /// The tip, if `key` signed it so.
    pub(crate) fn tip(&self, purpose: Purpose, run: &str, key: &PublicKey) -> Option<Tip> {
        let tip = Tip { position: self.position, hash: self.hash };
        key.signed(&tip.claim(purpose, run), &self.signature).then_some(tip)
    }
}
