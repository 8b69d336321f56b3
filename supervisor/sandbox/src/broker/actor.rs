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
    /// The processes that have run a program, as opposed to being a fork of one that has.
    known: Mutex<HashSet<u32>>,
}

impl Caller<'_> {
    pub fn actor(&self) -> Actor {
        self.name(self.status().ok().as_ref())
    }

    /// The actor of an exec, with its parent.
    pub fn heir(&self) -> Actor {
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
        // The status has the thread's own name, with escapes.
        let is_plain =
            |name: &&str| process == self.thread && name.is_ascii() && !name.contains('\\');
        let program = status.and_then(|it| it.text("Name")).filter(is_plain).map(Into::into);
        let program = program.unwrap_or_else(|| {
            let mut line = self.broker.read_proc(process, "comm").unwrap_or_default();
            line.pop();
            line
        });
        Actor { pid: process.as_raw() as u32, program, parent: None }
    }
}
