//! What a run may ask about its own policy.
//!
//! The asker looks at the files, in the run's view, and the supervisor judges by spelling alone. So
//! no answer depends on what the walls hide, and a lie misleads only the one who tells it.

use std::ffi::{OsStr, OsString};
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::SocketAddr;
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use crate::answer::chain;
use crate::exec::Program;
use crate::glob::PathGlob;
use crate::resolve::Resolver;
use crate::{Access, Action, Context, Error, Judgement, Key, Policy, Question, Rule};

/// Holds what every run is given, and ends its PATH.
pub const DIRECTORY: &str = "/dev/.agent-run";
pub const PROGRAM: &str = "/dev/.agent-run/agent-run";

/// An abstract name belongs to one network namespace, so each run has its own.
pub fn address() -> std::io::Result<SocketAddr> {
    SocketAddr::from_abstract_name("agent-run")
}

/// One line of JSON, on a connection of its own.
#[derive(Serialize, Deserialize)]
pub enum Inquiry {
    May(Subject),
    /// `untold`: only those that no earlier such inquiry has had.
    Denials {
        untold: bool,
    },
    Rules,
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Judged {
        judgement: Judgement,
        audits: bool,
    },
    /// Ask again, with a [`Sighting`] of this.
    Look(OsString),
    Denials(Vec<Denial>),
    Rules {
        audits: bool,
        rules: Vec<Shown>,
    },
    Failed(String),
}

#[derive(Clone, PartialEq, Serialize, Deserialize)]
pub struct Denial {
    pub action: String,
    pub target: String,
    pub rule: String,
    pub reason: String,
    pub fix: Option<String>,
}

#[derive(Serialize, Deserialize)]
pub struct Shown {
    pub rule: String,
    pub entry: String,
}

/// The words of a question, and what the run has at the paths that matter to it.
#[derive(Clone, Serialize, Deserialize)]
pub struct Subject {
    action: Action,
    words: Vec<OsString>,
    /// What the question is about, or for the network, the program that would connect.
    file: Option<OsString>,
    sightings: Vec<Sighting>,
}

#[derive(Clone, Serialize, Deserialize)]
struct Sighting {
    called: OsString,
    /// The symlinks on the way, then the file itself.
    paths: Vec<OsString>,
    exists: bool,
    /// Its first bytes, if it is a program.
    head: Option<Vec<u8>>,
}

impl Subject {
    /// In the run, whose own `context` this is.
    pub fn new(
        action: Action,
        words: &[OsString],
        program: Option<PathBuf>,
        context: &Context,
    ) -> Result<Subject, Error> {
        let locate = |name: PathBuf| crate::exec::locate(&name, context.search_path());
        let file = match Question::new(action, words, &context.cwd, context)? {
            Question::File(_, path) | Question::Socket(path) => Some(path),
            Question::Exec(program, _) => Some(locate(program)),
            _ => program.map(locate),
        };
        let file = file.map(PathBuf::into_os_string);
        let mut subject =
            Subject { action, words: words.into(), file: file.clone(), sightings: vec![] };
        file.into_iter().for_each(|called| subject.look(called, context));
        Ok(subject)
    }

    pub fn look(&mut self, called: OsString, context: &Context) {
        let path = context.cwd.join(&called);
        let head = crate::exec::head(&path);
        let paths = chain(&path, &Resolver::default()).into_iter().map(Into::into).collect();
        self.sightings.push(Sighting { called, paths, exists: path.exists(), head });
    }

    fn sighting(&self, called: &OsStr) -> Option<&Sighting> {
        let is_sound = |it: &&Sighting| {
            !it.paths.is_empty() && it.paths.iter().all(|path| Path::new(path).is_absolute())
        };
        self.sightings.iter().filter(is_sound).find(|it| it.called == called)
    }
}

impl Sighting {
    fn paths(&self) -> Vec<PathBuf> {
        self.paths.iter().map(Into::into).collect()
    }

    fn file(&self) -> &Path {
        self.paths.last().map_or(Path::new("/"), Path::new)
    }
}

