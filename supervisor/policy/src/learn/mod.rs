//! From what a command did, to the entries that a policy lacks for it.

mod paths;

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::resolve::Resolver;
use crate::text::{printable, toml_string};
use crate::{Access, Judgement, Key, Policy, Question, Verdict};
use paths::{Wanted, looks_secret};

/// The layer that lets a trusted command do as it would outside. The system stays read-only.
pub(crate) fn open_walls() -> String {
    const SYSTEM: [&str; 7] = ["usr", "bin", "sbin", "etc", "boot", "nix", "snap"];
    let is_system = |name: &String| SYSTEM.contains(&name.as_str()) || name.starts_with("lib");
    let entries = Path::new("/").read_dir().into_iter().flatten().flatten();
    let names =
        entries.filter(|it| it.path().is_dir()).filter_map(|it| it.file_name().into_string().ok());
    let names: BTreeSet<_> =
        names.filter(|name| !["proc", "sys", "dev"].contains(&name.as_str())).collect();
    let (read, write): (Vec<_>, Vec<_>) = names.into_iter().partition(is_system);
    let list = |names: Vec<String>| {
        let spelled = names
            .iter()
            .map(|name| toml_string(&format!("/{}", crate::glob::escape(name.as_bytes()))));
        spelled.collect::<Vec<_>>().join(", ")
    };
    format!(
        "version = 1\nmode = \"audit\"\non_violation = \"deny\"\nrecord.level = \"all\"\n\
         files.read = [{}]\nfiles.write = [\"~\", {}]\n",
        list(read),
        list(write),
    )
}

/// What a command did to a file.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Use {
    Read,
    Modify,
    Create,
    Remove,
}

#[derive(Default)]
pub struct Lesson {
    /// Lines of policy, such as `net.allow = ["example.com"]`, each with one entry.
    pub lines: Vec<String>,
    /// Those of them that take something out of a restriction, each with where that is.
    pub lifts: BTreeMap<String, String>,
    /// Directories that had to be granted whole, and may hold credentials.
    pub doubtful: Vec<String>,
    /// What is not granted, each with why, and the lines that would grant it.
    pub withheld: BTreeMap<String, (String, Option<String>)>,
}

pub struct Learner<'a> {
    base: &'a Policy,
    resolver: Resolver,
    wanted: Wanted,
    made: BTreeSet<PathBuf>,
    others: BTreeSet<String>,
    lesson: Lesson,
}

