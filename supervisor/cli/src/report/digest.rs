//! What a report says, gathered in one pass over the events.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use agent_run_policy::{Level, Mode};
use agent_run_recorder::{Action, Consumption, Event, Filter, Recorded, Run, State, Verdict};
use jiff::Timestamp;
use serde::Serialize;
use serde_json::{Value, json};

use super::changes::Changes;
use crate::log::tree::Tree;
use crate::output::count;

/// A page lists this many of each thing, and says how many more there are.
pub const MAX_LISTED: usize = 2000;
pub const COLUMNS: usize = 80;

#[derive(Default, Serialize)]
pub struct Contacted {
    pub connections: u64,
    pub sent: u64,
    pub received: u64,
    /// Connections of which only the sizes are known.
    pub unopened: u64,
    pub requests: BTreeMap<String, u64>,
    pub secrets: BTreeSet<String>,
    pub programs: BTreeSet<String>,
}

pub struct Digest {
    pub runs: Vec<Run>,
    /// The ends of the timeline, and how many allowed and denied events each stretch of it has.
    pub span: (Timestamp, Timestamp),
    pub activity: [[u64; 2]; COLUMNS],
    pub changed: Changes,
    pub trees: HashMap<String, Tree>,
    pub execs: u64,
    /// How many of those are in `trees`, denied ones included.
    listed_execs: usize,
    ran: BTreeSet<String>,
    pub contacted: BTreeMap<String, Contacted>,
    /// The first of each, with how many there were in all.
    pub denials: BTreeMap<(&'static str, String), (Event, u64)>,
    /// All but reads and changes, which have their own lists.
    pub timeline: Vec<Recorded>,
    pub unlisted: u64,
    pub reads: u64,
    pub consumption: Consumption,
    /// The same for each model and tool, after its action.
    pub called: BTreeMap<String, Consumption>,
    pruned: Option<Timestamp>,
    is_window: bool,
}

impl Digest {
    pub fn new(runs: Vec<Run>, filter: &Filter, pruned: Option<Timestamp>) -> Digest {
        let now = Timestamp::now();
        let first = runs.iter().map(|run| run.start.started).min().max(filter.since).unwrap_or(now);
        let end = |run: &Run| {
            run.ended.unwrap_or(if run.state == State::Running { now } else { run.start.started })
        };
        let last = runs.iter().map(end).max().unwrap_or(now).min(filter.until.unwrap_or(now));
        Digest {
            span: (first, last.max(first)),
            activity: [[0; 2]; COLUMNS],
            changed: Changes::default(),
            trees: HashMap::new(),
            execs: 0,
            listed_execs: 0,
            ran: BTreeSet::new(),
            contacted: BTreeMap::new(),
            denials: BTreeMap::new(),
            timeline: Vec::new(),
            unlisted: 0,
            reads: 0,
            consumption: Consumption::default(),
            called: BTreeMap::new(),
            pruned: pruned.filter(|_| filter.run.is_none()),
            is_window: filter.since.is_some() || filter.until.is_some(),
            runs,
        }
    }

    pub fn add(&mut self, recorded: Recorded) {
        let (event, times) = (&recorded.event, u64::from(recorded.event.count));
        let (is_denial, happened) =
            (event.verdict == Verdict::Deny, event.verdict == Verdict::Allow || !event.enforced);
        let [elapsed, whole] =
            [event.time, self.span.1].map(|it| it.duration_since(self.span.0).as_secs_f64());
        self.activity[((elapsed / whole * COLUMNS as f64) as usize).min(COLUMNS - 1)]
            [usize::from(is_denial)] += times;
        if is_denial {
            let key = (event.action.name(), event.target.clone());
            self.denials.entry(key).or_insert_with(|| (event.clone(), 0)).1 += times;
        }
        match (event.action, event.detail.change) {
            (Action::Read, _) if event.verdict == Verdict::Allow => return self.reads += times,
            (Action::Write, Some(change)) => return self.changed.add(event, change),
            (Action::Exec, _) => {
                self.execs += if happened && event.detail.question.is_none() { times } else { 0 };
                self.ran.extend((event.verdict == Verdict::Allow).then(|| event.target.clone()));
                if self.listed_execs < MAX_LISTED {
                    self.listed_execs += 1;
                    self.trees.entry(recorded.run.clone()).or_default().add(event.clone());
                }
            }
            (Action::Connect | Action::Close | Action::Request | Action::Secret, _) if happened => {
                self.contact(event)
            }
            (Action::Model | Action::Tool, _)
                if event.detail.tokens.is_some() || event.detail.via.is_some() =>
            {
                let called = self.called.entry(format!("{} {}", event.action, event.subject()));
                [called.or_default(), &mut self.consumption]
                    .into_iter()
                    .for_each(|it| it.add(&event.detail, times));
            }
            _ => {}
        }
        match self.timeline.len() < MAX_LISTED {
            true => self.timeline.push(recorded),
            false => self.unlisted += 1,
        }
    }

