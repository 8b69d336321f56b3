//! Operations that wait for a person.

use std::collections::HashMap;
use std::io::{BufRead, BufReader, Read, Write};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Stdio};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agent_run_daemon::protocol::{Answer, Question};
use agent_run_policy::{Judgement, lock, printable};
use agent_run_recorder::{Action, Change, Detail, text};
use agent_run_sandbox::{Actor, Channel};
use anyhow::{Context, Result};
use jiff::Timestamp;
use nix::sys::signal::{SIGKILL, killpg};
use tokio::io::Interest;
use tokio::sync::oneshot;

use crate::decider::random_id;
use crate::observer::Observer;
use crate::readiness;
use crate::supervise::Alarm;

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_TIMEOUT: Duration = Duration::from_secs(7 * 86_400);

/// A search of PATH goes on after a refusal, and may come to the same program at once.
const SAME_SEARCH: Duration = Duration::from_secs(2);

/// An agent must not bury a person in questions, nor the host in their commands.
const MAX_PENDING: usize = 32;

/// Exactly what is asked about.
pub type Operation = (Action, Option<Change>, Vec<u8>);

#[derive(Default)]
pub struct Approvals {
    pending: Mutex<Vec<Pending>>,
    /// What has been approved for the rest of the run, and by whom.
    standing: Mutex<HashMap<Operation, String>>,
    /// The last exec that was not approved, with its process and the time.
    refused: Mutex<Option<(Operation, u32, Instant)>>,
}

struct Pending {
    question: Question,
    operation: Operation,
    /// The answer, and who gave it.
    answer: oneshot::Sender<(Answer, String)>,
}

impl Approvals {
    pub fn questions(&self) -> Vec<Question> {
        lock(&self.pending).iter().map(|it| it.question.clone()).collect()
    }

    /// What was asked and approved under one policy may be denied by the next.
    pub fn forget(&self) {
        lock(&self.standing).clear();
    }
}

/// Takes a question down, however its wait ends, and records the outcome.
struct Posted<'a> {
    observer: &'a Observer,
    actor: &'a Actor,
    id: String,
    operation: Operation,
    judgement: Judgement,
    /// `approvals.command`, for as long as its answer is wanted.
    messenger: Option<Child>,
    outcome: (bool, &'static str, Option<String>),
}

impl Drop for Posted<'_> {
    fn drop(&mut self) {
        let Posted { observer, actor, operation: (action, _, target), .. } = self;
        lock(&observer.approvals.pending).retain(|it| it.question.id != self.id);
        if let Some(mut child) = self.messenger.take() {
            _ = killpg(nix::unistd::Pid::from_raw(child.id() as i32), SIGKILL);
            _ = child.wait();
        }
        let (allowed, how, by) = self.outcome.clone();
        if !allowed && *action == Action::Exec {
            *lock(&observer.approvals.refused) =
                Some(((*action, None, target.clone()), actor.pid, Instant::now()));
        }
        let asked = self.judgement.clone();
        let (reason, fix) =
            (format!("{how}: {}", asked.reason), asked.fix.clone().filter(|_| !allowed));
        let judgement = Judgement { allowed, reason, fix, ..asked.walled() };
        let detail = Detail { question: Some(self.id.clone()), by, ..Detail::default() };
        observer.record(actor, *action, target, judgement, detail, None);
        _ = observer.alarm.send(&Alarm::Settled, &[]);
    }
}

impl Observer {
    pub async fn ask_for_broker(
        self: Arc<Self>,
        actor: Actor,
        operation: Operation,
        judgement: Judgement,
        broker: OwnedFd,
    ) -> std::io::Result<()> {
        let broker = readiness::channel(Channel::<i32, ()>::from(broker))?;
        tokio::select! {
            approved = self.ask(&actor, operation, judgement) => {
                if approved { broker.get_ref().send(&0, &[]) } else { Ok(()) }
            }
            // The caller has died.
            _ = broker.async_io(Interest::READABLE, Channel::receive) => Ok(()),
        }
    }

