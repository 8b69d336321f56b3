//! What this host can enforce, found by trying it.

use std::sync::Arc;

use agent_run_daemon::kernel;
use agent_run_policy::{Context, Key, Layers, Policy, Selection};
use agent_run_sandbox::{Command, Plan, Status};
use anyhow::{Context as _, Result, anyhow, bail};

use crate::decider::{Backing, Kind, NOT_ENFORCING};
use crate::link::Offer;

pub struct Finding {
    pub subject: &'static str,
    /// Whether no run can start without it.
    pub required: bool,
    /// What works, or why not and how to get it.
    pub result: Result<String>,
}

/// The caller has one thread.
pub fn examine(context: &Context) -> Vec<Finding> {
    let finding = |subject, required, result| Finding { subject, required, result };
    let landlock = agent_run_sandbox::landlock_abi();
    let datagrams = match agent_run_sandbox::confines_unix_sockets() {
        true => Ok("Landlock confines them".into()),
        false => {
            Err(anyhow!("refused under the broker; they need the eBPF decider, or Landlock ABI 9"))
        }
    };
    let broker = trial(Kind::Broker, context).map(|()| {
        "namespaces, mounts, seccomp and the broker work: a test access was denied".into()
    });
    let daemon = Offer::find().and_then(|offer| {
        offer.context(
            "none is running; install the package, and `systemctl enable --now agent-run.socket`",
        )
    });
    let loadable = if daemon.is_ok() { Ok(()) } else { kernel::check_host() };
    let ebpf = loadable.and_then(|()| trial(Kind::Ebpf, context));
    let daemon = daemon.map(|_| "it keeps the record, and gives runs their cgroups".into());
    vec![
        finding("landlock", true, landlock.map(|abi| format!("ABI {abi}"))),
        finding("broker", true, broker),
        finding(
            "ebpf",
            false,
            ebpf.map(|()| "the LSM programs work: a test access was denied".into()),
        ),
        finding("daemon", false, daemon),
        finding("unix datagram sockets", false, datagrams),
    ]
}

/// Runs a shell that succeeds only if it can read one file, and cannot read a denied one.
fn trial(kind: Kind, context: &Context) -> Result<()> {
    let flags = [
        (Key::Read, "/{usr,bin,lib,lib64,nix/store}"),
        (Key::Deny, "/proc/version"),
        (Key::ExecAllow, "*"),
    ];
    let selection = Selection {
        policies: vec!["credentials".into()],
        flags: flags.map(|(key, text)| (key, text.into())).into(),
        ..Selection::default()
    };
    let context = Context { workspace: "/usr".into(), cwd: "/usr".into(), ..context.clone() };
    let policy = Policy::compile(&Layers::load(&selection, &context)?, context)?;
    let command =
        ["/bin/sh", "-c", "exec 2>/dev/null; true </proc/uptime && ! true </proc/version"]
            .map(Into::into);

    let (policy, mut offer) = (Arc::new(policy), Offer::find()?);
    let (mut backing, _) = Backing::prepare(kind, &policy, offer.as_ref())?;
    let plan = Plan {
        review: None,
        policy: &policy,
        command: &command,
        user: None,
        uses_ebpf: kind == Kind::Ebpf,
        terminal: [false; 3],
        foreground: false,
        datagrams: &[],
    };
    let (sandbox, reports) = agent_run_sandbox::launch(&plan, backing.cage.handle.as_ref())?;
    backing.enrol(&sandbox, &policy, offer.as_mut().map(|it| &mut it.link))?;
    sandbox.build(Vec::new(), &[b"", b""])?;
    sandbox.built(&plan)?.context(NOT_ENFORCING)?;
    sandbox.send(&Command::Start);
    while reports.receive()?.is_some() {}
    match sandbox.control.receive()? {
        Some((Status::Exited(0), _)) => Ok(()),
        Some((Status::Failed(why), _)) => bail!(why),
        other => bail!("a test run ended with {:?}", other.map(|(status, _)| status)),
    }
}
