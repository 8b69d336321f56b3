//! A list entry, and where it was written.

use std::fmt;
use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

/// The text of one layer.
#[derive(Debug)]
pub struct Source {
    pub name: String,
    pub text: String,
    pub kind: SourceKind,
    line_starts: Vec<usize>,
}

#[derive(Debug, PartialEq, Eq)]
pub enum SourceKind {
    Builtin(&'static str),
    /// A file, by the absolute path that it was read through.
    File(PathBuf),
    Flags,
    /// What `agent-run` itself adds to every policy.
    Guard,
}

impl Source {
    pub fn new(name: String, text: String, kind: SourceKind) -> Arc<Source> {
        let line_starts = text.match_indices('\n').map(|(at, _)| at + 1).collect();
        Arc::new(Source { name, text, kind, line_starts })
    }
}

/// A span of a layer. It displays as `file:line`.
#[derive(Clone, Debug)]
pub struct Origin {
    pub(crate) source: Arc<Source>,
    pub(crate) span: Range<usize>,
}

impl Origin {
    pub fn is_builtin(&self) -> bool {
        matches!(self.source.kind, SourceKind::Builtin(_) | SourceKind::Guard)
    }

    pub(crate) fn is_hosts(&self) -> bool {
        self.source.name == crate::layers::HOST_POLICY
    }

    pub(crate) fn is_in(&self, builtin: &'static str) -> bool {
        self.source.kind == SourceKind::Builtin(builtin)
    }
}

impl fmt::Display for Origin {
    fn fmt(&self, f: &mut fmt::Formatter) -> fmt::Result {
        let line = self.source.line_starts.partition_point(|&start| start <= self.span.start) + 1;
        write!(f, "{}:{line}", self.source.name)
    }
}

/// The keys whose value is a list of rules.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Key {
    Read,
    Write,
    Readonly,
    Deny,
    Private,
    Cache,
    ExecAllow,
    ExecDeny,
    NetAllow,
    NetDeny,
    ContentDeny,
    ContentHosts,
    EnvPass,
    ExpectAllow,
    ExpectDeny,
}

impl Key {
    pub const ALL: [Key; 15] = [
        Key::Read,
        Key::Write,
        Key::Readonly,
        Key::Deny,
        Key::Private,
        Key::Cache,
        Key::ExecAllow,
        Key::ExecDeny,
        Key::NetAllow,
        Key::NetDeny,
        Key::ContentDeny,
        Key::ContentHosts,
        Key::EnvPass,
        Key::ExpectAllow,
        Key::ExpectDeny,
    ];

    pub fn name(self) -> &'static str {
        match self {
            Key::Read => "files.read",
            Key::Write => "files.write",
            Key::Readonly => "files.readonly",
            Key::Deny => "files.deny",
            Key::Private => "files.private",
            Key::Cache => "files.cache",
            Key::ExecAllow => "exec.allow",
            Key::ExecDeny => "exec.deny",
            Key::NetAllow => "net.allow",
            Key::NetDeny => "net.deny",
            Key::ContentDeny => "content.deny",
            Key::ContentHosts => "content.hosts",
            Key::EnvPass => "env.pass",
            Key::ExpectAllow => "expect.allow",
            Key::ExpectDeny => "expect.deny",
        }
    }

    /// Whether an entry of this list takes something away.
    pub(crate) fn restricts(self) -> bool {
        matches!(self, Key::Readonly | Key::Deny | Key::ExecDeny | Key::NetDeny)
    }

    /// A line of TOML that adds `entry` to this list.
    pub(crate) fn line(self, entry: &str) -> String {
        format!("{} = [{}]", self.name(), crate::text::toml_string(entry))
    }
}

#[derive(Clone, Debug)]
pub struct Rule {
    pub key: Key,
    /// The entry, without its `!` and surrounding spaces.
    pub text: String,
    pub negated: bool,
    /// The only program that a network entry is about.
    pub program: Option<String>,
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
            origin,
        }
    }

    /// One of `agent-run`'s own rules. `reason` stands where a policy's rule has its pattern.
    pub(crate) fn guard(key: Key, reason: &str) -> Rule {
        let source = Source::new("agent-run".into(), reason.into(), SourceKind::Guard);
        Rule::new(key, reason, Origin { source, span: 0..0 })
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
        write!(f, "{} {}", self.key.name(), crate::text::toml_string(&entry))?;
        self.program.iter().try_for_each(|program| write!(f, " for {program}"))
    }
}
