//! `agent-run learn`

use std::collections::HashSet;
use std::ffi::OsString;
use std::fs::File;
use std::io::Write;
use std::path::{Path, PathBuf};

use agent_run_policy::files::DESPITE;
use agent_run_policy::learn::{Learner, Lesson, Use, preamble};
use agent_run_policy::{PROJECT_POLICY, Policy};
use agent_run_recorder::{Action, Change, Filter, Verdict, path_of};
use agent_run_runner::Recipe;
use anyhow::{Context, Result, ensure};
use clap::Args;
use serde_json::json;

use crate::args::Options;
use crate::output::{Output, count, tell};
use crate::run::{conclude, confine};
use crate::select::one_run;
use crate::setting::recipe;
use crate::source::Source;

const LEARNING: &str = "agent-run: learning: the command can use and change your files, and reach the internet, as it \
    would outside. These walls remain: system directories are read-only, and credentials, the record, the host's \
    policy and the host's sockets and private networks stay out of reach.";

#[derive(Args)]
pub struct Learn {
    /// Run nothing, and suggest a change from this run's denials [default: the latest]
    #[arg(long, value_name = "RUN", num_args = 0..=1, conflicts_with = "words")]
    from: Option<Option<String>>,
    /// The new policy file [default: agent-run.toml, if there is no policy file yet]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Add the entries to the policy file that is in use
    #[arg(long, conflicts_with = "output")]
    apply: bool,
    /// A command that you trust, and its arguments
    #[arg(last = true, required_unless_present = "from", value_name = "COMMAND")]
    words: Vec<OsString>,
}

pub fn learn(options: &Options, learn: Learn) -> Result<i32> {
    let (base, has_run) = (recipe(options)?, learn.from.is_none());
    let has_file = base.trusted_layers()?.last_file().is_some();
    let default = (!has_file && (has_run || learn.apply))
        .then(|| base.context.workspace.join(PROJECT_POLICY));
    let output = learn.output.or(default);
    if let Some(path) = output.as_ref().filter(|path| path.symlink_metadata().is_ok()) {
        anyhow::bail!(
            "{} exists already; give it with -p, and use --apply to add to it",
            path.display()
        );
    }
    if let Some(path) = &output {
        ensure!(
            std::path::absolute(path)?.with_file_name("").is_dir(),
            "cannot write {}: there is no such directory",
            path.display()
        );
    }
    let (run, status) = match learn.from {
        Some(wanted) => (wanted, 0),
        None => {
            tell(&[LEARNING.into()]);
            let mut open = base.clone();
            open.selection.learning = true;
            let outcome = confine(options, open, learn.words, false)?;
            (Some(outcome.id.clone()), conclude(options, &outcome)?)
        }
    };
    let mut source = Source::open(options)?;
    let run = one_run(options, &mut source, run.as_deref())?;
    ensure!(
        agent_run_recorder::path_of(&run.start.workspace) == base.context.workspace,
        "that run's workspace is {}; learn from it there",
        run.start.workspace
    );
    let filter = Filter {
        run: Some(run.start.id.clone()),
        verdict: (!has_run).then_some(Verdict::Deny),
        ..Filter::default()
    };
    let mut lesson = study(&mut source, &filter, &base.trusted_policy()?.0)?;

    let mut said = warnings(&lesson);
    said.extend(
        (status != 0)
            .then(|| format!("the command exited with {status}, so it may need more than this")),
    );
    if let Some(path) = output {
        // First, since what was learned may lift them.
        lesson.lines.splice(..0, base.selection.flags.iter().map(|(key, entry)| key.line(entry)));
        write_new(&path, &base, &lesson, &crate::log::text::command(&run))?;
        let next = if path.ends_with(PROJECT_POLICY) {
            "run `agent-run trust`"
        } else {
            "give it with -p"
        };
        said.push(format!(
            "wrote {}, with {}; read it, then {next}",
            path.display(),
            count(lesson.lines.len() as u64, "rule")
        ));
    } else if lesson.lines.is_empty() {
        said.push("there is nothing to add to the policy".into());
    } else if learn.apply {
        let path = base.amend(&lesson.lines.join("\n"))?;
        said.extend(lesson.lines.iter().map(|line| format!("added to {}: {line}", path.display())));
    } else if has_run {
        // Standard output was the command's.
        said.extend(lesson.lines.iter().map(|line| format!("to add: {line}")));
        said.push("learn with --apply to have these added".into());
    } else {
        let mut output = Output::new();
        match options.json {
            true => output.json(&json!({ "lines": lesson.lines, "withheld": Vec::from_iter(lesson.withheld.keys()) }))?,
            false => output.lines(lesson.sections().trim_start().lines())?,
        }
        output.flush()?;
        said.push(
            "the agent chose what to try, so read these before you add them; --apply does that"
                .into(),
        );
    }
    tell(&said.iter().map(|line| format!("agent-run: {line}")).collect::<Vec<_>>());
    Ok(status)
}

