//! `[[after]]`: rules that bind once the run has done something.
//!
//! Every block is compiled at the launch, and judged apart from the policy, so it can only narrow.
//! To put one in force is to set a bit, which cannot fail and which the broker sees at once.

use std::sync::OnceLock;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use serde::{Deserialize, Serialize};

use crate::document::Document;
use crate::{Error, Judgement, Key, Origin, Policy, Question, Rule, Verdict};

pub(crate) const MAX_BLOCKS: usize = 64;

/// A set of blocks, as a bit for each.
pub type Blocks = u64;

/// A trigger's key, and the list that it is matched as: one that errs towards matching.
pub(crate) const TRIGGERS: [(&str, Key); 4] = [
    ("read", Key::Deny),
    ("connect", Key::NetDeny),
    ("exec", Key::ExecDeny),
    ("tool", Key::ToolDeny),
];

pub(crate) const EFFECTS: [(&str, Key); 12] = [
    ("files.readonly", Key::Readonly),
    ("files.ask", Key::Ask),
    ("files.deny", Key::Deny),
    ("exec.only", Key::ExecAllow),
    ("exec.ask", Key::ExecAsk),
    ("exec.deny", Key::ExecDeny),
    ("net.only", Key::NetAllow),
    ("net.ask", Key::NetAsk),
    ("net.deny", Key::NetDeny),
    ("tools.only", Key::ToolAllow),
    ("tools.ask", Key::ToolAsk),
    ("tools.deny", Key::ToolDeny),
];

#[derive(Clone, Debug)]
pub struct Block {
    pub origin: Origin,
    /// Its triggers, as a phrase: `after read "data"`.
    pub phrase: String,
    pub(crate) triggers: Document,
    pub(crate) effects: Document,
}

impl Block {
    pub fn rules(&self) -> impl Iterator<Item = &Rule> + Clone {
        self.triggers.rules.iter().chain(&self.effects.rules)
    }

    /// For the record, when it comes into force.
    pub fn judgement(&self) -> Judgement {
        let reason = format!("narrower rules apply {}", self.phrase);
        Judgement { allowed: true, firm: false, ..Judgement::firmly(&self.origin, reason) }
    }
}

/// What a rule is to the block that holds it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub enum Role {
    Trigger,
    /// With the block's phrase.
    Effect(String),
}

/// Which blocks a run has set off. All zeroes is a run that has set off none.
#[derive(Debug, Default)]
#[repr(C)]
pub struct Progress {
    in_force: AtomicU64,
    /// Those that open connections have heard of too, so that a trigger need not wait any more.
    settled: AtomicU64,
}

impl Progress {
    pub fn in_force(&self) -> Blocks {
        self.in_force.load(SeqCst)
    }

    /// Puts `blocks` in force, and then has `announce` tell of it. Returns those that were not before.
    pub fn fire(&self, blocks: Blocks, announce: impl FnOnce()) -> Blocks {
        let new = blocks & !self.in_force.fetch_or(blocks, SeqCst);
        announce();
        self.settled.fetch_or(blocks, SeqCst);
        new
    }

    /// For questions about a run that might be.
    pub fn suppose(&self, blocks: Blocks) {
        self.in_force.store(blocks, SeqCst);
    }
}

/// What the blocks say on one subject, such as the network.
#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Staged<T> {
    stages: Vec<Stage<T>>,
    #[serde(skip)]
    progress: OnceLock<&'static Progress>,
}

#[derive(Debug, Serialize, Deserialize)]
struct Stage<T> {
    phrase: String,
    triggers: T,
    effects: T,
}

impl<T> Default for Staged<T> {
    fn default() -> Self {
        Staged { stages: Vec::new(), progress: OnceLock::new() }
    }
}

