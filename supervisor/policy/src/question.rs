//! "May the agent do this?", for `why` and `[expect]`.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::glob::expand_literal;
use crate::net::{Destination, Pattern, UrlPath};
use crate::{Access, Action, Context, Error, Key, Rule, Verdict};

#[derive(Clone, Debug)]
pub enum Question {
    File(Access, PathBuf),
    /// A bare name is looked up in the run's PATH.
    Exec(PathBuf, Vec<OsString>),
    /// With the name of the program that asks, if it matters.
    Connect(Destination, Option<PathBuf>),
    Request {
        method: String,
        destination: Destination,
        path: UrlPath,
        program: Option<PathBuf>,
    },
    Datagram(Destination),
    Socket(PathBuf),
    Model(String),
    /// With its arguments.
    Tool(String, Value),
}

impl Question {
    /// `words` is a path, a destination, or a program and its arguments. Paths start at `base`.
    pub fn new(
        action: Action,
        words: &[OsString],
        base: &Path,
        context: &Context,
    ) -> Result<Question, Error> {
        let (target, args) =
            words.split_first().ok_or_else(|| Error::new(format!("`{action}` needs a target")))?;
        let path =
            |text: &OsStr| {
                Ok::<_, Error>(base.join(
                    text.to_str().map_or(Ok(text.into()), |text| expand_literal(text, context))?,
                ))
            };
        Ok(match action {
            Action::Read => Question::File(Access::Read, path(target)?),
            Action::Write => Question::File(Access::Write, path(target)?),
            Action::Exec if target.as_encoded_bytes().contains(&b'/') => {
                Question::Exec(path(target)?, args.to_vec())
            }
            Action::Exec => Question::Exec(target.into(), args.to_vec()),
            Action::Connect => match target.to_string_lossy().trim() {
                text if text.starts_with("unix:") => {
                    Question::Socket(path(text["unix:".len()..].as_ref())?)
                }
                text if text.starts_with("udp:") => {
                    Question::Datagram(one_destination(&text["udp:".len()..])?)
                }
                text => Question::Connect(one_destination(text)?, None),
            },
            Action::Model => Question::Model(target.to_string_lossy().into()),
            Action::Tool => Question::Tool(target.to_string_lossy().into(), arguments(args)?),
            Action::Request => {
                let wrong = || {
                    Error::new("expected a method, then a host and path")
                        .help("for example: GET api.example.com/v1/models")
                };
                let [url] = args else { return Err(wrong()) };
                let url = url.to_string_lossy();
                let (scheme, rest) = url.split_once("://").unwrap_or(("https", &url));
                let (host, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
                let path =
                    UrlPath::parse(&format!("/{}", path.split('?').next().unwrap_or_default()))
                        .ok_or_else(wrong)?;
                let host = if scheme == "http" && Pattern::parse(host)?.ports.is_none() {
                    format!("{host}:80")
                } else {
                    host.into()
                };
                let method = target.to_string_lossy().to_ascii_uppercase();
                Question::Request {
                    method,
                    destination: one_destination(&host)?,
                    path,
                    program: None,
                }
            }
        })
    }

    /// The same question about the network, asked for one program.
    pub fn for_program(mut self, name: Option<PathBuf>) -> Question {
        if let Question::Connect(_, program) | Question::Request { program, .. } = &mut self {
            *program = name;
        }
        self
    }
}

/// A tool's arguments: one JSON object, or words such as `amount=900`.
fn arguments(words: &[OsString]) -> Result<Value, Error> {
    let wrong = |why: String| {
        Error::new(format!("expected a tool's arguments: {why}"))
            .help("for example: refund amount=900, or refund '{\"amount\": 900}'")
    };
    let words: Vec<_> = words.iter().map(|word| word.to_string_lossy()).collect();
    if let [object] = &words[..]
        && object.starts_with('{')
    {
        return crate::json::parse(object.as_bytes()).map_err(|error| wrong(error.to_string()));
    }
    let fields = words.iter().map(|word| {
        let (name, value) =
            word.split_once('=').ok_or_else(|| wrong(format!("`{word}` has no `=`")))?;
        Ok((name, crate::json::parse(value.as_bytes()).unwrap_or_else(|_| value.into())))
    });
    fields.collect()
}

/// The words of a tool call that is written on one line. JSON needs no quotes around it there.
pub fn tool_words(line: &str) -> Vec<String> {
    match line.trim().split_once(char::is_whitespace).map(|(tool, rest)| (tool, rest.trim())) {
        Some((tool, object)) if object.starts_with('{') => vec![tool.into(), object.into()],
        _ => shlex::split(line).unwrap_or_default(),
    }
}

fn one_destination(text: &str) -> Result<Destination, Error> {
    let several = || {
        Error::new(format!("`{text}` is not one destination"))
            .help("for example: api.example.com:443")
    };
    Pattern::parse(text)?.destination().ok_or_else(several)
}

/// An entry of `[expect]`.
#[derive(Clone, Debug)]
pub struct Expectation {
    pub rule: Rule,
    pub question: Question,
    pub verdict: Verdict,
}

impl Expectation {
    /// `None` if `rule` is from another list.
    pub(crate) fn parse(rule: &Rule, context: &Context) -> Option<Result<Expectation, Error>> {
        let verdict = match rule.key {
            Key::ExpectAllow => Verdict::Allow,
            Key::ExpectAsk => Verdict::Ask,
            Key::ExpectDeny => Verdict::Deny,
            _ => return None,
        };
        let (verb, target) = rule.text.split_once(char::is_whitespace).unwrap_or((&rule.text, ""));
        let question =
            match Action::ALL.into_iter().find(|action| action.name() == verb && !rule.negated) {
                None => Err(Error::new(
                    "expected read, write, exec, connect, request, model or tool, then a target",
                )
                .help("for example: \"read src/main.rs\"")),
                Some(action) => {
                    let words = match action {
                        Action::Exec | Action::Request => shlex::split(target).unwrap_or_default(),
                        Action::Tool => tool_words(target),
                        _ => Some(target.trim().to_owned())
                            .filter(|it| !it.is_empty())
                            .into_iter()
                            .collect(),
                    };
                    Question::new(
                        action,
                        &words.into_iter().map(OsString::from).collect::<Vec<_>>(),
                        &context.workspace,
                        context,
                    )
                }
            };
        Some(
            question
                .map(|question| Expectation { rule: rule.clone(), question, verdict })
                .map_err(|error| error.at(&rule.origin)),
        )
    }
}
