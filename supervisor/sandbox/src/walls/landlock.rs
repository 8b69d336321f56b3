//! Landlock, in two layers: the ceiling on the whole run, and a narrower one on the command.

use std::os::fd::AsFd;
use std::path::Path;

use agent_run_policy::view::{Node, View};
use anyhow::{Context, Result, ensure};
use landlock::{
    ABI, Access, AccessFs, BitFlags, CompatLevel, Compatible, PathBeneath, PathFd, Ruleset,
    RulesetAttr, RulesetCreated, RulesetCreatedAttr, RulesetStatus, Scope,
};
use rustix::fs::{FileType, OFlags};

use crate::sys;

/// The kernel's Landlock ABI, if it is one that a run can be built on.
pub fn landlock_abi() -> Result<i64> {
    let version = sys::file::landlock_version().context(
        "Landlock is not available; boot Linux 5.19 or later with `landlock` in its `lsm=` list",
    )?;
    // Under ABI 1, no file can move to another directory.
    ensure!(version >= 2, "this kernel's Landlock is too old; use Linux 5.19 or later");
    Ok(version)
}

fn abi() -> Result<ABI> {
    Ok(ABI::from(landlock_abi()? as i32))
}

/// Whether Landlock keeps the command from Unix sockets that were made outside the run.
pub fn confines_unix_sockets() -> bool {
    abi().is_ok_and(|abi| AccessFs::from_all(abi).contains(AccessFs::ResolveUnix))
}

/// Holds the broker, and all that descends from it, to the granted trees.
pub fn confine_run(view: &View) -> Result<()> {
    let abi = abi()?;
    // The broker reaches granted sockets, and a device that is granted may be used.
    let all = AccessFs::from_all(abi) & !(AccessFs::ResolveUnix | AccessFs::IoctlDev);
    let (read, on_file) = (AccessFs::from_read(abi), AccessFs::from_file(abi));
    let level = |writable| if writable { all } else { read };
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(all)?
        .create()?;

    allow(&mut ruleset, Path::new("/"), AccessFs::ReadDir.into())?;
    allow(&mut ruleset, Path::new(agent_run_policy::inside::DIRECTORY), read)?;
    for (path, node) in &view.nodes {
        let access = match *node {
            Node::Host { writable, directory: true } => level(writable),
            Node::Host { writable, directory: false } | Node::Device { writable } => {
                level(writable) & on_file
            }
            Node::Authorities(_) => read & on_file,
            Node::Empty { writable: true } | Node::Cache { .. } | Node::Proc | Node::Terminals => {
                all
            }
            Node::Empty { writable: false }
            | Node::Directory
            | Node::Link { .. }
            | Node::Seed { .. }
            | Node::OwnProgram
            | Node::Text { .. } => continue,
        };
        allow(&mut ruleset, path, access)?;
    }
    // What is mounted there later has no rule of its own.
    for (directory, writable) in view.mirrored_directories() {
        allow(&mut ruleset, directory, level(writable))?;
    }
    // `/dev/stdout` reopens the file that the user redirected to, wherever that is.
    for stream in [rustix::stdio::stdin(), rustix::stdio::stdout(), rustix::stdio::stderr()] {
        let kind = FileType::from_raw_mode(rustix::fs::fstat(stream)?.st_mode);
        ensure!(
            kind != FileType::Directory,
            "a standard stream is a directory, which would lead out of the run"
        );
        let writes = rustix::fs::fcntl_getfl(stream)?.intersects(OFlags::WRONLY | OFlags::RDWR);
        let access = if writes {
            (AccessFs::WriteFile | AccessFs::Truncate) & all
        } else {
            AccessFs::ReadFile.into()
        };
        // Pipes and sockets take no rule, and need none.
        _ = (&mut ruleset).add_rule(PathBeneath::new(stream.as_fd(), access));
    }
    enforce(ruleset)
}

/// The broker makes every change to a file, so the command itself needs to make none. This layer
/// also puts the broker beyond its `ptrace`, and beyond its signals where the kernel can.
pub fn confine_command() -> Result<()> {
    let changes = AccessFs::from_write(abi()?) & !AccessFs::IoctlDev;
    let mut ruleset = Ruleset::default()
        .set_compatibility(CompatLevel::HardRequirement)
        .handle_access(changes)?;
    let scopes = Scope::from_all(abi()?) & Scope::Signal;
    if !scopes.is_empty() {
        ruleset = ruleset.scope(scopes)?;
    }
    let mut ruleset = ruleset.create()?;
    // A terminal becomes a process's own only if that process opens it.
    for terminals in ["/dev/pts", "/dev/tty"] {
        allow(&mut ruleset, Path::new(terminals), AccessFs::WriteFile.into())?;
    }
    enforce(ruleset)
}

fn allow(ruleset: &mut RulesetCreated, path: &Path, access: BitFlags<AccessFs>) -> Result<()> {
    let rule = PathBeneath::new(PathFd::new(path)?, access);
    ruleset
        .add_rule(rule)
        .with_context(|| format!("cannot add a Landlock rule for {}", path.display()))?;
    Ok(())
}

fn enforce(ruleset: RulesetCreated) -> Result<()> {
    let status = ruleset.restrict_self().context("cannot enforce Landlock")?;
    ensure!(
        status.ruleset == RulesetStatus::FullyEnforced,
        "Landlock enforced its rules only in part"
    );
    Ok(())
}
