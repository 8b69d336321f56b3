//! `limits.time`, `memory`, `cpus` and `processes`: what the run as a whole may take.

use crate::quota::{count, duration, size};
use crate::{Judgement, Origin};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Bounded {
    /// In seconds.
    Time,
    /// In bytes.
    Memory,
    /// In thousandths of a core.
    Cpus,
    /// Threads count too.
    Processes,
}

impl Bounded {
    pub const ALL: [Bounded; 4] =
        [Bounded::Time, Bounded::Memory, Bounded::Cpus, Bounded::Processes];

    pub fn key(self) -> &'static str {
        match self {
            Bounded::Time => "limits.time",
            Bounded::Memory => "limits.memory",
            Bounded::Cpus => "limits.cpus",
            Bounded::Processes => "limits.processes",
        }
    }

    /// What a value must be, and an example.
    pub(crate) fn syntax(self) -> (&'static str, &'static str) {
        match self {
            Bounded::Time => ("a number of s, m, h or d", "time = \"30m\""),
            Bounded::Memory => ("a size of at least 8MiB", "memory = \"4GiB\""),
            Bounded::Cpus => ("a number of cores, from 0.01", "cpus = 1.5"),
            Bounded::Processes => ("a whole number from 1 to 4,000,000", "processes = 512"),
        }
    }
}

#[derive(Clone, Debug)]
pub struct Limit {
    pub kind: Bounded,
    pub amount: u64,
    pub origin: Origin,
    written: String,
}

impl Limit {
    pub(crate) fn parse(kind: Bounded, text: &str, origin: Origin) -> Option<Limit> {
        let amount = match kind {
            Bounded::Time => {
                duration(text).map(|it| it.as_secs()).filter(|it| (1..1 << 32).contains(it))
            }
            Bounded::Memory => size(text).filter(|bytes| *bytes >= 8 << 20),
            Bounded::Cpus => {
                let cores = text.trim().parse::<f64>().ok().filter(|it| (0.01..1e5).contains(it));
                cores.map(|it| (it * 1000.0).round() as u64)
            }
            Bounded::Processes => count(text).filter(|it| (1..=4_000_000).contains(it)),
        }?;
        Some(Limit { kind, amount, origin, written: text.trim().into() })
    }

    pub fn reached(&self) -> Judgement {
        let reason = format!("{} \"{}\" is reached", self.kind.key(), self.written);
        Judgement::firmly(&self.origin, reason)
    }
}

#[derive(Clone, Debug, Default)]
pub struct Limits([Option<Limit>; 4]);

impl Limits {
    pub fn get(&self, kind: Bounded) -> Option<&Limit> {
        self.0[kind as usize].as_ref()
    }

    pub fn amount(&self, kind: Bounded) -> Option<u64> {
        self.get(kind).map(|limit| limit.amount)
    }

    /// The first limit that only a cgroup can enforce.
    pub fn needing_cgroup(&self) -> Option<&Limit> {
        self.0.iter().flatten().find(|limit| limit.kind != Bounded::Time)
    }

    pub(crate) fn set(&mut self, limit: Limit) {
        let kind = limit.kind as usize;
        self.0[kind] = Some(limit);
    }

    pub(crate) fn merge(&mut self, child: Limits) {
        child.0.into_iter().flatten().for_each(|limit| self.set(limit));
    }

    /// The lower of each.
    pub(crate) fn within(&self, ceiling: &Limits) -> Limits {
        Limits(Bounded::ALL.map(|kind| {
            let both = self.get(kind).into_iter().chain(ceiling.get(kind));
            both.min_by_key(|limit| limit.amount).cloned()
        }))
    }
}