    /// Whether a person approves in time. The question and its outcome are both recorded.
    pub async fn ask(
        self: &Arc<Self>,
        actor: &Actor,
        operation: Operation,
        judgement: Judgement,
    ) -> bool {
        let ((action, change, ref target), policy) = (operation.clone(), self.policy());
        let standing = lock(&self.approvals.standing).get(&operation).cloned();
        if standing.is_some() {
            let detail = Detail { by: standing, ..Detail::default() };
            self.record(actor, action, target, judgement.approved(), detail, None);
            return true;
        }
        let is_repeat = |(refused, pid, at): &(_, _, Instant)| {
            (refused, *pid) == (&operation, actor.pid) && at.elapsed() < SAME_SEARCH
        };
        if lock(&self.approvals.refused).as_ref().is_some_and(is_repeat) {
            self.record(actor, action, target, judgement.walled(), Detail::default(), None);
            return false;
        }
        let timeout = policy.approvals.timeout.unwrap_or(DEFAULT_TIMEOUT).min(MAX_TIMEOUT);
        let id = random_id::<3>().unwrap_or_default();
        let detail = Detail { question: Some(id.clone()), ..Detail::default() };
        let event = self.event(actor, action, target, judgement.clone(), detail);
        let question = Question {
            id: id.clone(),
            run: self.backing.id.clone(),
            expires: Timestamp::now() + timeout,
            pid: event.pid,
            program: event.program.clone(),
            action,
            change,
            // The agent could pass off any part of a command as a password, to have it left out.
            target: text(&agent_run_recorder::redact::name(&self.without_secrets(action, target))),
            rule: event.rule.clone(),
            reason: event.reason.clone(),
            always: event.fix.clone(),
        };
        self.pen.write(event);
        let mut posted = Posted {
            observer: self,
            actor,
            id,
            operation: operation.clone(),
            judgement,
            messenger: None,
            outcome: (false, "withdrawn", None),
        };
        let (sender, answer) = oneshot::channel();
        {
            let mut pending = lock(&self.approvals.pending);
            if pending.len() == MAX_PENDING {
                posted.outcome.1 = "too many questions are waiting";
                return false;
            }
            pending.push(Pending { question: question.clone(), operation, answer: sender });
        }
        _ = self.alarm.send(&Alarm::Asked(question.id.clone()), &[]);
        posted.messenger = policy.approvals.command.as_ref().and_then(|line| {
            let sent = self.send_messenger(line, &question);
            sent.inspect_err(|error| log::warn!("cannot run approvals.command: {error}")).ok()
        });
        posted.outcome = match tokio::time::timeout(timeout, answer).await {
            Ok(Ok((Answer::No, by))) => (false, "rejected", Some(by)),
            Ok(Ok((Answer::Once, by))) => (true, "approved once", Some(by)),
            Ok(Ok((Answer::Run, by))) => (true, "approved for this run", Some(by)),
            Ok(Ok((Answer::Always, by))) => (true, "approved always", Some(by)),
            _ => (false, "no answer in time", None),
        };
        posted.outcome.0
    }

    /// The question goes to the command as data, and never as part of its line.
    fn send_messenger(self: &Arc<Self>, line: &str, question: &Question) -> Result<Child> {
        let mut command = self.policy().host_command(line);
        command.env("AGENT_RUN_QUESTION", &question.id).env("AGENT_RUN_SUMMARY", summary(question));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).process_group(0);
        let mut child = command.spawn()?;
        let (mut input, output) =
            child.stdin.take().zip(child.stdout.take()).context("no pipes")?;
        let (observer, id, json) =
            (self.clone(), question.id.clone(), serde_json::to_string(question)?);
        std::thread::Builder::new().spawn(move || {
            _ = writeln!(input, "{json}");
            drop(input);
            let mut lines = BufReader::new(output.take(1 << 16)).lines().map_while(Result::ok);
            let answer = lines.find_map(|line| serde_json::from_value(line.trim().into()).ok());
            answer.map(|answer| observer.answer(&id, answer, "approvals.command"))
        })?;
        Ok(child)
    }

    /// Returns what the person should be told.
    pub fn answer(&self, id: &str, answer: Answer, by: &str) -> Result<Option<String>> {
        let mut pending = lock(&self.approvals.pending);
        let asked = pending.iter().find(|it| it.question.id == id);
        let Pending { question, operation, .. } =
            asked.context("that question is no longer waiting")?;
        let (operation, mut note) = (operation.clone(), None);
        if answer == Answer::Always {
            let lines = question
                .always
                .as_ref()
                .context("no line of your policy can lift this question")?;
            let file = self.recipe.amend(lines)?;
            note = Some(format!("added to {}: {}", file.display(), lines.replace('\n', "; ")));
        }
        let stands = matches!(answer, Answer::Run | Answer::Always);
        let is_settled =
            |it: &mut Pending| it.question.id == id || (stands && it.operation == operation);
        pending.extract_if(.., is_settled).for_each(|it| _ = it.answer.send((answer, by.into())));
        lock(&self.approvals.standing).extend(stands.then(|| (operation, by.into())));
        Ok(note)
    }
}

/// One line that a terminal shows and does not obey.
pub fn summary(question: &Question) -> String {
    printable(format!("{} asks to {} {}", question.program, question.verb(), question.target))
}
