//! The `[exec]` rules: which programs may run, and with which arguments.

mod invocation;
mod rule;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};

use agent_run_matcher::{Access, List};

pub use invocation::{HEAD_LEN, Invocation};
pub(crate) use rule::{ExecRule, find_program, is_program, spell_program};
pub(crate) use rule::{head, locate};

use serde::{Deserialize, Serialize};

use crate::after::{Blocks, Staged};
use crate::document::Document;
use crate::files::grant::WritableTrees;
use crate::files::{FileRules, Listed};
use crate::glob::PathGlob;
use crate::resolve::Resolver;
use crate::{Context, Error, Judgement, Key, Rule, Verdict};
use invocation::Handover;
use rule::is_fixed;

/// Where programs are looked for when PATH is not set.
pub const DEFAULT_PATH: &str = "/usr/local/bin:/usr/bin:/bin";

/// More than the kernel's limit on scripts whose interpreter is a script.
const MAX_HANDOVERS: usize = 8;

/// A program, as found on disk.
pub struct Program {
    /// See [`Invocation::paths`].
    pub paths: Vec<PathBuf>,
    /// Its first [`HEAD_LEN`] bytes.
    pub head: Vec<u8>,
}

#[derive(Clone)]
pub struct Outcome {
    pub judgement: Judgement,
    /// What the judgement is about.
    pub subject: Invocation,
    /// What the kernel will load.
    pub image: Invocation,
    /// The blocks that must be in force before it runs.
    pub triggers: Blocks,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lists {
    /// `None` where the host's policy, or an `[[after]]` block, has no such list.
    allow: Option<Vec<ExecRule>>,
    ask: Vec<ExecRule>,
    deny: Vec<ExecRule>,
    cited: String,
    firm: bool,
}

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecRules {
    own: Lists,
    ceiling: Lists,
    pub(crate) after: Staged<Lists>,
}

impl ExecRules {
    pub(crate) fn compile(
        [own, ceiling]: [&Document; 2],
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<ExecRules, Error> {
        let lists = |document: &Document, firm: bool, must_allow: bool| {
            let list = |key| {
                let parse = |rule: &Rule| {
                    ExecRule::parse(rule, context, resolver, trees)
                        .map_err(|error| error.at(&rule.origin))
                };
                document.list(key).map(parse).collect::<Result<Vec<_>, _>>()
            };
            let binds = must_allow || document.declared(Key::ExecAllow).is_some();
            let allow = binds.then(|| list(Key::ExecAllow)).transpose()?;
            Ok::<_, Error>(Lists {
                allow,
                ask: list(Key::ExecAsk)?,
                deny: list(Key::ExecDeny)?,
                cited: document.cite(Key::ExecAllow),
                firm,
            })
        };
        let after = Staged::compile([own, ceiling], |document, firm| lists(document, firm, false))?;
        Ok(ExecRules {
            own: lists(own, false, true)?,
            ceiling: lists(ceiling, true, false)?,
            after,
        })
    }

    pub(crate) fn denied_programs(&self) -> Vec<Listed> {
        [&self.own, &self.ceiling].into_iter().flat_map(Lists::denied_programs).collect()
    }

    /// The programs that are denied by each block's triggers and effects, in turn.
    pub(crate) fn denied_later(&self) -> impl Iterator<Item = Vec<Listed>> {
        self.after.all().map(Lists::denied_programs)
    }

    /// Whether any rule needs more than the eBPF programs can see, which is a denied file or name.
    pub fn needs_broker(&self) -> bool {
        self.after.all().next().is_some()
            || [&self.own, &self.ceiling].into_iter().any(|lists| {
                let open = |list: &Vec<ExecRule>| {
                    list.iter()
                        .rfind(|it| it.rule.negated || it.is_anything())
                        .is_some_and(|it| !it.rule.negated)
                };
                !lists.allow.as_ref().is_none_or(open)
                    || !lists.ask.is_empty()
                    || lists.deny.iter().any(|it| !it.words.is_empty() || it.rule.negated)
            })
    }

    /// The verdict on an exec: on the program, and on all that it goes on to run. `look` finds a
    /// program by the path that it is called through.
    pub fn judge<E>(
        &self,
        called: &OsStr,
        args: Vec<OsString>,
        files: &FileRules,
        mut look: impl FnMut(&OsStr) -> Result<Program, E>,
    ) -> Result<Outcome, E> {
        let Program { paths, mut head } = look(called)?;
        let (mut call, mut called) = (Invocation { paths, args }, called.to_owned());
        let mut outcome = Outcome {
            judgement: self.judge_one(&call, files),
            subject: call.clone(),
            image: call.clone(),
            triggers: self.triggered_by(&call, files),
        };
        let mut by_kernel = true;
        for _ in 0..MAX_HANDOVERS {
            let Some((handover, next, args)) = call.next(&head, &called) else { break };
            by_kernel &= handover == Handover::Interpreter;
            let found = match look(&next) {
                Err(error) if by_kernel => return Err(error),
                Err(_) => break,
                Ok(found) => found,
            };
            (call, head, called) = (Invocation { paths: found.paths, args }, found.head, next);
            outcome.triggers |= self.triggered_by(&call, files);
            if by_kernel {
                outcome.image = call.clone();
            }
            let denial = match handover {
                // To read a script takes no leave to run it, but a denial of it still holds.
                Handover::Script => {
                    let denial =
                        self.ceiling.denial(&call, files).or_else(|| self.own.denial(&call, files));
                    let base = denial.unwrap_or_else(|| Judgement::unruled(""));
                    Some(self.after.narrow(base, "", |it| it.denial(&call, files)))
                        .filter(|it| !it.allowed)
                }
                _ => Some(self.judge_one(&call, files)).filter(|it| !it.allowed),
            };
            let earlier = &outcome.judgement;
            let harshness = |it: &Judgement| (it.verdict(), it.firm);
            if let Some(denial) = denial.filter(|it| harshness(it) > harshness(earlier)) {
                let denial = Judgement { firm: denial.firm || earlier.firm, ..denial };
                (outcome.judgement, outcome.subject) = (denial, call.clone());
            }
            if handover == Handover::Script {
                break;
            }
        }
        Ok(outcome)
    }

    fn judge_one(&self, call: &Invocation, files: &FileRules) -> Judgement {
        let readable = files.ruling(call.file(), Access::Read, true);
        let unreadable = || files.explain(call.file(), Access::Read, true, readable);
        let decides = |it: &Judgement| readable.allowed || it.verdict() == Verdict::Deny;
        let own = self.own.judge(call, files).filter(decides).unwrap_or_else(unreadable);
        let own = Judgement::stricter(readable.firm.then(unreadable), own);
        let base = Judgement::stricter(self.ceiling.judge(call, files), own);
        self.after.narrow(base, "exec.only", |it| it.judge(call, files))
    }

    fn triggered_by(&self, call: &Invocation, files: &FileRules) -> Blocks {
        self.after.triggered(|it| it.denial(call, files).is_some())
            | files.triggered_by(call.file())
    }

    /// Entries that change nothing, each with the entry that makes it so.
    pub(crate) fn idle(&self) -> impl Iterator<Item = (&Rule, &Rule)> {
        let allow = self.own.allow.as_deref().unwrap_or_default();
        let everything =
            allow.iter().rposition(ExecRule::is_anything).filter(|at| !allow[*at].rule.negated);
        let later = everything
            .map_or(&[][..], |at| &allow[at + 1..])
            .iter()
            .take_while(|it| !it.rule.negated);
        let redundant = later.filter_map(move |it| Some((&it.rule, &allow[everything?].rule)));

        let last_lift = self.own.deny.iter().rposition(|it| it.rule.negated).map_or(0, |at| at + 1);
        let outright = self.own.deny[last_lift..].iter().filter(|it| it.words.is_empty());
        let outright: rustc_hash::FxHashMap<_, _> =
            outright.map(|it| (it.rule.text.as_str(), &it.rule)).collect();
        let denied = allow.iter().filter(|it| !it.rule.negated).filter_map(move |it| {
            Some((&it.rule, *outright.get(it.rule.text.split_whitespace().next()?)?))
        });
        redundant.chain(denied)
    }
}

impl Lists {
    /// The entries that make a program's file unreadable, and those that lift them. A program that
    /// may run with some arguments has to stay readable.
    fn denied_programs(&self) -> Vec<Listed> {
        let (by_path, by_name) = match self.firm {
            true => (List::CeilingProgram, List::CeilingProgramName),
            false => (List::Program, List::ProgramName),
        };
        let listed =
            |it: &ExecRule| {
                let names =
                    it.name.iter().flat_map(|name| &name.0).map(|name| PathGlob::named(name));
                [(by_name, names.collect()), (by_path, it.paths.clone())]
                    .map(|(list, globs)| Listed { list, rule: it.rule.clone(), globs })
            };
        self.deny
            .iter()
            .filter(|it| it.words.is_empty() || it.rule.negated)
            .flat_map(listed)
            .collect()
    }

