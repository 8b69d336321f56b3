//! What clients, supervisors and the daemon say to each other. `docs/protocol.md` describes it.

use std::path::PathBuf;

use agent_run_matcher::event::Denial;
use agent_run_recorder::{
    Action, Change, Digest, End, Event, Filter, Findings, Line, PolicyText, Pruned, PublicKey,
    Recorded, Retention, Run, Start,
};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use jiff::Timestamp;
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use crate::kernel::Tables;
use crate::process::Usage;

pub const VERSION: u32 = 1;

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Request {
    Hello,
    Query(Query),
    /// `run` is a whole id.
    Control {
        run: String,
        order: Order,
    },

    // The rest is for a run's supervisor.
    /// Moves the run's PID 1 into a cgroup of the daemon's, and confines it by `tables` if given.
    Enrol {
        run: String,
        init: u32,
        tables: Option<Tables>,
    },
    Reload {
        run: String,
        tables: Tables,
    },
    /// Makes this the connection that writes the run's record.
    Begin {
        start: Box<Start>,
        policy: PolicyText,
    },
    /// The same, after a connection was lost. The answer says how many events have arrived.
    Resume {
        run: String,
    },
    KeepPolicy(PolicyText),
    Append(Vec<Event>),
    Finish(End),
    /// Makes this the connection on which the supervisor hears of denials and orders.
    Attach {
        run: String,
    },
    /// On that connection: the outcome of an order.
    Obeyed {
        id: u64,
        outcome: Result<Obeyed, String>,
    },
    /// On that connection: asks for the last denials, and then `Drained`.
    Drain,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Query {
    Runs(Filter),
    /// By id, the start of one, or name; or else the latest.
    Find(Option<String>),
    Events(Filter),
    Policy {
        run: String,
        digest: Digest,
    },
    Export(String),
    Key,
    /// When the record was last pruned, if ever.
    Prunings,
    Verify(Option<PublicKey>),
    Prune(Retention),
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Order {
    Status,
    Pause,
    Resume,
    Kill,
    Reload,
    Answer { question: String, answer: Answer },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Answer {
    No,
    Once,
    /// For the same operation, until the run ends or is reloaded.
    Run,
    /// The same, and the policy is edited.
    Always,
}

/// Any number of these answer a request, and then `Done` or `Error`.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Message {
    Done,
    Error(String),
    /// `no_ebpf`: why the daemon's programs cannot be used, if they cannot.
    Hello {
        no_ebpf: Option<String>,
        edition: String,
    },
    Run(Box<Run>),
    Event(Box<Recorded>),
    /// The `seq` up to which a query has looked, or the position that a chain has reached.
    Reached(i64),
    Policy(PolicyText),
    Line(Line),
    Key(PublicKey),
    Findings(Findings),
    Pruned(Pruned),
    Prunings(Option<Timestamp>),
    Obeyed(Obeyed),
    /// The cgroup whose limits and freezer the supervisor may set.
    Enrolled(PathBuf),

    // Unasked, after `Attach`.
    Denial(Denial, Bytes),
    Order {
        id: u64,
        by: u32,
        order: Order,
    },
    /// How many denials there have been, unless the programs of an earlier daemon confine the run.
    Drained(Option<u64>),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Obeyed {
    pub condition: Condition,
    pub usage: Usage,
    #[serde(default)]
    pub consumption: agent_run_recorder::Consumption,
    pub questions: Vec<Question>,
    /// What the person who gave the order should know.
    pub note: Option<String>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Condition {
    #[default]
    Running,
    Paused,
    /// The supervisor itself is stopped, by job control or for a violation, and can say no more.
    Stopped,
}

/// An operation that waits for a person.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Question {
    pub id: String,
    pub run: String,
    pub expires: Timestamp,
    pub pid: u32,
    pub program: String,
    pub action: Action,
    /// Of a write.
    pub change: Option<Change>,
    pub target: String,
    pub rule: String,
    pub reason: String,
    /// The lines that `always` would add to the policy.
    pub always: Option<String>,
}

impl Question {
    /// What is to be done to the target.
    pub fn verb(&self) -> &'static str {
        match self.change {
            None | Some(Change::Create | Change::Modify) => self.action.name(),
            Some(Change::Metadata) => "set attributes of",
            Some(change) => change.name(),
        }
    }
}

/// Base64 in JSON.
#[derive(Clone, Debug)]
pub struct Bytes(pub Vec<u8>);

impl Serialize for Bytes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.serialize_str(&BASE64_STANDARD.encode(&self.0))
    }
}

impl<'de> Deserialize<'de> for Bytes {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
        BASE64_STANDARD
            .decode(String::deserialize(deserializer)?)
            .map(Bytes)
            .map_err(serde::de::Error::custom)
    }
}

impl Order {
    /// Has `deliver` take the order to the supervisor `pid`, which may be stopped. `deliver` calls
    /// what it is given once the order is on its way.
    pub fn reach(
        &self,
        pid: u32,
        deliver: impl FnOnce(&dyn Fn()) -> anyhow::Result<Obeyed>,
    ) -> anyhow::Result<Obeyed> {
        if !crate::process::is_stopped(pid) {
            return deliver(&|| {});
        }
        let pid = nix::unistd::Pid::from_raw(pid as i32);
        match self {
            Order::Status => Ok(Obeyed { condition: Condition::Stopped, ..Obeyed::default() }),
            Order::Resume | Order::Kill => {
                deliver(&|| _ = nix::sys::signal::kill(pid, nix::sys::signal::SIGCONT))
            }
            _ => anyhow::bail!("its supervisor is stopped; use `fg` or `agent-run resume` first"),
        }
    }

    /// How long a supervisor gets. A reload may have to run the commands of secrets.
    pub fn patience(&self) -> std::time::Duration {
        std::time::Duration::from_secs(if *self == Order::Reload { 120 } else { 20 })
    }
}