impl Policy {
    pub fn answer_inside(&self, subject: &Subject) -> Reply {
        // `$VAR` in the words must not expand to anything of the host's.
        let blank = Context { home: "/".into(), ..Context::default() };
        let seen = subject.file.as_ref().and_then(|file| subject.sighting(file));
        let mut words = subject.words.clone();
        if let (Some(seen), Some(first)) = (seen, words.first_mut()) {
            match subject.action {
                Action::Read | Action::Write | Action::Exec => *first = seen.file().into(),
                _ if first.as_encoded_bytes().starts_with(b"unix:") => *first = "unix:/".into(),
                _ => {}
            }
        }
        let question = match Question::new(subject.action, &words, Path::new("/"), &blank) {
            Ok(question) => question,
            Err(error) => return Reply::Failed(error.message),
        };
        let client = || self.net.client(seen.map(Sighting::paths).unwrap_or_default(), &self.files);
        let judgement = match (question, seen) {
            (Question::File(access, _), Some(seen)) => self.judge_sighting(seen, access),
            (Question::Socket(_), Some(seen)) => self.net.judge_unix(seen.file()),
            (Question::Exec(_, args), Some(seen)) => {
                let mut unseen = None;
                let look = |called: &OsStr| match subject.sighting(called) {
                    Some(it) => {
                        Ok(Program { paths: it.paths(), head: it.head.clone().unwrap_or_default() })
                    }
                    None => {
                        unseen = Some(called.to_owned());
                        Err(())
                    }
                };
                match (self.exec.judge(&seen.called, args, &self.files, look), unseen) {
                    (Ok(_), None) if self.is_out_of_sight(seen, Access::Read) => {
                        self.judge_unseen(seen.file(), Access::Read)
                    }
                    (Ok(outcome), None) => outcome.judgement,
                    (_, unseen) => return Reply::Look(unseen.unwrap_or_default()),
                }
            }
            (Question::Connect(destination, _), _) => self.net.judge(&destination, &client()),
            (Question::Request { method, destination, path, .. }, _) => {
                self.net.judge_request(&destination, &client(), &method, &path)
            }
            (Question::Datagram(destination), _) => self.net.judge_udp(&destination),
            (Question::Model(model), _) => self.models.judge(&model),
            (Question::Tool(tool, arguments), _) => self.tools.judge(&tool, &arguments),
            _ => return Reply::Failed("the question names no file".into()),
        };
        Reply::Judged { judgement, audits: self.audits() }
    }

    /// Whether the path can only mean a file of the host's that the walls would hide.
    fn is_out_of_sight(&self, seen: &Sighting, access: Access) -> bool {
        let is_own = || self.files.private_directory(seen.file()).is_some();
        !(seen.exists || self.view.shows_host(seen.file()) || (access == Access::Write && is_own()))
    }

    fn judge_sighting(&self, seen: &Sighting, access: Access) -> Judgement {
        let (path, program) = (seen.file(), seen.head.is_some());
        if self.is_out_of_sight(seen, access) {
            return self.judge_unseen(path, access);
        }
        let mut judgement =
            self.explain(path, access, program, self.files.ruling(path, access, program));
        if judgement.allowed && self.files.private_directory(path).is_some() {
            judgement.reason += ": this is the run's own file, and not the host's";
        }
        judgement
    }

    /// The verdict on whatever the host may have at `path`.
    fn judge_unseen(&self, path: &Path, access: Access) -> Judgement {
        self.denial_as_written(path, access).unwrap_or_else(|| {
            let key = if access == Access::Write { Key::Write } else { Key::Read };
            let reason = "the run has no such file, and cannot see whether the host has";
            Judgement { fix: Some(key.line(&self.files.spell(path))), ..Judgement::wall(reason) }
        })
    }

    /// The compiled rules also cover where the host's symlinks lead, which the run must not learn.
    fn denial_as_written(&self, path: &Path, access: Access) -> Option<Judgement> {
        let covers = |rule: &&Rule| {
            let globs = PathGlob::parse(&rule.text, &self.context).unwrap_or_default();
            globs.iter().any(|glob| glob.covers(path))
        };
        let last = self.rules.iter().filter(|rule| rule.key == Key::Deny).rfind(covers)?;
        (!last.negated).then(|| self.files.judge_host_file(path, access, false).walled())
    }

    /// What to tell a run that found nothing at `path`, whether or not the host has something there.
    pub fn explain_absence(&self, action: Action, path: &Path) -> Option<Judgement> {
        let access = if action == Action::Write { Access::Write } else { Access::Read };
        let counts = self.files.is_denied_by_name(path) && !self.view.shows_host(path);
        counts.then(|| self.denial_as_written(path, access))?
    }

    /// The lists, and the secrets' names. A pattern for content may itself be what must not leave.
    pub fn shown_inside(&self) -> Vec<Shown> {
        let withheld = [Key::ContentDeny, Key::ExpectAllow, Key::ExpectAsk, Key::ExpectDeny];
        let rules = self.rules.iter().filter(|rule| !withheld.contains(&rule.key));
        let rules = rules.map(|rule| (&rule.origin, rule.to_string()));
        let secrets = self.secrets.iter().map(|it| (&it.origin, format!("secrets.{}", it.name)));
        rules
            .chain(secrets)
            .map(|(origin, entry)| Shown { rule: origin.to_string(), entry })
            .collect()
    }
}