impl<'a> Learner<'a> {
    /// `base` is the policy to add to.
    pub fn new(base: &'a Policy) -> Learner<'a> {
        let (resolver, wanted) = (Resolver::default(), Wanted::default());
        Learner {
            base,
            resolver,
            wanted,
            made: BTreeSet::new(),
            others: BTreeSet::new(),
            lesson: Lesson::default(),
        }
    }

    /// `path` is resolved. `by`: the symlink that it was reached through, if any.
    pub fn file(&mut self, path: &Path, how: Use, by: Option<&Path>) {
        let (files, access) =
            (&self.base.files, if how == Use::Read { Access::Read } else { Access::Write });
        if how == Use::Create {
            self.made.insert(path.into());
        }
        let is_made = path.ancestors().any(|it| self.made.contains(it));
        // A run has these for itself, and they serve as well.
        let is_private = match files.private_directory(path) {
            Some((directory, key)) => {
                key == Key::Cache
                    || directory == path
                    || (is_made && !directory.starts_with(files.home()))
            }
            None => false,
        };
        let is_listing = how == Use::Read && path.is_dir();
        if is_private
            || self.base.view.stands_in_for(path)
            || (is_listing && self.base.view.shows_host(path))
        {
            return;
        }
        let link = by.map(|by| self.resolver.resolve(by)).filter(|found| found.path == path);
        let link =
            link.and_then(|found| found.links.into_iter().find(|it| !self.base.view.has(&it.at)));
        let judgement = files.judge_host_file(path, access, false);
        if judgement.verdict() == Verdict::Deny {
            let what = format!("{} {}", crate::Action::from(access), files.spell(path));
            if files.is_denied_as_credential(path) || looks_secret(path) {
                let why = "it holds credentials, by the look of it".into();
                self.lesson.withheld.insert(what, (why, judgement.fix));
                return;
            }
            let is_grant = |line: &str| {
                [Key::Read, Key::Write].iter().any(|key| line.split(' ').next() == Some(key.name()))
            };
            if judgement.fix.as_ref().is_some_and(|fix| fix.lines().any(is_grant)) {
                self.wanted.add(path, how, self.base);
            }
            self.take(what, judgement, |line| !is_grant(line));
        }
        // The link has to be there too, and a grant of it is one of what it leads to.
        if let Some(by) = by.filter(|_| link.is_some()) {
            self.wanted.add_link(by);
        }
    }

    pub fn other(&mut self, question: &Question, what: &str) {
        if let Question::Exec(program, _) = question {
            self.file(&self.resolver.resolve(program).path, Use::Read, Some(program));
        }
        // The grant of its host will cover it.
        if let Question::Request { destination, program, .. } = question
            && self.base.rejudge(&Question::Connect(destination.clone(), program.clone())).verdict()
                == Verdict::Deny
        {
            return;
        }
        let judgement = self.base.rejudge(question);
        if judgement.verdict() == Verdict::Deny {
            self.take(what.into(), judgement, |line| !line.starts_with("files."));
        }
    }

    /// Keeps the lines of a denial's fix that are `wanted`.
    fn take(&mut self, what: String, denial: Judgement, wanted: impl Fn(&str) -> bool) {
        let Some(fix) = &denial.fix else {
            self.lesson
                .withheld
                .insert(what, (format!("{}: {}", denial.rule, denial.reason), None));
            return;
        };
        for line in fix.lines().filter(|line| wanted(line)) {
            if line.contains("[\"unix:") {
                let why = "a socket of the host's may act in your name".into();
                self.lesson.withheld.insert(what.clone(), (why, Some(line.into())));
                continue;
            }
            if line.contains("[\"!") {
                self.lesson.lifts.insert(line.into(), denial.rule.clone());
            }
            self.others.insert(line.into());
        }
    }

    pub fn finish(mut self) -> Lesson {
        let (grants, doubtful) = self.wanted.generalise(self.base);
        self.lesson.doubtful = doubtful.iter().map(|path| self.base.files.spell(path)).collect();
        let grants = grants.into_iter().map(|(key, path)| key.line(&self.base.files.spell(&path)));
        self.lesson.lines = grants.chain(self.others).collect();
        self.lesson
    }
}

impl Lesson {
    /// The lines, as sections with an entry to a line. What a reader should know stands beside them.
    pub fn sections(&self) -> String {
        let mut lists = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for line in &self.lines {
            let Some((key, entry)) = line.split_once(" = [") else { continue };
            let ((section, key), entry) =
                (key.split_once('.').unwrap_or_default(), &entry[..entry.len() - 1]);
            let note =
                self.lifts.get(line).map_or_default(|at| format!(" # lifts {}", printable(at)));
            lists
                .entry(section)
                .or_default()
                .entry(key)
                .or_default()
                .push(format!("  {entry},{note}\n"));
        }
        let mut text = String::new();
        for (section, lists) in lists {
            text += &format!("\n[{section}]\n");
            lists
                .iter()
                .for_each(|(key, entries)| text += &format!("{key} = [\n{}]\n", entries.concat()));
        }
        for directory in &self.doubtful {
            text += &format!(
                "\n# {} is granted whole, and may hold credentials.\n",
                printable(directory)
            );
        }
        for (what, (why, fix)) in &self.withheld {
            text += &format!("\n# Not granted: {}\n", printable(format!("{what}: {why}")));
            fix.iter().flat_map(|it| it.lines()).for_each(|line| text += &format!("#   {line}\n"));
        }
        text
    }
}

/// The top of a new policy.
pub fn preamble(remark: &str, extends: &[String]) -> String {
    let extends = if extends.is_empty() {
        String::new()
    } else {
        format!("extends = {}\n", crate::text::toml_list(extends))
    };
    format!("# {}\nversion = 1\n{extends}", printable(remark))
}
