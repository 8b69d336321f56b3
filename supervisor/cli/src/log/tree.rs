//! Which program started which.

use std::collections::HashMap;

use agent_run_recorder::{Action, Event, Filter, Verdict};
use anyhow::Result;
use jiff::tz::TimeZone;
use serde_json::json;

use super::text;
use crate::output::Output;
use crate::source::Source;

/// A deeper program is shown at this depth.
const MAX_INDENT: usize = 40;

/// The execs of one run. A program that replaces another in one process counts as its child.
#[derive(Default)]
pub struct Tree {
    execs: Vec<(Event, Vec<usize>)>,
    roots: Vec<usize>,
    /// What each process runs now, and the parent that it had then.
    running: HashMap<u32, (usize, Option<u32>)>,
}

impl Tree {
    pub fn add(&mut self, event: Event) {
        // An approved one is recorded again when it runs.
        if event.action != Action::Exec
            || (event.detail.question.is_some() && event.verdict != Verdict::Deny)
        {
            return;
        }
        let (index, parent) = (self.execs.len(), event.detail.parent);
        // With another parent, the number has gone to a new process.
        let before =
            self.running.get(&event.pid).filter(|(_, its)| parent.is_none() || *its == parent);
        match before.or_else(|| self.running.get(&parent?)) {
            Some((above, _)) => self.execs[*above].1.push(index),
            None => self.roots.push(index),
        }
        if event.verdict == Verdict::Allow || !event.enforced {
            self.running.insert(event.pid, (index, parent));
        }
        self.execs.push((event, Vec::new()));
    }

    /// Each exec with its depth, a parent before its children.
    pub fn walk(&self) -> impl Iterator<Item = (usize, &Event)> {
        let mut unvisited: Vec<_> = self.roots.iter().rev().map(|index| (0, *index)).collect();
        std::iter::from_fn(move || {
            let (depth, index) = unvisited.pop()?;
            let (event, children) = &self.execs[index];
            unvisited.extend(children.iter().rev().map(|child| (depth + 1, *child)));
            Some((depth, event))
        })
    }
}

pub fn show(source: &mut Source, filter: &Filter, as_json: bool) -> Result<i32> {
    let (mut output, zone) = (Output::new(), TimeZone::system());
    for run in source.runs(filter)? {
        let (mut tree, id) = (Tree::default(), &run.start.id);
        let execs = Filter { run: Some(id.clone()), action: Some(Action::Exec), ..filter.clone() };
        source.events(&execs, |recorded| {
            tree.add(recorded.event);
            Ok(())
        })?;
        if !as_json {
            output.line(text::headline(&run, &zone))?;
        }
        for (depth, event) in tree.walk() {
            let Event { pid, target, verdict, .. } = event;
            if as_json {
                output.json(&json!({ "run": id, "depth": depth, "pid": pid, "parent": event.detail.parent, "target": target, "verdict": verdict }))?;
                continue;
            }
            let mark = if *verdict == Verdict::Allow {
                String::new()
            } else {
                format!("  [{}: {}]", text::verdict(event), event.rule)
            };
            output.line(format!(
                "{pid:>7}  {}{}{mark}",
                "  ".repeat(depth.min(MAX_INDENT)),
                text::what(event)
            ))?;
        }
    }
    output.finish(true)
}