impl<T> Staged<T> {
    /// `compile` is told whether the block is the host's.
    pub fn compile(
        documents: [&Document; 2],
        mut compile: impl FnMut(&Document, bool) -> Result<T, Error>,
    ) -> Result<Staged<T>, Error> {
        let stages = documents.iter().flat_map(|it| &it.after).map(|block| {
            let (phrase, firm) = (block.phrase.clone(), block.origin.is_hosts());
            Ok(Stage {
                phrase,
                triggers: compile(&block.triggers, false)?,
                effects: compile(&block.effects, firm)?,
            })
        });
        Ok(Staged { stages: stages.collect::<Result<_, Error>>()?, progress: OnceLock::new() })
    }

    /// Whether in force or not.
    pub fn all(&self) -> impl Iterator<Item = &T> {
        self.stages.iter().flat_map(|it| [&it.triggers, &it.effects])
    }

    pub fn effects(&self) -> impl Iterator<Item = &T> {
        self.stages.iter().map(|it| &it.effects)
    }

    fn fired(&self) -> impl Iterator<Item = &Stage<T>> {
        let blocks = self.progress.get().map_or(0, |it| it.in_force());
        self.stages
            .iter()
            .enumerate()
            .filter(move |(at, _)| blocks >> at & 1 == 1)
            .map(|(_, it)| it)
    }

    pub fn in_force(&self) -> impl Iterator<Item = &T> {
        self.fired().map(|it| &it.effects)
    }

    /// The blocks that something must wait for, if `matches` says which triggers are about it.
    pub fn triggered(&self, matches: impl Fn(&T) -> bool) -> Blocks {
        let settled = self.progress.get().map_or(0, |it| it.settled.load(SeqCst));
        let is_hit =
            |(at, it): &(usize, &Stage<T>)| settled >> at & 1 == 0 && matches(&it.triggers);
        self.stages.iter().enumerate().filter(is_hit).map(|(at, _)| 1 << at).sum()
    }

    /// The strictest of `base` and the verdicts of the blocks in force. `only` names their allow-list.
    pub fn narrow(
        &self,
        base: Judgement,
        only: &str,
        judge: impl Fn(&T) -> Option<Judgement>,
    ) -> Judgement {
        self.fired().fold(base, |base, stage| {
            let Some(mut narrow) = judge(&stage.effects).filter(|it| !it.allowed) else {
                return base;
            };
            if !narrow.reason.starts_with(&stage.phrase) {
                narrow.reason = format!("{}: {only} does not allow it", stage.phrase);
            }
            let firm = base.firm || narrow.firm;
            match base.verdict() == Verdict::Deny && narrow.asks {
                true => Judgement { firm, ..base },
                false => Judgement { firm, fix: None, ..narrow },
            }
        })
    }
}

impl Policy {
    /// From now on, `progress` says which blocks are in force. Only the first call counts.
    pub fn follow(&self, progress: &'static Progress) {
        let cells = [
            &self.files.after.progress,
            &self.exec.after.progress,
            &self.net.after.progress,
            &self.tools.after.progress,
        ];
        cells.into_iter().for_each(|cell| _ = cell.set(progress));
    }

    pub fn progress(&self) -> Option<&'static Progress> {
        self.files.after.progress.get().copied()
    }

    pub fn blocks(&self, set: Blocks) -> impl Iterator<Item = &Block> {
        self.after.iter().enumerate().filter(move |(at, _)| set >> at & 1 == 1).map(|(_, it)| it)
    }

    /// The blocks that would make the answer to `question` stricter than `now`, each with that answer.
    /// The policy is no run's.
    pub fn later_answers(&self, question: &Question, now: &Judgement) -> Vec<Judgement> {
        let progress = self.supposed_progress();
        let answers = (0..self.after.len()).map(|at| {
            progress.suppose(1 << at);
            self.answer(question)
        });
        let stricter = answers.filter(|it| it.verdict() > now.verdict()).collect();
        progress.suppose(0);
        stricter
    }

    /// For a policy that is no run's.
    pub fn supposed_progress(&self) -> &'static Progress {
        let progress = self.progress().unwrap_or_else(|| Box::leak(Box::default()));
        self.follow(progress);
        progress
    }
}