    fn denial(&self, call: &Invocation, files: &FileRules) -> Option<Judgement> {
        let ExecRule { rule, .. } = self.deny.iter().rfind(|it| it.matches(call, files))?;
        (!rule.negated)
            .then(|| Judgement::by(rule, false, self.firm).fixed_by(lift(rule, call, files)))
    }

    fn judge(&self, call: &Invocation, files: &FileRules) -> Option<Judgement> {
        let grant =
            self.allow.as_ref().map(|list| match list.iter().rfind(|it| it.matches(call, files)) {
                Some(ExecRule { rule, .. }) => {
                    Judgement::by(rule, !rule.negated, self.firm && rule.negated)
                }
                None => Judgement::ungranted(&self.cited, self.firm),
            });
        let grant = grant.map(|it| {
            if it.allowed { it } else { it.fixed_by(Key::ExecAllow.line(&spell_call(call, files))) }
        });
        if let Some(denial) = self.denial(call, files) {
            return Judgement::overrule(Some(denial), grant);
        }
        let ask = self.ask.iter().filter(|it| it.matches(call, files)).map(|it| &it.rule);
        Judgement::question(ask, self.firm, grant, |rule| lift_call(rule, call, files))
    }
}

/// The line that takes this program out of `rule`.
fn lift(rule: &Rule, call: &Invocation, files: &FileRules) -> String {
    let words = rule.text.split_once(' ').map_or_default(|(_, words)| format!(" {words}"));
    rule.key.line(&format!("!{}{words}", spell_call(call, files)))
}

/// The same for these very arguments, as far as an entry of a readable length goes.
fn lift_call(rule: &Rule, call: &Invocation, files: &FileRules) -> String {
    const MAX_WORDS: usize = 16;
    const MAX_WORD: usize = 200;
    let word = |arg: &OsString| match arg.len() {
        0 => " ''".into(),
        1..=MAX_WORD => format!(" {}", spell_program(arg.as_ref())),
        _ => " *".into(),
    };
    let words: String = call.args.iter().take(MAX_WORDS).map(word).collect();
    rule.key.line(&format!("!{}{words}", spell_call(call, files)))
}

/// The program as an entry that loosens would have to name it.
fn spell_call(call: &Invocation, files: &FileRules) -> String {
    let first = call.paths.first().map_or(call.file(), PathBuf::as_path);
    spell_program(first.file_name().filter(|_| is_fixed(first, files)).map_or(first, Path::new))
}
