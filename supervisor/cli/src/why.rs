//! `agent-run why`

use std::ffi::OsString;
use std::path::{Path, PathBuf};

use agent_run_policy::{Action, Judgement, Question, Verdict, tool_words};
use agent_run_recorder::text;
use anyhow::Result;
use serde_json::json;

use crate::args::{Options, Why};
use crate::inside;
use crate::output::{Output, explanation};
use crate::setting::recipe;

pub fn why(options: &Options, question: Why, program: Option<PathBuf>) -> Result<i32> {
    let each = |targets: Vec<OsString>| targets.into_iter().map(|target| vec![target]).collect();
    let (action, targets): (_, Vec<Vec<OsString>>) = match question {
        Why::Read { paths } => (Action::Read, each(paths)),
        Why::Write { paths } => (Action::Write, each(paths)),
        Why::Connect { destinations } => (Action::Connect, each(destinations)),
        Why::Request { method, url } => (Action::Request, vec![vec![method, url]]),
        Why::Model { names } => (Action::Model, each(names)),
        Why::Tool { words } => match &words[..] {
            [line] => (
                Action::Tool,
                vec![tool_words(&line.to_string_lossy()).into_iter().map(Into::into).collect()],
            ),
            _ => (Action::Tool, vec![words]),
        },
        Why::Exec { words } => (Action::Exec, vec![split_if_quoted(words)]),
    };
    let policy = match inside::is_meant(options) {
        true => None,
        false => Some(recipe(options)?.trusted_policy()?.0),
    };
    let (mut output, mut all_allowed) = (Output::new(), true);
    for words in targets {
        let (mut later, mut sets_off) = (Vec::new(), Vec::new());
        let (judgement, audits) = match &policy {
            None => inside::ask(action, &words, program.clone())?,
            Some(policy) => {
                let question = Question::new(action, &words, &policy.context.cwd, &policy.context)?
                    .for_program(program.clone());
                let judgement = policy.answer(&question);
                later = policy.later_answers(&question, &judgement);
                if judgement.verdict() != Verdict::Deny {
                    sets_off.extend(
                        policy
                            .blocks(policy.triggered_by(&question))
                            .map(|block| block.judgement()),
                    );
                }
                (judgement, policy.audits())
            }
        };
        let (target, verdict) =
            (text(words.join(" ".as_ref()).as_encoded_bytes()), judgement.verdict());
        let enforced = judgement.allowed || judgement.blocks(audits);
        all_allowed &= judgement.allowed;
        if options.json {
            let (rule, reason, fix) = (judgement.rule, judgement.reason, judgement.fix);
            let brief = |it: &Judgement| json!({ "verdict": it.verdict(), "rule": it.rule, "reason": it.reason });
            let after: Vec<_> = later.iter().map(brief).collect();
            let triggers: Vec<_> = sets_off.iter().map(|it| &it.rule).collect();
            output.json(&json!({ "action": action, "target": target, "verdict": verdict, "enforced": enforced, "rule": rule, "reason": reason, "fix": fix, "after": after, "triggers": triggers }))?;
            continue;
        }
        output.line(format!(
            "{} {action} {target}{}",
            verdict.name(),
            if enforced { "" } else { " (audit mode lets it through)" }
        ))?;
        output.lines(explanation(
            4,
            &judgement.rule,
            &judgement.reason,
            judgement.fix.as_deref(),
        ))?;
        for it in &later {
            output.line(format!("    {}: {} {}", it.rule, it.verdict().name(), it.reason))?;
        }
        sets_off
            .iter()
            .try_for_each(|it| output.line(format!("    {}: {}", it.rule, it.reason)))?;
    }
    output.finish(all_allowed)
}

/// `why exec "git push"` means what `why exec git push` does.
fn split_if_quoted(words: Vec<OsString>) -> Vec<OsString> {
    let [line] = words.as_slice() else { return words };
    let split = line.to_str().filter(|line| !Path::new(line).exists()).and_then(shlex::split);
    split.map_or(words, |split| split.into_iter().map(OsString::from).collect())
}
