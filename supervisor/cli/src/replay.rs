//! `agent-run replay`

use std::cmp::Reverse;
use std::collections::hash_map::Entry;
use std::collections::{BTreeMap, HashMap};
use std::io;
use std::path::PathBuf;

use agent_run_policy::after::Blocks;
use agent_run_policy::{Access, Context, Judgement, Level, Policy, Question, Selection, Verdict};
use agent_run_recorder::{Action, Filter, Recorded, Run, path_of};
use agent_run_runner::Recipe;
use anyhow::Result;
use serde_json::json;

use crate::args::Options;
use crate::output::{Output, count, explanation, tell};
use crate::select::Runs;
use crate::setting::{own_context, recipe, selection};
use crate::source::Source;

struct Difference {
    now: Judgement,
    times: u64,
    /// The last one in which it happened.
    run: String,
}

/// The strictest new verdict first, then the action, the target and the verdict that it had.
type Change = (Reverse<Verdict>, &'static str, String, Verdict);

/// An action, its target, the program if that matters, and the blocks in force.
type Asked = (Action, String, Option<String>, Blocks);

/// The policy in one workspace, and what it has said so far.
struct Judge {
    policy: Policy,
    /// Each verdict comes with the blocks that the operation sets off.
    answers: HashMap<Asked, (Judgement, Blocks)>,
}

#[derive(Default)]
struct Replay {
    differences: BTreeMap<Change, Difference>,
    judged: u64,
    partial: u64,
}

pub fn replay(options: &Options, policy: String, which: &Runs) -> Result<i32> {
    let mut source = Source::open(options)?;
    let filter = which.filter(options, &mut source)?;
    let mut runs = source.runs(&filter)?;
    let selection = Selection { policies: vec![policy], project: false, ..selection(options) };
    let compile = |workspace: PathBuf| {
        let context = Context { workspace, ..own_context()? };
        let (policy, _) =
            Recipe { context, user: None, selection: selection.clone() }.trusted_policy()?;
        anyhow::Ok(Judge { policy, answers: HashMap::new() })
    };
    let mut judges = HashMap::new();
    if !which.is_given(options) {
        let here = recipe(options)?.context.workspace;
        runs.retain(|run| path_of(&run.start.workspace) == here);
        judges.insert(here.clone(), compile(here)?);
    }

    let mut replay = Replay::default();
    for run in &runs {
        let judge = match judges.entry(path_of(&run.start.workspace)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(new) => new.insert(compile(path_of(&run.start.workspace))?),
        };
        judge.policy.supposed_progress().suppose(0);
        let own = Filter { run: Some(run.start.id.clone()), ..filter.clone() };
        source.events(&own, |recorded| {
            replay.judge(judge, &recorded);
            Ok(())
        })?;
    }
    let mut output = Output::new();
    if options.json { replay.json(&mut output) } else { replay.text(&mut output, &runs) }?;
    output.flush()?;
    replay.mention_limits(&runs);
    output.finish(true)
}

impl Replay {
    fn judge(
        &mut self,
        Judge { policy, answers }: &mut Judge,
        Recorded { event, run, .. }: &Recorded,
    ) {
        let (progress, times) = (policy.supposed_progress(), u64::from(event.count));
        // The only trace of a read, unless all are recorded.
        if let (Action::After, Some(path)) = (event.action, event.target.strip_prefix("read ")) {
            progress.suppose(progress.in_force() | policy.files.triggered_by(&path_of(path)));
        }
        let Some(question) = event.question(&policy.context) else { return };
        if event.is_partial() {
            return self.partial += times;
        }
        self.judged += times;
        // A rename or a link needs write on both names.
        let other = event
            .detail
            .from
            .clone()
            .filter(|_| event.detail.change.is_some_and(|it| it.takes_two_names()));
        let other = other.map(|from| (Question::File(Access::Write, path_of(&from)), from));
        for (question, target) in other.into_iter().chain([(question, event.target.clone())]) {
            let program = matches!(event.action, Action::Connect | Action::Request)
                .then(|| event.program.clone());
            let (now, blocks) = answers
                .entry((event.action, target.clone(), program, progress.in_force()))
                .or_insert_with(|| (policy.rejudge(&question), policy.triggered_by(&question)));
            progress.suppose(progress.in_force() | if now.allowed { *blocks } else { 0 });
            if now.verdict() != event.verdict {
                let change = (Reverse(now.verdict()), event.action.name(), target, event.verdict);
                let first = Difference { now: now.clone(), times: 0, run: String::new() };
                let difference = self.differences.entry(change).or_insert(first);
                difference.times += times;
                difference.run.clone_from(run);
            }
        }
    }

    fn json(&self, output: &mut Output) -> io::Result<()> {
        self.differences.iter().try_for_each(
            |((_, action, target, was), Difference { now, times, run })| {
                let Judgement { rule, reason, fix, .. } = now;
                output.json(&json!({
                    "action": action, "target": target, "was": was, "verdict": now.verdict(),
                    "count": times, "run": run, "rule": rule, "reason": reason, "fix": fix,
                }))
            },
        )
    }

    fn text(&self, output: &mut Output, runs: &[Run]) -> io::Result<()> {
        for ((_, action, target, _), Difference { now, times, run }) in &self.differences {
            let (verdict, times) = (newly(now.verdict()), count(*times, "time"));
            output
                .line(format!("newly {verdict} {action} {target} ({times}, last in run {run})"))?;
            output.lines(explanation(4, &now.rule, &now.reason, now.fix.as_deref()))?;
        }
        let tally = Verdict::ALL.map(|verdict| {
            let number = self.differences.keys().filter(|it| it.0.0 == verdict).count();
            format!("{number} newly {}", newly(verdict))
        });
        let (events, runs) = (count(self.judged, "event"), count(runs.len() as u64, "run"));
        output.line(format!("{events} in {runs}: {}", tally.join(", ")))
    }

    fn mention_limits(&self, runs: &[Run]) {
        runs.iter().for_each(crate::log::mention_holes);
        if self.partial > 0 {
            let events = count(self.partial, "event");
            tell(&[format!(
                "agent-run: {events} could not be judged, since a part was redacted or cut"
            )]);
        }
        let blind = runs.iter().filter(|run| run.start.level != Some(Level::All)).count() as u64;
        if blind > 0 {
            tell(&[format!(
                "agent-run: {} recorded no allowed reads, so none can be newly denied; `record.level = \"all\"` records them",
                count(blind, "run")
            )]);
        }
    }
}

fn newly(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Allow => "allowed",
        Verdict::Ask => "asked about",
        Verdict::Deny => "denied",
    }
}
