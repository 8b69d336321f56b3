//! `why` and `check` in a run, where its supervisor has the answers.

use std::ffi::OsString;
use std::io::{BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};

use agent_run_policy::inside::{DIRECTORY, Denial, Inquiry, Reply, Subject, address};
use agent_run_policy::{Action, Judgement, printable};
use anyhow::{Context, Result, bail, ensure};
use serde_json::{Value, json};

use crate::args::Options;
use crate::output::{Output, explanation};
use crate::setting::{own_context, selection};

const UNEXPECTED: &str = "the run's supervisor gave an answer of another kind";

const ADVICE: &str = "The agent-run sandbox has denied what follows. It will do so again, however it is \
    tried. If the task needs it, stop and give the user the line that would allow it. Programs also \
    try things that they can do without.";

fn is_inside() -> bool {
    Path::new(DIRECTORY).is_dir()
}

/// Whether the question is about the run that we are in, and not about a policy that options name.
pub fn is_meant(options: &Options) -> bool {
    is_inside() && options.policy.is_empty() && selection(options).flags.is_empty()
}

fn inquire(inquiry: &Inquiry) -> Result<Reply> {
    ensure!(
        is_inside(),
        "outside a run `why` needs a question, as in `why read .env`; `agent-run log` shows a run's denials"
    );
    let exchange = || -> Result<Reply> {
        let mut stream = UnixStream::connect_addr(&address()?)?;
        // Of one that is too long, the rest is refused, and the reply says so.
        _ = stream.write_all((serde_json::to_string(inquiry)? + "\n").as_bytes());
        let mut replies = serde_json::Deserializer::from_reader(BufReader::new(stream)).into_iter();
        Ok(replies.next().context("it gave no answer")??)
    };
    match exchange().context("cannot ask the run's supervisor")? {
        Reply::Failed(why) => bail!(why),
        reply => Ok(reply),
    }
}

/// The judgement, and whether the run is in audit mode.
pub fn ask(
    action: Action,
    words: &[OsString],
    program: Option<PathBuf>,
) -> Result<(Judgement, bool)> {
    let context = own_context()?;
    let mut subject = Subject::new(action, words, program, &context)?;
    loop {
        match inquire(&Inquiry::May(subject.clone()))? {
            Reply::Judged { judgement, audits } => return Ok((judgement, audits)),
            Reply::Look(called) => subject.look(called, &context),
            _ => bail!(UNEXPECTED),
        }
    }
}

fn latest(untold: bool) -> Result<Vec<Denial>> {
    let Reply::Denials(denials) = inquire(&Inquiry::Denials { untold })? else { bail!(UNEXPECTED) };
    Ok(denials)
}

fn lines(Denial { action, target, rule, reason, fix }: &Denial) -> Vec<String> {
    [vec![format!("deny {action} {target}")], explanation(4, rule, reason, fix.as_deref())].concat()
}

pub fn denials(options: &Options) -> Result<i32> {
    let (denials, mut output) = (latest(false)?, Output::new());
    if options.json {
        denials.iter().try_for_each(|denial| output.json(denial))?;
    } else if denials.is_empty() {
        output.line(
            "nothing has been denied; for a file that seems missing, try `agent-run why read PATH`",
        )?;
    } else {
        output.lines(denials.iter().flat_map(lines))?;
    }
    output.finish(true)
}

/// Claude Code, Codex and Gemini CLI send and expect the same fields.
pub fn hook() -> Result<i32> {
    let event: Value = serde_json::from_reader(std::io::stdin().lock()).unwrap_or_default();
    let name = event["hook_event_name"]
        .as_str()
        .context("--hook expects JSON with a `hook_event_name` on standard input")?;
    let (denials, mut output) = (latest(true)?, Output::new());
    if !denials.is_empty() {
        let told: String =
            denials.iter().flat_map(lines).map(|it| format!("\n{}", printable(it))).collect();
        let specific =
            json!({ "hookEventName": name, "additionalContext": format!("{ADVICE}{told}") });
        output.json(&json!({ "hookSpecificOutput": specific }))?;
    }
    output.finish(true)
}

pub fn rules(options: &Options) -> Result<i32> {
    let Reply::Rules { audits, rules } = inquire(&Inquiry::Rules)? else { bail!(UNEXPECTED) };
    let (mode, mut output) = (if audits { "audit" } else { "enforce" }, Output::new());
    if options.json {
        output.json(&json!({ "mode": mode, "rules": rules }))?;
    } else {
        output.line(format!("this run's policy, in {mode} mode:"))?;
        rules.iter().try_for_each(|it| output.line(format!("{}: {}", it.rule, it.entry)))?;
    }
    output.finish(true)
}
