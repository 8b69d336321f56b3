//! A run that the daemon has enrolled: its cgroups, and the line to its supervisor.
//!
//! The cgroups are `agent-run/user-UID/ID-PID/run`, where PID is the supervisor's. The user may set
//! the limits and the freezer of the innermost. The one around it is root's, so that an
//! administrator's pause or kill does not depend on the supervisor.

use std::collections::{HashMap, VecDeque};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Condvar, Mutex};
use std::time::Duration;

use agent_run_policy::lock;
use anyhow::{Context, Result, anyhow, ensure};
use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::process::{Pid, PidfdFlags, pidfd_open};

use super::Daemon;
use crate::archive::Visitor;
use crate::cgroup::Cgroup;
use crate::kernel::Tables;
use crate::protocol::{Condition, Message, Obeyed, Order};
use crate::wire::Peer;
use crate::{Wire, process};

const INNER: &str = "run";
const DELEGATED: [&str; 6] =
    ["cgroup.freeze", "memory.max", "memory.swap.max", "memory.oom.group", "cpu.max", "pids.max"];

/// A run that leaves its user's own cgroup leaves its limit on tasks too, and gets this one.
const TASKS_PER_USER: u32 = 16_384;

/// Past this, denials are dropped, which the supervisor finds from the kernel's count of them.
const MAX_QUEUED: usize = 1024;

pub struct Live {
    pub owner: u32,
    pub supervisor: u32,
    pub cgroup_id: u64,
    pub finished: AtomicBool,
    outer: Cgroup,
    line: Mutex<Line>,
    stirred: Condvar,
}

#[derive(Default)]
struct Line {
    queue: VecDeque<Message>,
    /// Only the latest connection gets anything.
    attachments: u64,
    orders: u64,
    waiting: HashMap<u64, SyncSender<Result<Obeyed, String>>>,
}

/// The runs of the daemon before.
pub fn recover(all: &Cgroup) -> HashMap<String, Arc<Live>> {
    let run = |users: &Cgroup, outer: Cgroup| {
        let owner = users.name().strip_prefix("user-")?.parse().ok()?;
        let (id, supervisor) = outer.name().split_once('-')?;
        Some((id.to_owned(), Live::new(owner, supervisor.parse().ok()?, outer.clone())))
    };
    let users = all.children();
    users
        .iter()
        .flat_map(|users| users.children().into_iter().filter_map(|it| run(users, it)))
        .collect()
}

impl Daemon {
    /// `peer` is the supervisor. Returns the cgroup that it may tune.
    pub(super) fn enrol(
        &self,
        peer: Peer,
        id: &str,
        init: u32,
        tables: Option<&Tables>,
    ) -> Result<Cgroup> {
        let Peer { pid: supervisor, uid: owner } = peer;
        ensure!(
            id.len() == 12 && id.bytes().all(|it| matches!(it, b'0'..=b'9' | b'a'..=b'f')),
            "that is no run's id"
        );
        let pid = i32::try_from(init).ok().and_then(Pid::from_raw);
        let handle = pid.and_then(|pid| pidfd_open(pid, PidfdFlags::empty()).ok());
        let handle = handle.filter(|_| process::is_init_of(init, supervisor, owner));
        let handle =
            handle.context("that process is not the first of a run that this client started")?;

        let mut runs = lock(&self.runs);
        if let Some(earlier) = runs.get(id) {
            // The daemon before may have died in the middle of this.
            ensure!((earlier.supervisor, earlier.owner) == (supervisor, owner), "that id is taken");
        } else {
            let most = self.settings.runs_per_user;
            let has = runs.values().filter(|run| run.owner == owner).count();
            ensure!(
                has < most,
                "this user has {most} runs already, which is as many as the daemon allows"
            );
        }
        let users = self.cgroup.child(&format!("user-{owner}")).create()?;
        users.share_controllers();
        _ = users.set("pids.max", TASKS_PER_USER);
        let outer = users.child(&format!("{id}-{supervisor}")).create()?;
        outer.share_controllers();
        let inner = outer.child(INNER).create()?;
        let cgroup_id = inner.id()?;
        if runs.get(id).is_none_or(|live| live.cgroup_id != cgroup_id) {
            runs.insert(id.into(), Live::new(owner, supervisor, outer));
        }
        drop(runs);

        for file in DELEGATED.into_iter().filter(|file| inner.has(file)) {
            std::os::unix::fs::chown(inner.path.join(file), Some(owner), None)?;
        }
        if let Some(tables) = tables {
            let mut kernel = self.kernel()?;
            if kernel.reports(cgroup_id).is_none() {
                kernel.enrol(&inner, init, owner, tables)?;
            }
        }
        // A cgroup takes a number, which would be another's if the process had ended.
        let has_ended =
            poll(&mut [PollFd::new(&handle, PollFlags::IN)], Some(&Timespec::default()))?;
        ensure!(has_ended == 0, "the run's first process has ended");
        inner.set("cgroup.procs", init).map(|()| inner)
    }
}

