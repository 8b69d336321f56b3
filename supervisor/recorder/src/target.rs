//! An event's target: how it is spelled, and what can be read back from it.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;
use std::path::PathBuf;

use agent_run_policy::{Access, Context, Question, tool_words};

use crate::{Action, Event};

/// The most that is recorded of a tool's name and arguments, which may hold a whole file.
pub const MAX_TOOL_CALL: usize = 2048;

impl Event {
    /// What a policy would be asked, if this is a verdict that its lists alone gave. A wall, a limit,
    /// a content rule or a person may decide otherwise each time.
    pub fn question(&self, context: &Context) -> Option<Question> {
        const BY_LISTS: [&str; 12] = [
            "after ",
            "files.",
            "exec.",
            "net.",
            "models.",
            "tools.allow",
            "tools.ask",
            "tools.deny",
            "no rule restricts",
            "nothing allows",
            "hidden:",
            "the host's policy",
        ];
        BY_LISTS.iter().find(|start| self.reason.starts_with(**start))?;
        let words =
            || shlex::split(&self.target).map(|words| words.into_iter().map(OsString::from));
        let (action, words): (_, Vec<OsString>) = match self.action {
            Action::Read => return Some(Question::File(Access::Read, path_of(&self.target))),
            Action::Write => {
                return Some(Question::File(Access::Write, path_of(&self.target)));
            }
            Action::Exec => {
                return words()
                    .and_then(|mut it| Some(Question::Exec(it.next()?.into(), it.collect())));
            }
            Action::Connect if let Some(path) = self.target.strip_prefix("unix:") => {
                return Some(Question::Socket(path_of(path)));
            }
            Action::Connect => {
                (agent_run_policy::Action::Connect, vec![self.target.clone().into()])
            }
            Action::Request => (
                agent_run_policy::Action::Request,
                self.target.splitn(2, ' ').map(Into::into).collect(),
            ),
            Action::Model => return Some(Question::Model(self.target.clone())),
            Action::Tool => (
                agent_run_policy::Action::Tool,
                tool_words(&self.target).into_iter().map(Into::into).collect(),
            ),
            _ => return None,
        };
        let question = Question::new(action, &words, &context.workspace, context).ok()?;
        Some(question.for_program(Some(self.program.clone().into())))
    }

    /// Whether the target has lost a part, to redaction or for its length.
    pub fn is_partial(&self) -> bool {
        self.target.contains(crate::redact::MARK)
            || (self.target.len() > MAX_TOOL_CALL && self.target.ends_with("..."))
    }

    /// The path or host that the event is about.
    pub fn subject(&self) -> &str {
        subject(self.action.name(), &self.target)
    }
}

pub(crate) fn subject<'a>(action: &str, target: &'a str) -> &'a str {
    let host = |destination: &'a str| {
        let destination = destination.trim_prefix("udp:");
        destination.rsplit_once(':').map_or(destination, |(host, _)| host.trim_matches(['[', ']']))
    };
    match action {
        "exec" => match target.strip_prefix('\'') {
            Some(quoted) => quoted.split('\'').next(),
            None => target.split(' ').next(),
        }
        .unwrap_or(target),
        "connect" | "close" => target.strip_prefix("unix:").unwrap_or_else(|| host(target)),
        "request" => target.split([' ', '/']).nth(1).map_or(target, host),
        "tool" => target.split(' ').next().unwrap_or(target),
        _ => target,
    }
}

/// A name as the record holds it: a byte that is not UTF-8 is written `\xNN`.
pub fn text(bytes: &[u8]) -> String {
    let mut text = String::with_capacity(bytes.len());
    for chunk in bytes.utf8_chunks() {
        text.push_str(chunk.valid());
        text.extend(chunk.invalid().escape_ascii().map(char::from));
    }
    text
}

/// The path that [`text`] wrote so.
pub fn path_of(text: &str) -> PathBuf {
    let mut pieces = text.split("\\x");
    let mut bytes = Vec::from(pieces.next().unwrap_or_default());
    for piece in pieces {
        let byte = piece
            .get(..2)
            .and_then(|it| u8::from_str_radix(it, 16).ok())
            .filter(|it| !it.is_ascii());
        match byte {
            Some(byte) => bytes.extend([byte].iter().chain(&piece.as_bytes()[2..])),
            None => bytes.extend(b"\\x".iter().chain(piece.as_bytes())),
        }
    }
    OsString::from_vec(bytes).into()
}
