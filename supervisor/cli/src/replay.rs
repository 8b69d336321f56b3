//! `agent-run replay`

use std::collections::{BTreeMap, HashMap};
use std::path::PathBuf;

use agent_run_policy::{Context, Judgement, Level, Selection, Verdict};
use agent_run_recorder::{Action, Filter, path_of};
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

pub fn replay(options: &Options, policy: String, which: &Runs) -> Result<i32> {
    let mut source = Source::open(options)?;
    let filter = which.filter(options, &mut source)?;
    let mut runs = source.runs(&filter)?;
    let selection = Selection { policies: vec![policy], project: false, ..selection(options) };
    let compile = |workspace: PathBuf| {
        let context = Context { workspace, ..own_context()? };
        Recipe { context, user: None, selection: selection.clone() }.trusted_policy().map(|it| it.0)
    };
    let mut policies = HashMap::new();
    if !which.is_given(options) {
        let here = recipe(options)?.context.workspace;
        runs.retain(|run| here.as_os_str() == &*run.start.workspace);
        policies.insert(here.to_string_lossy().into_owned(), (compile(here)?, HashMap::new()));
    }

    let (mut differences, mut judged, mut partial) = (BTreeMap::<_, Difference>::new(), 0, 0);
    for run in &runs {
        let workspace = &run.start.workspace;
        if !policies.contains_key(workspace) {
            policies.insert(workspace.clone(), (compile(workspace.into())?, HashMap::new()));
        }
        let Some((policy, answers)) = policies.get_mut(workspace) else { continue };
        let progress = policy.supposed_progress();
        progress.suppose(0);
        source.events(
            &Filter { run: Some(run.start.id.clone()), ..filter.clone() },
            |recorded| {
                let event = recorded.event;
                // The only trace of a read, unless all are recorded.
                if let (Action::After, Some(path)) =
                    (event.action, event.target.strip_prefix("read "))
                {
                    progress
                        .suppose(progress.in_force() | policy.files.triggered_by(&path_of(path)));
                }
                let Some(question) = event.question(&policy.context) else { return Ok(()) };
                if event.is_partial() {
                    partial += u64::from(event.count);
                    return Ok(());
                }
                judged += u64::from(event.count);
                // A rename or a link needs write on both names.
                let other = event
                    .detail
                    .from
                    .clone()
                    .filter(|_| event.detail.change.is_some_and(|it| it.takes_two_names()));
                let other = other.map(|from| {
                    (
                        agent_run_policy::Question::File(
                            agent_run_policy::Access::Write,
                            path_of(&from),
                        ),
                        from,
                    )
                });
                for (question, target) in
                    other.into_iter().chain([(question, event.target.clone())])
                {
                    let program = matches!(event.action, Action::Connect | Action::Request)
                        .then(|| event.program.clone());
                    let (now, blocks) = answers
                        .entry((event.action, target.clone(), program, progress.in_force()))
                        .or_insert_with(|| {
                            (policy.rejudge(&question), policy.triggered_by(&question))
                        });
                    progress.suppose(progress.in_force() | if now.allowed { *blocks } else { 0 });
                    if now.verdict() != event.verdict {
                        let key = (
                            std::cmp::Reverse(now.verdict()),
                            event.action.name(),
                            target,
                            event.verdict,
                        );
                        let difference = differences.entry(key).or_insert(Difference {
                            now: now.clone(),
                            times: 0,
                            run: String::new(),
                        });
                        difference.times += u64::from(event.count);
                        difference.run.clone_from(&recorded.run);
                    }
                }
                Ok(())
            },
        )?;
    }

    let mut output = Output::new();
    for ((_, action, target, was), Difference { now, times, run }) in &differences {
        if options.json {
            let Judgement { rule, reason, fix, .. } = now;
            output.json(&json!({ "action": action, "target": target, "was": was, "verdict": now.verdict(), "count": times, "run": run, "rule": rule, "reason": reason, "fix": fix }))?;
            continue;
        }
        output.line(format!(
            "newly {} {action} {target} ({}, last in run {run})",
            newly(now.verdict()),
            count(*times, "time")
        ))?;
        explanation(&now.rule, &now.reason, now.fix.as_deref())
            .iter()
            .try_for_each(|line| output.line(format!("    {line}")))?;
    }
    if !options.json {
        let tally = Verdict::ALL.map(|verdict| {
            format!(
                "{} newly {}",
                differences.keys().filter(|it| it.0.0 == verdict).count(),
                newly(verdict)
            )
        });
        output.line(format!(
            "{} in {}: {}",
            count(judged, "event"),
            count(runs.len() as u64, "run"),
            tally.join(", ")
        ))?;
    }
    output.flush()?;
    runs.iter().for_each(crate::log::mention_holes);
    if partial > 0 {
        tell(&[format!(
            "agent-run: {} could not be judged, since a part was redacted or cut",
            count(partial, "event")
        )]);
    }
    let blind = runs.iter().filter(|run| run.start.level != Some(Level::All)).count() as u64;
    if blind > 0 {
        tell(&[format!(
            "agent-run: {} recorded no allowed reads, so none can be newly denied; `record.level = \"all\"` records them",
            count(blind, "run")
        )]);
    }
    output.finish(true)
}

fn newly(verdict: Verdict) -> &'static str {
    match verdict {
        Verdict::Allow => "allowed",
        Verdict::Ask => "asked about",
        Verdict::Deny => "denied",
    }
}
