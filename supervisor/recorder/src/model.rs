//! What the record holds.

use std::fmt;

use agent_run_policy::models::Tokens;
use agent_run_policy::{Judgement, Level, Mode, Money, Verdict};
use jiff::Timestamp;
use serde::{Deserialize, Serialize};
use sha2::{Digest as _, Sha256};

use crate::key::{Digest, Hex, Signature};

/// What is known of a run when it starts.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Start {
    pub id: String,
    pub name: Option<String>,
    pub started: Timestamp,
    pub uid: u32,
    pub command: Vec<String>,
    pub workspace: String,
    /// The policy's layers, in order.
    pub policy: Vec<String>,
    /// `None`, like `mode` and `level`, for a run that was recorded in format 1.
    pub policy_digest: Option<Digest>,
    pub mode: Option<Mode>,
    pub level: Option<Level>,
    pub decider: String,
    /// What enforced the policy, such as `landlock-6`.
    pub enforcers: Vec<String>,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct End {
    pub ended: Timestamp,
    pub status: i32,
    pub outcome: Outcome,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Outcome {
    /// The command ended, by itself or by a signal.
    Exited,
    /// By a person, or for a violation.
    Killed,
    Limit,
    /// `agent-run` could not go on.
    Failed,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum State {
    Running,
    Ended,
    /// Its supervisor died, or could no longer write.
    Crashed,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Run {
    /// From 1, with none left out.
    pub number: i64,
    #[serde(flatten)]
    pub start: Start,
    pub signature: Signature,
    pub state: State,
    /// These are `None` until it has ended.
    pub ended: Option<Timestamp>,
    pub status: Option<i32>,
    pub outcome: Option<Outcome>,
    pub events: Option<i64>,
    pub seal: Option<Signature>,
    /// How many denials were enforced and could not be recorded.
    pub lost: i64,
    /// Where its chain now begins, if older events have been pruned.
    pub pruned: Option<Mark>,
}

/// A signed place in a run's chain.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Mark {
    pub position: i64,
    pub hash: Digest,
    pub signature: Signature,
}

/// Each layer's name and text, redacted.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct PolicyText(pub Vec<(String, String)>);

impl PolicyText {
    pub fn digest(&self) -> Digest {
        Hex(Sha256::digest(json(self)).into())
    }
}

macro_rules! actions {
    ($($(#[$doc:meta])* $variant:ident $name:literal,)*) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
        pub enum Action { $($(#[$doc])* #[serde(rename = $name)] $variant,)* }

        impl Action {
            pub const ALL: &[Action] = &[$(Action::$variant,)*];

            pub fn name(self) -> &'static str {
                match self { $(Action::$variant => $name,)* }
            }
        }
    };
}

actions! {
    Read "read",
    Write "write",
    Exec "exec",
    Connect "connect",
    Request "request",
    /// The end of a connection.
    Close "close",
    /// A secret's value went into a request.
    Secret "secret",
    /// An `[[after]]` block came into force. The target is the action and target that set it off.
    After "after",
    Pause "pause",
    Resume "resume",
    Kill "kill",
    /// The target is the new policy's digest.
    Reload "reload",
    Limit "limit",
    /// `count` denials were enforced here, and could not be reported.
    Gap "gap",
    /// The target is the model's name. One that was called is recorded when its answer ends.
    Model "model",
    /// The target is the tool's name, then its arguments.
    Tool "tool",
}

impl From<agent_run_policy::Action> for Action {
    fn from(action: agent_run_policy::Action) -> Action {
        use agent_run_policy::Action as Judged;
        match action {
            Judged::Read => Action::Read,
            Judged::Write => Action::Write,
            Judged::Exec => Action::Exec,
            Judged::Connect => Action::Connect,
            Judged::Request => Action::Request,
            Judged::Model => Action::Model,
            Judged::Tool => Action::Tool,
        }
    }
}

impl fmt::Display for Action {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        f.pad(self.name())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Change {
    Create,
    /// Opened for writing, or cut short.
    Modify,
    Delete,
    Rename,
    Link,
    Symlink,
    Mkdir,
    /// Its mode, owner, times or attributes.
    Metadata,
}

impl Change {
    /// Whether [`Detail::from`] is a name that was changed too.
    pub fn takes_two_names(self) -> bool {
        matches!(self, Change::Rename | Change::Link)
    }

    pub fn name(self) -> &'static str {
        match self {
            Change::Create => "create",
            Change::Modify => "modify",
            Change::Delete => "delete",
            Change::Rename => "rename",
            Change::Link => "link",
            Change::Symlink => "symlink",
            Change::Mkdir => "mkdir",
            Change::Metadata => "metadata",
        }
    }
}

/// How a tool is called.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Via {
    Mcp,
    /// A model's reply asks for it.
    Reply,
    /// A request offers it to the model, and the provider runs it.
    Provider,
}

/// What only some events have. A field that is added must be left out of the JSON when it is
/// `None`, or the hashes of earlier events would change.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Detail {
    /// Of an exec: the nearest ancestor that has itself run a program.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub change: Option<Change>,
    /// A renamed or linked file's other name, a symlink's target, or the symlink by which a file was read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub from: Option<String>,
    /// Of a closed connection, in bytes.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub sent: Option<u64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub received: Option<u64>,
    /// Of a closed connection: whether its requests were seen.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub opened: Option<bool>,
    /// Where a secret, or a call of a model, went.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub to: Option<String>,
    /// The id of the question that this asks or answers.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub question: Option<String>,
    /// Who answered, paused, resumed, killed or reloaded.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub by: Option<String>,
    /// What a call of a model was charged.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tokens: Option<Tokens>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub spend: Option<Money>,
    /// Set if the provider did not say what the call used.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub estimated: Option<bool>,
    /// Of a tool call that was let through.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub via: Option<Via>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Event {
    pub time: Timestamp,
    /// As the run numbers it, or 0.
    pub pid: u32,
    pub program: String,
    pub action: Action,
    pub target: String,
    pub verdict: Verdict,
    /// False for a denial that audit mode let through.
    pub enforced: bool,
    /// `file:line`
    pub rule: String,
    pub reason: String,
    /// The lines of policy that would allow it.
    pub fix: Option<String>,
    /// How many times it happened, from `time` on.
    pub count: u32,
    pub detail: Detail,
}

impl Event {
    /// Something that has just happened once, and is no process's doing.
    pub fn new(action: Action, target: String, judgement: Judgement) -> Event {
        Event {
            time: Timestamp::now(),
            pid: 0,
            program: String::new(),
            action,
            target,
            verdict: judgement.verdict(),
            enforced: true,
            rule: judgement.rule,
            reason: judgement.reason,
            fix: judgement.fix,
            count: 1,
            detail: Detail::default(),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Recorded {
    /// The order in the whole record.
    pub seq: i64,
    pub run: String,
    /// The order in its run, from 1.
    pub position: i64,
    #[serde(flatten)]
    pub event: Event,
    pub hash: Digest,
    /// On the last event of each batch.
    pub signature: Option<Signature>,
}

/// For our own types, which always serialise.
pub(crate) fn json(value: &impl Serialize) -> String {
    serde_json::to_string(value).unwrap_or_default()
}
