//! What the record holds.

use jiff::Timestamp;
use serde::Serialize;

#[derive(Clone, Debug, Serialize)]
pub struct Run {
    pub id: String,
    pub name: Option<String>,
    pub started: Timestamp,
    /// `None` while it runs, and if its supervisor was killed.
    pub ended: Option<Timestamp>,
    pub status: Option<i32>,
    pub uid: u32,
    pub command: Vec<String>,
    pub workspace: String,
    /// The policy's layers, in order.
    pub policy: Vec<String>,
    pub decider: String,
    /// How many events happened that could not be recorded.
    pub lost: i64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Verdict {
    Allow,
    Deny,
}

impl Verdict {
    pub fn of(allowed: bool) -> Verdict {
        if allowed { Verdict::Allow } else { Verdict::Deny }
    }

    pub fn name(self) -> &'static str {
        match self {
            Verdict::Allow => "allow",
            Verdict::Deny => "deny",
        }
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Event {
    pub time: Timestamp,
    /// As the run numbers it.
    pub pid: u32,
    pub program: String,
    pub action: agent_run_policy::Action,
    pub target: String,
    pub verdict: Verdict,
    /// False for a denial that audit mode let through.
    pub enforced: bool,
    /// `file:line`
    pub rule: String,
    pub reason: String,
    /// The lines of policy that would allow it.
    pub fix: Option<String>,
}

#[derive(Clone, Debug, Serialize)]
pub struct Recorded {
    pub seq: i64,
    pub run: String,
    #[serde(flatten)]
    pub event: Event,
}

/// A name as the record holds it: a byte that is not UTF-8 is written `\xNN`.
pub fn text(bytes: &[u8]) -> String {
    bytes
        .utf8_chunks()
        .map(|chunk| format!("{}{}", chunk.valid(), chunk.invalid().escape_ascii()))
        .collect()
}