    fn contact(&mut self, event: &Event) {
        let (times, detail) = (u64::from(event.count), &event.detail);
        let request = event
            .target
            .split_once(' ')
            .map(|(method, url)| (method, url.split_at(url.find('/').unwrap_or(url.len()))));
        let destination = match (event.action, request) {
            (Action::Secret, _) => detail.to.as_deref().unwrap_or_default(),
            (Action::Request, Some((_, (host, _)))) => host,
            _ => &event.target,
        };
        let contacted = self.contacted.entry(destination.into()).or_default();
        contacted.programs.extend(Some(event.program.clone()).filter(|it| !it.is_empty()));
        match (event.action, request) {
            (Action::Connect, _) => contacted.connections += times,
            (Action::Secret, _) => _ = contacted.secrets.insert(event.target.clone()),
            (Action::Request, Some((method, (_, path)))) => {
                *contacted.requests.entry(format!("{method} {path}")).or_default() += times
            }
            _ => {
                contacted.sent += times * detail.sent.unwrap_or(0);
                contacted.received += times * detail.received.unwrap_or(0);
                contacted.unopened += if detail.opened == Some(true) { 0 } else { times };
            }
        }
    }

    /// What the page cannot show, each as a heading and the rest.
    pub fn blind_spots(&self) -> Vec<(&'static str, String)> {
        let which = |holds: &dyn Fn(&Run) -> bool| match (
            self.runs.iter().filter(|run| holds(run)).count(),
            self.runs.len(),
        ) {
            (0, _) => None,
            (_, 1) => Some("this run".to_owned()),
            (some, all) => Some(format!("{some} of these {all} runs")),
        };
        let unopened: Vec<_> = self
            .contacted
            .iter()
            .filter(|(_, it)| it.unopened > 0)
            .map(|(to, _)| to.as_str())
            .take(20)
            .collect();
        let lost: u64 = self.runs.iter().map(|run| run.lost as u64).sum();
        let cut: u64 =
            self.runs.iter().flat_map(|run| &run.pruned).map(|mark| mark.position as u64).sum();
        let spots = [
            ("Reads", which(&|run| run.start.level != Some(Level::All)).map(|runs| {
                format!("What was read with leave is not recorded for {runs}: it may be anything that the policy allowed. record.level = \"all\" records it.")
            })),
            ("Changes", which(&|run| run.start.level.is_none()).map(|runs| format!("An earlier agent-run recorded {runs}, and left out changes to files."))),
            ("Review", which(&|run| run.start.enforcers.iter().any(|it| it == "review")).map(|runs| {
                format!("The changes of {runs} to the workspace were held for review. Whether they were applied is not recorded.")
            })),
            ("Unopened connections", (!unopened.is_empty()).then(|| {
                format!("TLS was not opened, and requests were not recorded, for {}. Only the sizes are known.", unopened.join(", "))
            })),
            ("Gaps", (lost > 0).then(|| format!("{} could not be recorded. They were enforced.", count(lost, "denial")))),
            ("No end", which(&|run| run.state == State::Crashed).map(|runs| {
                format!("The supervisor of {runs} died, or could no longer write. The last second may be missing.")
            })),
            ("Still running", which(&|run| run.state == State::Running).map(|runs| format!("There is more to come from {runs}."))),
            ("Pruning", (cut > 0).then(|| format!("The first {} of these runs have been removed.", count(cut, "event")))),
            ("Pruning", self.pruned.map(|at| format!("The record was pruned on {}, so whole runs may be missing.", at.strftime("%F")))),
            ("Other times", self.is_window.then(|| "What these runs did outside the chosen time is left out.".into())),
            ("Audit mode", which(&|run| run.start.mode == Some(Mode::Audit)).map(|runs| format!("In {runs}, what the rules denied was let through."))),
            ("Always", Some("Contents are never recorded, but for the arguments of tool calls; nor is work in the run's private directories and caches, nor every look for a file that the walls hide. \
                This page does not verify the record: agent-run log verify does.".into())),
        ];
        spots.into_iter().filter_map(|(heading, text)| Some((heading, text?))).collect()
    }

    pub fn summary(&self) -> Value {
        let denials = self.denials.values().map(|(it, times)| {
            json!({ "action": it.action, "target": it.target, "count": times, "enforced": it.enforced, "rule": it.rule, "reason": it.reason, "fix": it.fix })
        });
        json!({
            "runs": self.runs,
            "not_recorded": self.blind_spots().iter().map(|(what, detail)| json!({ "what": what, "detail": detail })).collect::<Value>(),
            "changed": self.changed,
            "execs": self.execs,
            "ran": self.ran,
            "contacted": self.contacted,
            "consumption": self.consumption,
            "called": self.called,
            "denials": denials.collect::<Value>(),
        })
    }
}
