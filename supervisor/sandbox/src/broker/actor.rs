//! Naming the process behind a call, for the record.

use std::collections::HashSet;
use std::sync::Mutex;

use nix::unistd::Pid;

use super::caller::{Caller, Status};
use super::lock;
use crate::Actor;

/// Past this many processes, those that have ended are forgotten.
const MAX_KNOWN: usize = 1 << 16;
const MAX_FORKS: usize = 64;

#[derive(Default)]
pub struct Actors {
    /// Calls come in bursts from one thread, and to name it takes two reads of `/proc`.
    latest: Mutex<Option<(Pid, Actor)>>,
    /// The processes that have run a program, as opposed to being a fork of one that has.
    known: Mutex<HashSet<u32>>,
}

impl Caller<'_> {
    pub fn actor(&self) -> Actor {
        let mut latest = lock(&self.broker.actors.latest);
        match &*latest {
            Some((thread, actor)) if *thread == self.thread => actor.clone(),
            _ => latest.insert((self.thread, self.name(self.status().ok().as_ref()))).1.clone(),
        }
    }

    /// The same for an exec, with its parent. The process's name is about to change.
    pub fn heir(&self) -> Actor {
        lock(&self.broker.actors.latest).take();
        let status = self.status().ok();
        let actor = self.name(status.as_ref());
        let parent = |status: Option<Status>| {
            Some(status?.number("PPid", 10).ok()? as u32).filter(|it| *it > 1)
        };
        let status_of = |pid: u32| Status::of(self.broker, Pid::from_raw(pid as i32)).ok();
        let mut known = lock(&self.broker.actors.known);
        if known.len() == MAX_KNOWN {
            known.retain(|pid| status_of(*pid).is_some());
        }
        known.insert(actor.pid);
        let mut ancestor = parent(status);
        for _ in 0..MAX_FORKS {
            let Some(fork) = ancestor.filter(|pid| !known.contains(pid)) else { break };
            ancestor = parent(status_of(fork));
        }
        Actor { parent: ancestor, ..actor }
    }

    fn name(&self, status: Option<&Status>) -> Actor {
        let process = status.and_then(|it| it.number("Tgid", 10).ok());
        let process = process.map_or(self.thread, |pid| Pid::from_raw(pid as i32));
        let mut program = self.broker.read_proc(process, "comm").unwrap_or_default();
        program.pop();
        Actor { pid: process.as_raw() as u32, program, parent: None }
    }
}
