//! A run's cgroup, where it has one: its limits, and its freezer.

use std::fs::File;
use std::os::unix::fs::MetadataExt;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use agent_run_daemon::cgroup::{Cgroup, OWN_PREFIX};
use agent_run_policy::limits::{Bounded, Limit, Limits};
use anyhow::{Context, Result, ensure};

/// PID 1's threads are in the cgroup too, and are not the agent's to answer for.
const BROKER_THREADS: u64 = 8;
const CPU_PERIOD: u64 = 100_000;

const REMEDY: &str = "install the daemon, or start agent-run from a systemd user session";

#[derive(Default)]
pub struct Cage {
    pub cgroup: Option<Cgroup>,
    /// Set if we made it, and so must remove it.
    pub handle: Option<File>,
}

impl Cage {
    /// For a run that no daemon keeps. It is beneath our own cgroup, so that whatever limits us
    /// limits the run.
    pub fn make(limits: &Limits, for_ebpf: bool) -> Result<Cage> {
        match limits.needing_cgroup() {
            Some(limit) => with_controllers()
                .and_then(Cage::beneath)
                .map_err(|error| unenforceable(limit, &error)),
            None if for_ebpf => Cage::beneath(Cgroup::own()?),
            // Only for its freezer, so only where a user's own cgroups are there for the making.
            None => {
                let uid = rustix::process::geteuid();
                let is_ours =
                    |own: &Cgroup| own.path.metadata().is_ok_and(|it| it.uid() == uid.as_raw());
                let own = (!uid.is_root()).then(|| Cgroup::own().ok().filter(is_ours));
                Ok(own.flatten().and_then(|own| Cage::beneath(own).ok()).unwrap_or_default())
            }
        }
    }

    fn beneath(parent: Cgroup) -> Result<Cage> {
        parent.children().iter().filter(|it| it.is_abandoned()).for_each(|it| _ = it.remove());
        let cgroup = parent.child(&format!("{OWN_PREFIX}{}", std::process::id())).create()?;
        Ok(Cage { handle: Some(cgroup.open(".")?), cgroup: Some(cgroup) })
    }

    /// Fails, with nothing changed, unless all of `limits` can be enforced.
    pub fn check(&self, limits: &Limits) -> Result<()> {
        for (kind, file) in FILES {
            let Some(limit) = limits.get(kind) else { continue };
            if !self.cgroup.as_ref().is_some_and(|cgroup| cgroup.has(file)) {
                let controller = file.trim_end_matches(".max");
                let why = anyhow::anyhow!("the run has no cgroup with the {controller} controller");
                return Err(unenforceable(limit, &why));
            }
        }
        Ok(())
    }

    /// Goes from the limits `before` to `limits`.
    pub fn limit(&self, before: &Limits, limits: &Limits) -> Result<()> {
        self.check(limits)?;
        let Some(cgroup) = &self.cgroup else { return Ok(()) };
        for (kind, file) in
            FILES.into_iter().filter(|(it, _)| limits.amount(*it) != before.amount(*it))
        {
            let amount = limits.amount(kind);
            let value = amount.map_or("max".into(), |amount| match kind {
                Bounded::Cpus => format!("{} {CPU_PERIOD}", amount * CPU_PERIOD / 1000),
                Bounded::Processes => (amount + BROKER_THREADS).to_string(),
                _ => amount.to_string(),
            });
            if kind == Bounded::Memory {
                // The whole run ends, and does not thrash first.
                cgroup.set("memory.oom.group", u8::from(amount.is_some()))?;
                if cgroup.has("memory.swap.max") {
                    cgroup.set("memory.swap.max", amount.map_or("max", |_| "0"))?;
                }
            }
            cgroup.set(file, value)?;
        }
        Ok(())
    }

    /// The limit that the kernel has had to enforce, if any.
    pub fn reached<'a>(&self, limits: &'a Limits) -> Option<&'a Limit> {
        let cgroup = self.cgroup.as_ref()?;
        let reached = |kind, file, key| limits.get(kind).filter(|_| cgroup.counter(file, key) > 0);
        reached(Bounded::Memory, "memory.events", "oom")
            .or_else(|| reached(Bounded::Processes, "pids.events", "max"))
    }

    /// A file that has urgent news when a fork has been refused, until it is read.
    pub fn refused_forks(&self) -> Option<File> {
        self.cgroup.as_ref()?.open("pids.events").ok()
    }

    pub fn is_frozen(&self) -> bool {
        // An administrator freezes the one around it.
        let both = self.cgroup.iter().flat_map(|cgroup| [cgroup.clone(), cgroup.child("..")]);
        both.into_iter().any(|it| it.is_asked_to_freeze())
    }

    pub fn remove(&self) {
        self.handle.as_ref().and(self.cgroup.as_ref()).inspect(|cgroup| _ = cgroup.remove());
    }
}

const FILES: [(Bounded, &str); 3] =
    [(Bounded::Memory, "memory.max"), (Bounded::Cpus, "cpu.max"), (Bounded::Processes, "pids.max")];

fn unenforceable(limit: &Limit, why: &anyhow::Error) -> anyhow::Error {
    anyhow::anyhow!(
        "{}: `{}` cannot be enforced: {why:#}; {REMEDY}",
        limit.origin,
        limit.kind.key()
    )
}

/// A cgroup whose children get controllers. It can then have no process itself, unless it is the root.
fn with_controllers() -> Result<Cgroup> {
    let own = Cgroup::own()?;
    if !own.get("cgroup.subtree_control").trim().is_empty() && rustix::process::geteuid().is_root()
    {
        return Ok(own);
    }
    let own = enter_scope(&own)?;
    own.child("supervisor").create()?.set("cgroup.procs", 0)?;
    own.share_controllers();
    Ok(own)
}

/// Has systemd put this process in a cgroup of its own, and leave that to us.
fn enter_scope(present: &Cgroup) -> Result<Cgroup> {
    let manager = if rustix::process::geteuid().is_root() { "--system" } else { "--user" };
    let pid = std::process::id();
    let call = format!(
        "{manager} call org.freedesktop.systemd1 /org/freedesktop/systemd1 org.freedesktop.systemd1.Manager \
         StartTransientUnit ssa(sv)a(sa(sv)) agent-run-{pid}.scope fail \
         4 PIDs au 1 {pid} Delegate b true CollectMode s inactive-or-failed Description s agent-run 0"
    );
    let mut busctl = Command::new("busctl");
    // Nothing of the workspace's may stand in for it.
    busctl
        .env("PATH", "/usr/bin:/bin:/run/current-system/sw/bin")
        .args(call.split(' '))
        .stdin(Stdio::null());
    let output = busctl.output().context("there is no systemd to ask for a cgroup")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "systemd gives no cgroup: {}", said.trim());
    let asked = Instant::now();
    loop {
        let own = Cgroup::own()?;
        if own.path != present.path {
            return Ok(own);
        }
        ensure!(
            asked.elapsed() < Duration::from_secs(20),
            "systemd has not moved us to the new cgroup"
        );
        std::thread::sleep(Duration::from_millis(1));
    }
}
