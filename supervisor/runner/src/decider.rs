//! What a run gets from the host besides its walls: a cgroup, and what judges its reads.

use std::sync::Mutex;

use agent_run_daemon::cgroup::Cgroup;
use agent_run_daemon::kernel::{self, Kernel, Reports, Tables};
use agent_run_daemon::protocol::{Message, Request};
use agent_run_policy::{Policy, lock};
use agent_run_sandbox::Sandbox;
use anyhow::{Context, Result, bail};

use crate::cage::Cage;
use crate::link::{Link, Offer};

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
        self.given(Offer::find().ok().flatten().as_ref())
    }

    pub(crate) fn given(self, offer: Option<&Offer>) -> Kind {
        let works =
            || offer.map_or_else(|| kernel::check_host().is_ok(), |it| it.no_ebpf.is_none());
        match self {
            Choice::Only(kind) => kind,
            Choice::Auto if works() => Kind::Ebpf,
            Choice::Auto => Kind::Broker,
        }
    }
}

/// The eBPF decider cannot be had, where the broker may do.
#[derive(Debug, thiserror::Error)]
#[error("cannot use the eBPF decider (`--decider broker` needs nothing)")]
pub struct NoEbpf;

pub struct Backing {
    pub id: String,
    pub kind: Kind,
    pub cage: Cage,
    pub has_daemon: bool,
    /// Only if we have loaded the programs ourselves.
    kernel: Option<Mutex<Kernel>>,
}

impl Backing {
    pub fn prepare(
        kind: Kind,
        policy: &Policy,
        offer: Option<&Offer>,
    ) -> Result<(Backing, Option<Reports>)> {
        let (mut backing, mut reports) = (
            Backing {
                id: random_id::<6>()?,
                kind,
                cage: Cage::default(),
                has_daemon: offer.is_some(),
                kernel: None,
            },
            None,
        );
        match offer {
            Some(Offer { no_ebpf: Some(why), .. }) if kind == Kind::Ebpf => {
                return Err(anyhow::anyhow!("{why}").context(NoEbpf));
            }
            Some(_) => return Ok((backing, None)),
            None if kind == Kind::Ebpf => {
                let loaded = Kernel::for_one(policy).context(NoEbpf)?;
                (backing.kernel, reports) = (Some(loaded.0.into()), Some(loaded.1));
            }
            None => {}
        }
        let cage = Cage::make(&policy.limits, kind == Kind::Ebpf);
        backing.cage = if kind == Kind::Ebpf { cage.context(NoEbpf)? } else { cage? };
        Ok((backing, reports))
    }

    /// Before the run's PID 1 has started anything.
    pub fn enrol(
        &mut self,
        sandbox: &Sandbox,
        policy: &Policy,
        link: Option<&mut Link>,
    ) -> Result<()> {
        let init = sandbox.pid.as_raw() as u32;
        let tables = (self.kind == Kind::Ebpf).then(|| Tables::new(policy, 0));
        if let Some(link) = link {
            let enrolled = link.ask(&Request::Enrol { run: self.id.clone(), init, tables });
            match if self.kind == Kind::Ebpf { enrolled.context(NoEbpf)? } else { enrolled? } {
                Some(Message::Enrolled(path)) => self.cage.cgroup = Some(Cgroup::at(path)),
                _ => bail!("the daemon gave the run no cgroup"),
            }
        } else if let (Some(kernel), Some(cgroup), Some(tables)) =
            (&self.kernel, &self.cage.cgroup, tables)
        {
            lock(kernel).enrol(cgroup, init, 0, &tables)?;
        }
        self.cage.limit(&Default::default(), &policy.limits)
    }

    pub fn reload(&self, policy: &Policy, generation: u32) -> Result<()> {
        let tables = || Tables::new(policy, generation);
        match (&self.kernel, &self.cage.cgroup) {
            _ if self.kind == Kind::Broker => Ok(()),
            (Some(kernel), Some(cgroup)) => lock(kernel).reload(cgroup.id()?, &tables()),
            _ => Link::default()
                .ask(&Request::Reload { run: self.id.clone(), tables: tables() })
                .map(drop),
        }
    }

    /// How many reports our own programs have made.
    pub fn reports(&self) -> Option<u64> {
        lock(self.kernel.as_ref()?).reports(self.cage.cgroup.as_ref()?.id().ok()?)
    }

    /// Once no process of the run is left.
    pub fn dismantle(&self) {
        self.cage.remove();
        self.kernel.iter().for_each(|kernel| lock(kernel).unload());
    }
}

impl Drop for Backing {
    fn drop(&mut self) {
        self.dismantle();
    }
}

pub fn random_id<const BYTES: usize>() -> Result<String> {
    let mut random = [0; BYTES];
    rustix::rand::getrandom(&mut random, rustix::rand::GetRandomFlags::empty())?;
    Ok(hex::encode(random))
}
