//! `agent-run check`

use std::io::Write;

use agent_run_policy::{Key, Policy, Rule};
use agent_run_runner::{Choice, Kind};
use anyhow::Result;
use serde_json::{Value, json};

use crate::args::Options;
use crate::output::{Output, colour, count, explanation};
use crate::setting::recipe;

pub fn check(options: &Options, target: Option<String>, all: bool) -> Result<i32> {
    let mut recipe = recipe(options)?;
    recipe.selection.project = target.is_none();
    recipe.selection.policies.extend(target);
    let layers = recipe.layers()?;
    let policy = recipe.compile(&layers)?;
    let decider = Choice::from(options.decider).expected();

    // A policy is checked before it is trusted, so that is only worth a mention here.
    let mut warnings = policy.warnings();
    warnings.extend(layers.project.as_ref().and_then(|project| project.check().err()));
    let all = all
        || (policy.rules.iter().all(|rule| rule.origin.is_builtin()) && policy.after.is_empty());
    let rules = policy.rules.iter().chain(policy.after.iter().flat_map(|block| block.rules()));
    let listed = rules.clone().filter(|rule| all || !rule.origin.is_builtin());
    let listed: Vec<_> =
        listed.filter_map(|rule| Some((rule, enforcer(rule, &policy, decider)?))).collect();
    let tests: Vec<_> =
        policy.expectations.iter().map(|test| (test, policy.answer(&test.question))).collect();
    let failed: Vec<_> =
        tests.iter().filter(|(test, answer)| test.verdict != answer.verdict()).collect();

    let mut output = Output::new();
    if options.json {
        output.json(&json!({
            "ok": failed.is_empty(),
            "layers": layers.names().collect::<Value>(),
            "decider": decider.name(),
            "rules": listed.iter().map(|(rule, by)| json!({ "rule": rule.origin.to_string(), "entry": rule.to_string(), "enforced_by": by })).collect::<Value>(),
            "warnings": warnings.iter().map(|it| json!({ "rule": it.origin.as_ref().map(ToString::to_string), "message": it.message, "help": it.help })).collect::<Value>(),
            "expectations": tests.iter().map(|(test, answer)| json!({
                "rule": test.rule.origin.to_string(), "entry": test.rule.text, "ok": test.verdict == answer.verdict(),
                "verdict": answer.verdict(), "decided_by": answer.rule,
            })).collect::<Value>(),
        }))?;
        return output.finish(failed.is_empty());
    }

    const MAX_SHOWN: usize = 50;
    for warning in warnings.iter().take(MAX_SHOWN) {
        _ = write!(std::io::stderr(), "warning:\n{}", warning.render(true, colour()));
    }
    for (rule, by) in &listed {
        output.line(format!("{}: {rule}  [{by}]", rule.origin))?;
    }
    for (test, answer) in &failed {
        let (wanted, got) = (test.verdict.name(), answer.verdict().name());
        output.line(format!(
            "FAILED {}: expected {wanted}, got {got}: {}",
            test.rule.origin, test.rule.text
        ))?;
        output.lines(explanation(4, &answer.rule, &answer.reason, answer.fix.as_deref()))?;
    }
    output.line(format!(
        "{}: {}, {} of {} met, {}",
        if failed.is_empty() { "ok" } else { "failed" },
        count(rules.count() as u64 - tests.len() as u64, "rule"),
        tests.len() - failed.len(),
        count(tests.len() as u64, "expectation"),
        count(warnings.len() as u64, "warning"),
    ))?;
    output.finish(failed.is_empty())
}

/// The layers that enforce `rule` on this host.
fn enforcer(rule: &Rule, policy: &Policy, decider: Kind) -> Option<&'static str> {
    let hooked = decider == Kind::Ebpf && !policy.holds_reads();
    let partial = rule.negated || rule.text.contains(['*', '?', '[']);
    Some(match rule.key {
        Key::Read | Key::Write if partial && hooked => "mounts, Landlock, eBPF, broker",
        Key::Read if !partial => "mounts, Landlock",
        Key::Read | Key::Write => "mounts, Landlock, broker",
        Key::Deny if hooked => "eBPF, broker",
        Key::ExecDeny if hooked && !rule.text.contains(' ') => "eBPF, broker",
        Key::Deny | Key::Readonly | Key::ExecAllow | Key::ExecAsk | Key::ExecDeny => "broker",
        Key::Ask if rule.role.is_some() => "broker",
        Key::Ask => "mounts, Landlock, broker",
        Key::Private | Key::Cache => "mounts",
        Key::NetAllow | Key::NetDeny if rule.text.contains("unix:") => "broker",
        Key::NetAllow | Key::NetAsk | Key::NetDeny => "network namespace, gateway",
        Key::ContentDeny | Key::ContentHosts | Key::ModelAllow | Key::ToolHosts => "gateway",
        Key::ToolAllow | Key::ToolAsk | Key::ToolDeny => "gateway, agent-run mcp",
        Key::EnvPass => "launcher",
        Key::ExpectAllow | Key::ExpectAsk | Key::ExpectDeny => return None,
    })
}
