//! Fills a record as busy runs would, for `cargo xtask bench record`: `fill DIRECTORY EVENTS`.
//! As in a supervisor, one thread makes and redacts the events, and another folds, hashes, indexes
//! and commits them. No two are alike.

use std::time::{Duration, Instant};

use agent_run_policy::Judgement;
use agent_run_recorder::*;
use jiff::Timestamp;

const PER_RUN: usize = 100_000;
const BATCH: usize = 4096;

fn event(number: usize) -> Event {
    let file = format!(
        "/home/someone/project/module{}/part{}/file{number}.rs",
        number / 5000,
        number / 50 % 100
    );
    let (action, program, target, change) = match number % 100 {
        _ if number.is_multiple_of(10_007) => {
            (Action::Connect, "curl", format!("host{}.example.com:443", number % 7), None)
        }
        0 => (Action::Exec, "sh", format!("/usr/bin/cc -O2 -c {file}"), None),
        1..30 => (Action::Read, "cc", file, None),
        _ => (Action::Write, "tar", file, Some(Change::Create)),
    };
    let allowed = !number.is_multiple_of(9973);
    let (rule, reason) = ("builtin/workspace.toml:6".into(), "files.write \".\"".into());
    let judgement = Judgement { allowed, rule, reason, ..Judgement::unruled("") };
    let detail = Detail { change, ..Detail::default() };
    Event {
        pid: (number / 100) as u32,
        program: program.into(),
        detail,
        ..Event::new(action, target, judgement)
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let [_, directory, events] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: fill DIRECTORY EVENTS".into());
    };
    Record::prepare(directory.as_ref())?;
    let (record, policy) = (Record::open(directory.as_ref())?, PolicyText::default());
    let (runs, started, mut slowest) =
        (events.parse::<usize>()?.div_ceil(PER_RUN), Instant::now(), Duration::ZERO);
    let (sender, events) = std::sync::mpsc::sync_channel(2 * BATCH);
    std::thread::spawn(move || {
        (0..).map(event).try_for_each(|event| {
            let target = match event.action {
                Action::Exec => text(&redact::line(event.target.as_bytes())),
                _ => text(&redact::name(event.target.as_bytes())),
            };
            sender.send(Event { target, ..event }).ok()
        })
    });
    for run in 0..runs {
        let start = Start {
            id: format!("{run:012x}"),
            name: Some(format!("agent{run}")),
            started: Timestamp::now(),
            uid: 1000 + run as u32 % 3,
            command: vec!["agent".into()],
            workspace: "/home/someone/project".into(),
            policy: Vec::new(),
            policy_digest: Some(policy.digest()),
            mode: None,
            level: None,
            decider: "broker".into(),
            enforcers: Vec::new(),
        };
        let (mut chain, mut folder, begun) =
            (record.begin(&start, &policy)?, Folder::default(), Instant::now());
        for event in events.iter().take(PER_RUN) {
            folder.push(event);
            if folder.waiting() == BATCH {
                record.append(&mut chain, &folder.take(false))?;
            }
        }
        record.append(&mut chain, &folder.take(true))?;
        record
            .finish(chain, &End { ended: Timestamp::now(), status: 0, outcome: Outcome::Exited })?;
        slowest = slowest.max(begun.elapsed());
    }
    let rate = |events: usize, took: Duration| events as f64 / took.as_secs_f64();
    println!(
        "{:.0} events a second; {:.0} in the slowest run",
        rate(runs * PER_RUN, started.elapsed()),
        rate(PER_RUN, slowest)
    );
    Ok(())
}
