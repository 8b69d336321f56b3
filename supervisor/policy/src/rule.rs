//! A list entry, and where it was written.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};

use crate::after::{EFFECTS, Role, TRIGGERS};
use crate::tools::Conditions;

/// The text of one layer.
#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
    pub kind: SourceKind,
    first_line: usize,
    line_starts: Vec<usize>,
}

#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum SourceKind {
    Builtin,
    /// A file, by the absolute path that it was read through.
    File(PathBuf),
    Flags,
    /// What `agent-run` itself adds to every policy.
    Guard,
}

impl Source {
    pub fn new(name: String, text: String, kind: SourceKind) -> Arc<Source> {
        let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        Arc::new(Source { name, text, kind, first_line: 1, line_starts })
    }
}

/// A span of a layer. It displays as `file:line`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(from = "Citation", into = "Citation")]
pub struct Origin {
    pub(crate) source: Arc<Source>,
    pub(crate) span: Range<usize>,
}

impl Origin {
    pub fn is_builtin(&self) -> bool {
        matches!(self.source.kind, SourceKind::Builtin | SourceKind::Guard)
    }

    pub(crate) fn is_hosts(&self) -> bool {
        self.source.name == crate::layers::HOST_POLICY
    }

    pub(crate) fn is_in(&self, builtin: &str) -> bool {
        let name = self.source.name.strip_circumfix("builtin/", ".toml");
        self.source.kind == SourceKind::Builtin && name == Some(builtin)
    }

    fn line(&self) -> usize {
        let Source { first_line, line_starts, .. } = &*self.source;
        first_line + line_starts.partition_point(|&start| start <= self.span.start)
    }
}

/// An origin as another process gets it: without the text.
#[derive(Serialize, Deserialize)]
struct Citation(String, SourceKind, usize);

impl From<Origin> for Citation {
    fn from(origin: Origin) -> Citation {
        Citation(origin.source.name.clone(), origin.source.kind.clone(), origin.line())
    }
}

impl From<Citation> for Origin {
    fn from(Citation(name, kind, first_line): Citation) -> Origin {
        let source =
            Source { name, text: String::new(), kind, first_line, line_starts: Vec::new() };
        Origin { source: source.into(), span: 0..0 }
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        write!(f, "{}:{}", self.source.name, self.line())
    }
}

/// The keys whose value is a list of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub enum Key {
    Read,
    Write,
    Readonly,
    Ask,
    Deny,
    Private,
    Cache,
    ExecAllow,
    ExecAsk,
    ExecDeny,
    NetAllow,
    NetAsk,
    NetDeny,
    ContentDeny,
    ContentHosts,
    ModelAllow,
    ToolAllow,
    ToolAsk,
    ToolDeny,
    ToolHosts,
    EnvPass,
    ExpectAllow,
    ExpectAsk,
    ExpectDeny,
}

