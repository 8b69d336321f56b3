//! "May the agent do this?", for `why` and `[expect]`.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::after::Blocks;
use crate::exec::{DEFAULT_PATH, HEAD_LEN, Program, find_program, is_program};
use crate::glob::expand_literal;
use crate::net::{Client, Destination, Host, Pattern, UrlPath};
use crate::resolve::{Kind, Resolved, Resolver};
use crate::{Access, Action, Context, Error, Judgement, Key, Policy, Rule, Verdict};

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

impl Policy {
    pub fn answer(&self, question: &Question) -> Judgement {
        let resolver = Resolver::default();
        match question {
            Question::File(access, path) => {
                self.answer_file(&resolver.resolve(path).path, *access, &resolver)
            }
            Question::Exec(program, args) => self.answer_exec(program, args, &resolver, false).0,
            Question::Socket(path) => self.net.judge_unix(&resolver.resolve(path).path),
            Question::Model(model) => self.models.judge(model),
            Question::Tool(tool, arguments) => self.tools.judge(tool, arguments),
            Question::Datagram(destination) => self.net.judge_udp(destination),
            Question::Connect(destination, program)
            | Question::Request { destination, program, .. } => {
                let client = self.named_client(program, &resolver);
                let judgement = match question {
                    Question::Request { method, path, .. } => {
                        self.net.judge_request(destination, &client, method, path)
                    }
                    _ => self.net.judge(destination, &client),
                };
                let Host::Name(name) = &destination.host else { return judgement };
                let pinned = self.net.pinned(name).filter(|_| judgement.allowed);
                pinned
                    .and_then(|address| {
                        self.net.address_denial(name, (address, destination.port).into(), &client)
                    })
                    .unwrap_or(judgement)
            }
        }
    }

    fn named_client(&self, program: &Option<PathBuf>, resolver: &Resolver) -> Client {
        let paths =
            program.iter().flat_map(|name| chain(&self.locate_program(name, resolver), resolver));
        self.net.client(paths.collect(), &self.files)
    }

    /// The blocks that doing this would put in force.
    pub fn triggered_by(&self, question: &Question) -> Blocks {
        let resolver = Resolver::default();
        match question {
            _ if self.after.is_empty() => 0,
            Question::File(Access::Read, path) => {
                self.files.triggered_by(&resolver.resolve(path).path)
            }
            Question::Exec(program, args) => self.answer_exec(program, args, &resolver, true).1,
            Question::Tool(tool, arguments) => self.tools.triggered_by(tool, arguments),
            Question::Datagram(to) => self.net.triggered_by(to, None, &Client::default()),
            Question::Connect(destination, program)
            | Question::Request { destination, program, .. } => {
                self.net.triggered_by(destination, None, &self.named_client(program, &resolver))
            }
            Question::File(..) | Question::Socket(_) | Question::Model(_) => 0,
        }
    }

    /// The same for something that a run has done. A program that the host does not have, in a
    /// directory that a run has for itself, was the run's own.
    pub fn rejudge(&self, question: &Question) -> Judgement {
        match question {
            Question::Exec(program, args) => {
                self.answer_exec(program, args, &Resolver::default(), true).0
            }
            other => self.answer(other),
        }
    }

    /// The denial behind an attempt that found nothing at `path`, if the host has a file there that
    /// the walls hide. It comes with the resolved path.
    pub fn hidden(&self, action: Action, path: &Path) -> Option<(PathBuf, Judgement)> {
        let resolver = Resolver::default();
        let Resolved { path, kind, .. } = resolver.resolve(path);
        let creatable = action == Action::Write
            && path.parent().is_some_and(|it| it.is_dir() && !self.view.shows_host(it));
        // A cache stands in for the host's by design, and runtimes only browse /sys for hints.
        let cached = self.files.private_directory(&path).is_some_and(|(_, key)| key == Key::Cache);
        if cached
            || path.starts_with("/sys")
            || kind == Kind::Directory
            || (kind == Kind::Missing && !creatable)
        {
            return None;
        }
        let judgement = match action {
            Action::Connect => self.net.judge_unix(&path),
            Action::Write => self.files.judge_host_file(&path, Access::Write, false),
            Action::Model | Action::Tool => return None,
            Action::Read | Action::Exec | Action::Request => {
                self.files.judge_host_file(&path, Access::Read, is_program(&path))
            }
        };
        (!judgement.allowed).then_some((path, judgement.walled()))
    }

    /// The question is about the host's file, unless the path names nothing of the host's.
    fn answer_file(&self, path: &Path, access: Access, resolver: &Resolver) -> Judgement {
        let program = is_program(path);
        let is_new = |(directory, key): (&Path, Key)| {
            let first = path.strip_prefix(directory).ok().and_then(|rest| rest.iter().next());
            key == Key::Private
                && !directory.starts_with(self.files.home())
                && first.is_none_or(|first| {
                    resolver.resolve(&directory.join(first)).kind == Kind::Missing
                })
        };
        if self.files.private_directory(path).is_some_and(is_new) {
            return self.files.explain(
                path,
                access,
                program,
                self.files.ruling(path, access, program),
            );
        }
        match self.files.private_directory(path) {
            Some(_) => self.files.judge_host_file(path, access, program).walled(),
            None => self.explain(path, access, program, self.files.ruling(path, access, program)),
        }
    }

    fn locate_program(&self, program: &Path, resolver: &Resolver) -> PathBuf {
        let search =
            self.env.get(OsStr::new("PATH")).map_or(OsStr::new(DEFAULT_PATH), OsString::as_os_str);
        let visible = |dir: &PathBuf| self.view.shows_host(&resolver.resolve(dir).path);
        let search =
            std::env::join_paths(std::env::split_paths(search).filter(visible)).unwrap_or_default();
        // A program that is not installed is judged as if it were.
        find_program(program.as_os_str(), &search)
            .unwrap_or_else(|| Path::new("/usr/bin").join(program))
    }

    fn answer_exec(
        &self,
        program: &Path,
        args: &[OsString],
        resolver: &Resolver,
        has_run: bool,
    ) -> (Judgement, Blocks) {
        let called = self.locate_program(program, resolver);
        let look = |called: &OsStr| {
            let paths = chain(&self.context.cwd.join(called), resolver);
            let mut head = Vec::new();
            if let Some(file) = paths.last() {
                let is_own = |key| has_run && (key == Key::Cache || !file.exists());
                if self.files.private_directory(file).is_some_and(|(_, key)| !is_own(key)) {
                    return Err(self.files.judge_host_file(file, Access::Read, true));
                }
                if is_program(file) {
                    _ = File::open(file)
                        .and_then(|file| file.take(HEAD_LEN as u64).read_to_end(&mut head));
                }
            }
            Ok(Program { paths, head })
        };
        self.exec
            .judge(called.as_os_str(), args.to_vec(), &self.files, look)
            .map_or_else(|hidden| (hidden, 0), |it| (it.judgement, it.triggers))
    }
}

/// The symlinks that `path` goes through as a program, then the file itself.
pub(crate) fn chain(path: &Path, resolver: &Resolver) -> Vec<PathBuf> {
    let found = resolver.resolve(path);
    let is_final = |link: &&crate::resolve::Link| resolver.resolve(&link.at).path == found.path;
    let mut paths: Vec<_> =
        found.links.iter().filter(is_final).map(|link| link.at.clone()).collect();
    paths.push(found.path);
    paths
}