fn study(source: &mut Source, filter: &Filter, base: &Policy) -> Result<Lesson> {
    let (mut learner, mut seen) = (Learner::new(base), HashSet::new());
    source.events(filter, |recorded| {
        let event = recorded.event;
        if !seen.insert((
            event.action,
            event.target.clone(),
            event.detail.change,
            event.detail.from.clone(),
        )) {
            return Ok(());
        }
        let (path, from) = (path_of(&event.target), event.detail.from.as_deref().map(path_of));
        let (path, from) = (path.as_path(), from.as_deref());
        // Whatever set that rule aside will do so again, or has an event of its own.
        let is_set_aside =
            event.reason.starts_with(DESPITE) && event.rule.starts_with("builtin/git");
        match (event.action, event.detail.change) {
            _ if is_set_aside => {}
            (Action::Read, _) => learner.file(path, Use::Read, from),
            (Action::Write, Some(Change::Delete)) => learner.file(path, Use::Remove, None),
            (Action::Write, Some(Change::Modify | Change::Metadata)) => {
                learner.file(path, Use::Modify, None)
            }
            (Action::Write, None) => {
                learner.file(path, if path.exists() { Use::Modify } else { Use::Create }, None)
            }
            (Action::Write, Some(change)) => {
                let how = [(Change::Rename, Use::Remove), (Change::Link, Use::Modify)]
                    .into_iter()
                    .find(|it| it.0 == change);
                from.zip(how)
                    .into_iter()
                    .for_each(|(from, (_, how))| learner.file(from, how, None));
                learner.file(path, Use::Create, None)
            }
            _ => event
                .question(&base.context)
                .iter()
                .for_each(|it| learner.other(it, &format!("{} {}", event.action, event.target))),
        }
        Ok(())
    })?;
    Ok(learner.finish())
}

fn warnings(lesson: &Lesson) -> Vec<String> {
    let withheld = lesson.withheld.iter().map(|(what, (why, fix))| {
        let fix = fix
            .as_ref()
            .map_or_default(|fix| format!("; to allow it: {}", fix.replace('\n', "; ")));
        format!("not granted: {what}: {why}{fix}")
    });
    let lifts =
        lesson.lifts.iter().map(|(line, at)| format!("{line} lifts a restriction, at {at}"));
    let doubtful =
        lesson.doubtful.iter().map(|it| format!("{it} is granted whole, and may hold credentials"));
    withheld.chain(lifts).chain(doubtful).collect()
}

/// It extends the `-p` policies. The project's applies beside it anyway.
fn write_new(path: &Path, base: &Recipe, lesson: &Lesson, command: &str) -> Result<()> {
    let parent = |name: &String| match base.context.cwd.join(name) {
        file if file.is_file() => file.to_string_lossy().into(),
        _ => name.clone(),
    };
    let extends: Vec<_> = base.selection.policies.iter().map(parent).collect();
    let text = preamble(&format!("Learned from: {command:.200}"), &extends) + &lesson.sections();
    let written = File::create_new(path).and_then(|mut file| file.write_all(text.as_bytes()));
    written.with_context(|| format!("cannot write {}", path.display()))
}
