//! What this host can enforce, found by trying it.

use agent_run_policy::{Context, Key, Layers, Policy, Selection};
use agent_run_sandbox::{Command, Plan, Status};
use anyhow::{Context as _, Result, anyhow, bail};

use crate::decider::{Choice, Decider, Kind, NOT_ENFORCING};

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
    let ebpf = agent_run_daemon::check_host().and_then(|()| trial(Kind::Ebpf, context));
    vec![
        finding("landlock", true, landlock.map(|abi| format!("ABI {abi}"))),
        finding("broker", true, broker),
        finding(
            "ebpf",
            false,
            ebpf.map(|()| "the LSM programs work: a test access was denied".into()),
        ),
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
        project: false,
        flags: flags.map(|(key, text)| (key, text.into())).into(),
    };
    let context = Context { workspace: "/usr".into(), cwd: "/usr".into(), ..context.clone() };
    let policy = Policy::compile(&Layers::load(&selection, &context)?, context)?;
    let command =
        ["/bin/sh", "-c", "exec 2>/dev/null; true </proc/uptime && ! true </proc/version"]
            .map(Into::into);

    let decider = Decider::choose(Choice::Only(kind), &policy)?;
    let plan = Plan {
        policy: &policy,
        command: &command,
        user: None,
        decider: decider.for_sandbox(),
        terminal: [false; 3],
        foreground: false,
        datagrams: &[],
    };
    let (sandbox, reports) = agent_run_sandbox::launch(&plan)?;
    decider.enrol(&sandbox, &policy)?;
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
