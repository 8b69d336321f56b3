//! The command's process, from its fork until its exec.

use std::ffi::OsString;
use std::io::{ErrorKind, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process;

use agent_run_policy::files::PROBE;
use agent_run_policy::printable;
use anyhow::{Context, Result, anyhow, bail};
use nix::sys::signal::SigSet;
use nix::unistd::Pid;
use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::process::DumpableBehavior;

use crate::launch::Traps;
use crate::walls::{identity, landlock, terminal::Terminal};
use crate::{Channel, Plan, Status, sys};

const TRAP_ALL: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trap-all.bpf"));
const TRAP_READS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/trap-reads.bpf"));
const PASS_READS: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/pass-reads.bpf"));

/// What the command gets besides what the policy says.
pub struct Inheritance {
    /// The signals that `agent-run` was started with blocked.
    pub signal_mask: SigSet,
    /// What the secrets change in its environment.
    pub variables: Vec<(OsString, OsString)>,
}

pub struct Prepared {
    pub pid: Pid,
    /// `None` if the eBPF programs turned out not to enforce.
    pub listener: Option<OwnedFd>,
}

/// Forks the command's process and confines it. Its exec then waits for the broker.
pub fn prepare(
    plan: &Plan,
    terminal: Option<&Terminal>,
    inheritance: Inheritance,
) -> Result<Prepared> {
    let (ours, theirs) = Channel::<(), Status>::pair()?;
    let pid = sys::process::fork(move || {
        let (status, listener) = match confine(plan, terminal) {
            Ok(Some(listener)) => (Status::Built, Some(listener)),
            Ok(None) => (Status::NotEnforced, None),
            Err(error) => (Status::Failed(format!("{error:#}")), None),
        };
        let sent = theirs.send(&status, listener.as_ref().map(AsFd::as_fd).as_slice());
        if listener.is_some() && sent.is_ok() { exec(plan, inheritance) } else { 125 }
    })?;
    match ours.receive()? {
        Some((Status::Failed(why), _)) => Err(anyhow!(why)),
        Some((_, mut fds)) => Ok(Prepared { pid, listener: fds.pop() }),
        None => bail!("the command's process ended before it was confined"),
    }
}

fn confine(plan: &Plan, terminal: Option<&Terminal>) -> Result<Option<OwnedFd>> {
    // A group of its own, beneath PID 1's, is one that a terminal can stop.
    rustix::process::setpgid(None, None)?;
    if let Some(terminal) = terminal.filter(|_| plan.foreground) {
        terminal.give_to(Pid::this())?;
    }
    rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable)?;
    identity::drop_all().context("cannot drop capabilities")?;
    landlock::confine_command()?;
    // An LSM program can attach and yet never be called, so only a denial counts as proof.
    if plan.uses_ebpf {
        let open = |path| rustix::fs::open(path, OFlags::RDONLY, Mode::empty()).err();
        if (open(PROBE), open("/proc/self/limits")) != (Some(Errno::ACCESS), None) {
            return Ok(None);
        }
    }
    let filter = match plan.traps() {
        Traps::All => TRAP_ALL,
        Traps::Reads => TRAP_READS,
        Traps::Changes => PASS_READS,
    };
    let listener = sys::seccomp::install(filter)
        .context("cannot install the seccomp filter, which needs Linux 5.19 or later")?;
    Ok(Some(listener))
}

/// Returns a shell's status for a command that could not be run.
fn exec(plan: &Plan, Inheritance { signal_mask, variables }: Inheritance) -> i32 {
    let Some((program, args)) = plan.command.split_first() else { return 125 };
    _ = signal_mask.thread_set_mask();
    let error = process::Command::new(program)
        .args(args)
        .env_clear()
        .envs(&plan.policy.env)
        .envs(variables)
        .exec();
    let (status, why) = match error.kind() {
        ErrorKind::NotFound => (127, "command not found".into()),
        kind => (126, kind.to_string()),
    };
    _ = writeln!(std::io::stderr(), "agent-run: {}: {why}", printable(program.as_encoded_bytes()));
    status
}