impl Key {
    pub const ALL: [Key; 24] = [
        Key::Read,
        Key::Write,
        Key::Readonly,
        Key::Ask,
        Key::Deny,
        Key::Private,
        Key::Cache,
        Key::ExecAllow,
        Key::ExecAsk,
        Key::ExecDeny,
        Key::NetAllow,
        Key::NetAsk,
        Key::NetDeny,
        Key::ContentDeny,
        Key::ContentHosts,
        Key::ModelAllow,
        Key::ToolAllow,
        Key::ToolAsk,
        Key::ToolDeny,
        Key::ToolHosts,
        Key::EnvPass,
        Key::ExpectAllow,
        Key::ExpectAsk,
        Key::ExpectDeny,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Key::Read => "files.read",
            Key::Write => "files.write",
            Key::Readonly => "files.readonly",
            Key::Ask => "files.ask",
            Key::Deny => "files.deny",
            Key::Private => "files.private",
            Key::Cache => "files.cache",
            Key::ExecAllow => "exec.allow",
            Key::ExecAsk => "exec.ask",
            Key::ExecDeny => "exec.deny",
            Key::NetAllow => "net.allow",
            Key::NetAsk => "net.ask",
            Key::NetDeny => "net.deny",
            Key::ContentDeny => "content.deny",
            Key::ContentHosts => "content.hosts",
            Key::ModelAllow => "models.allow",
            Key::ToolAllow => "tools.allow",
            Key::ToolAsk => "tools.ask",
            Key::ToolDeny => "tools.deny",
            Key::ToolHosts => "tools.hosts",
            Key::EnvPass => "env.pass",
            Key::ExpectAllow => "expect.allow",
            Key::ExpectAsk => "expect.ask",
            Key::ExpectDeny => "expect.deny",
        }
    }

    /// Whether an entry of this list takes something away.
    pub(crate) fn restricts(self) -> bool {
        self.asks()
            || matches!(
                self,
                Key::Readonly | Key::Deny | Key::ExecDeny | Key::NetDeny | Key::ToolDeny
            )
    }

    pub(crate) fn is_on_files(self) -> bool {
        matches!(
            self,
            Key::Read
                | Key::Write
                | Key::Readonly
                | Key::Ask
                | Key::Deny
                | Key::Private
                | Key::Cache
        )
    }

    pub(crate) fn asks(self) -> bool {
        matches!(self, Key::Ask | Key::ExecAsk | Key::NetAsk | Key::ToolAsk)
    }

    /// A line of TOML that adds `entry` to this list.
    pub fn line(self, entry: &str) -> String {
        format!("{} = [{}]", self.name(), crate::text::toml_string(entry))
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Rule {
    pub key: Key,
    /// The entry, without its `!` and surrounding spaces.
    pub text: String,
    pub negated: bool,
    /// The only program that a network entry is about.
    pub program: Option<String>,
    /// The only arguments that a tool entry is about.
    #[serde(skip)]
    pub when: Option<Arc<Conditions>>,
    /// Set within `[[after]]`.
    pub role: Option<Role>,
    pub origin: Origin,
}

impl Rule {
    pub(crate) fn new(key: Key, entry: &str, origin: Origin) -> Rule {
        let entry = entry.trim();
        let text = entry.strip_prefix('!').map_or(entry, str::trim_start);
        Rule {
            key,
            text: text.to_owned(),
            negated: text.len() < entry.len(),
            program: None,
            when: None,
            role: None,
            origin,
        }
    }

    /// One of `agent-run`'s own rules. `reason` stands where a policy's rule has its pattern.
    pub(crate) fn guard(key: Key, reason: &str) -> Rule {
        let source = Source::new("agent-run".into(), reason.into(), SourceKind::Guard);
        Rule::new(key, reason, Origin { source, span: 0..0 })
    }

    /// Whether the walls must let a match be changed. What is asked about may be approved.
    pub(crate) fn may_write(&self) -> bool {
        matches!(self.key, Key::Write | Key::Ask) && !self.negated
    }

    /// Whether a match lets the agent do more.
    pub(crate) fn loosens(&self) -> bool {
        self.key.restricts() == self.negated
    }
}

impl fmt::Display for Rule {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        if self.origin.source.kind == SourceKind::Guard {
            return f.write_str(&self.text);
        }
        let entry = format!("{}{}", if self.negated { "!" } else { "" }, self.text);
        let name = |names: &[(&'static str, Key)]| {
            names.iter().find(|it| it.1 == self.key).map_or("", |it| it.0)
        };
        match &self.role {
            None => f.write_str(self.key.name()),
            Some(Role::Trigger) => write!(f, "after.{}", name(&TRIGGERS)),
            Some(Role::Effect(phrase)) => write!(f, "{phrase}: {}", name(&EFFECTS)),
        }?;
        write!(f, " {}", crate::text::toml_string(&entry))?;
        self.when.iter().try_for_each(|when| write!(f, " when {when}"))?;
        self.program.iter().try_for_each(|program| write!(f, " for {program}"))
    }
}