impl Live {
    fn new(owner: u32, supervisor: u32, outer: Cgroup) -> Arc<Live> {
        Arc::new(Live {
            owner,
            supervisor,
            cgroup_id: outer.child(INNER).id().unwrap_or(0),
            finished: AtomicBool::new(false),
            outer,
            line: Mutex::default(),
            stirred: Condvar::new(),
        })
    }

    pub fn remove_if_over(&self) -> bool {
        if !self.finished.load(SeqCst) && process::is_alive(self.supervisor) {
            return false;
        }
        // Nothing may outlive its supervisor here, as a client that is not ours could have it.
        _ = self.outer.set("cgroup.kill", 1);
        _ = self.outer.child(INNER).remove();
        let is_gone = self.outer.remove().is_ok() || !self.outer.path.exists();
        if is_gone {
            self.attach();
        }
        is_gone
    }

    pub fn push(&self, message: Message) {
        let mut line = lock(&self.line);
        if line.queue.len() < MAX_QUEUED || !matches!(message, Message::Denial(..)) {
            line.queue.push_back(message);
            self.stirred.notify_all();
        }
    }

    pub fn is_behind(&self) -> bool {
        lock(&self.line).queue.len() > 2 * MAX_QUEUED
    }

    /// Ends the present attachment, and returns the number of the next.
    pub fn attach(&self) -> u64 {
        let mut line = lock(&self.line);
        line.attachments += 1;
        self.stirred.notify_all();
        line.attachments
    }

    pub fn detach(&self, attachment: u64) {
        let mut line = lock(&self.line);
        line.attachments += u64::from(line.attachments == attachment);
        self.stirred.notify_all();
    }

    /// Sends what is queued, for as long as `attachment` is the latest.
    pub fn feed(&self, attachment: u64, mut wire: Wire) -> std::io::Result<()> {
        loop {
            let idle = |line: &mut Line| line.attachments == attachment && line.queue.is_empty();
            let line = self.stirred.wait_while(lock(&self.line), idle).ok();
            let Some(mut line) = line.filter(|line| line.attachments == attachment) else {
                return Ok(());
            };
            let queue = std::mem::take(&mut line.queue);
            drop(line);
            queue.iter().try_for_each(|message| wire.tell(message))?;
            wire.flush()?;
        }
    }

    pub fn obeyed(&self, id: u64, outcome: Result<Obeyed, String>) {
        lock(&self.line).waiting.remove(&id).inspect(|waiter| _ = waiter.try_send(outcome));
    }

    /// `by` may give this order.
    pub fn order(&self, by: Visitor, order: &Order) -> Result<Obeyed> {
        let overrides = by.rank == crate::archive::Rank::Admin && by.uid != self.owner;
        match order {
            Order::Pause if overrides => self.outer.freeze(true)?,
            Order::Resume if by.rank == crate::archive::Rank::Admin => self.outer.freeze(false)?,
            Order::Resume | Order::Reload => {
                ensure!(!self.outer.is_asked_to_freeze(), "an administrator has paused it")
            }
            // So that it does nothing more while its supervisor is told why.
            Order::Kill => self.outer.freeze(true)?,
            _ => {}
        }
        let enforced = *order == Order::Kill || (*order == Order::Pause && overrides);
        let patience = if enforced { Duration::from_secs(5) } else { order.patience() };
        let outcome =
            order.reach(self.supervisor, |sent| self.deliver(by.uid, order, patience, sent));
        if *order == Order::Kill {
            _ = self.outer.set("cgroup.kill", 1);
        }
        let mut obeyed = match outcome {
            Err(error) if enforced => Obeyed {
                note: Some(format!("that is done, but is not in the run's record: {error:#}")),
                ..Obeyed::default()
            },
            outcome => outcome?,
        };
        if self.outer.is_asked_to_freeze() {
            obeyed.condition = Condition::Paused;
        }
        Ok(obeyed)
    }

    fn deliver(
        &self,
        by: u32,
        order: &Order,
        patience: Duration,
        sent: &dyn Fn(),
    ) -> Result<Obeyed> {
        let (waiter, outcome) = sync_channel(1);
        let mut line = lock(&self.line);
        line.orders += 1;
        let id = line.orders;
        line.waiting.insert(id, waiter);
        drop(line);
        self.push(Message::Order { id, by, order: order.clone() });
        sent();
        let outcome = outcome.recv_timeout(patience);
        let mut line = lock(&self.line);
        line.waiting.remove(&id);
        line.queue.retain(
            |message| !matches!(message, Message::Order { id: queued, .. } if *queued == id),
        );
        outcome.ok().context("its supervisor does not answer")?.map_err(|why| anyhow!(why))
    }
}
