//! A policy's answer to a question, by the host's files as they are now.

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use crate::after::Blocks;
use crate::exec::{DEFAULT_PATH, Program, is_program};
use crate::net::{Client, Host};
use crate::resolve::{Kind, Resolved, Resolver};
use crate::{Access, Action, Judgement, Key, Policy, Question};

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

    /// [`Policy::answer`], for something that a run has done. A program that the host does not have, in a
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
        match self.files.private_directory(path) {
            Some(private) if is_new(private) => {
                self.files.explain(path, access, program, self.files.ruling(path, access, program))
            }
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
        crate::exec::locate(program, &search)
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
            if let Some(file) = paths.last() {
                let is_own = |key| has_run && (key == Key::Cache || !file.exists());
                if self.files.private_directory(file).is_some_and(|(_, key)| !is_own(key)) {
                    return Err(self.files.judge_host_file(file, Access::Read, true));
                }
            }
            let head = paths.last().and_then(|file| crate::exec::head(file)).unwrap_or_default();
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
