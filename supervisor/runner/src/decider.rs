//! Choosing what judges a run's reads.

use agent_run_daemon::{Enforcer, Events};
use agent_run_policy::Policy;
use agent_run_sandbox::Sandbox;
use anyhow::{Context, Result};

pub const NOT_ENFORCING: &str = "the eBPF programs attached, but did not deny a test access; \
    boot with `bpf` in the kernel's `lsm=` list, or use `--decider broker`";

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Choice {
    Auto,
    Only(Kind),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Ebpf,
    Broker,
}

impl Kind {
    pub fn name(self) -> &'static str {
        match self {
            Kind::Ebpf => "ebpf",
            Kind::Broker => "broker",
        }
    }
}

impl Choice {
    /// The decider that a run would try first.
    pub fn expected(self) -> Kind {
        match self {
            Choice::Only(kind) => kind,
            Choice::Auto => agent_run_daemon::check_host().map_or(Kind::Broker, |()| Kind::Ebpf),
        }
    }
}

pub enum Decider {
    Broker,
    Ebpf(Box<Enforcer>, Option<Box<Events>>),
}

impl Decider {
    pub fn choose(choice: Choice, policy: &Policy) -> Result<Decider> {
        if choice.expected() == Kind::Broker {
            return Ok(Decider::Broker);
        }
        let tables = &policy.files.automaton;
        match Enforcer::load(&tables.cells, &tables.matches) {
            Ok((enforcer, events)) => Ok(Decider::Ebpf(enforcer.into(), Some(events.into()))),
            Err(error) if choice == Choice::Auto => {
                log::info!("using the broker: {error:#}");
                Ok(Decider::Broker)
            }
            Err(error) => {
                Err(error).context("cannot use the eBPF decider (`--decider broker` needs nothing)")
            }
        }
    }

    pub fn kind(&self) -> Kind {
        if matches!(self, Decider::Broker) { Kind::Broker } else { Kind::Ebpf }
    }

    pub fn for_sandbox(&self) -> agent_run_sandbox::Decider<'_> {
        match self {
            Decider::Broker => agent_run_sandbox::Decider::Broker,
            Decider::Ebpf(enforcer, _) => {
                agent_run_sandbox::Decider::Ebpf { cgroup: enforcer.cgroup() }
            }
        }
    }

    pub fn enrol(&self, sandbox: &Sandbox, policy: &Policy) -> Result<()> {
        let Decider::Ebpf(enforcer, _) = self else { return Ok(()) };
        enforcer.enrol(
            sandbox.pid.as_raw() as u32,
            policy.files.automaton.start,
            policy.audits(),
            !policy.exec.needs_broker(),
        )
    }

    pub fn take_events(&mut self) -> Option<Events> {
        let Decider::Ebpf(_, events) = self else { return None };
        events.take().map(|events| *events)
    }
}
