//! Who the run is, and what it may not do by privilege.

use std::ffi::CString;
use std::fs;
use std::io;
use std::path::PathBuf;

use anyhow::{Context, Result, anyhow, ensure};
use nix::unistd::{self, Gid, Pid, Uid};
use rustix::thread::{
    CapabilitySet, CapabilitySets, capabilities, remove_capability_from_bounding_set,
    set_capabilities, set_thread_groups, set_thread_res_gid, set_thread_res_uid,
};

/// Another user for root to start a run as.
#[derive(Clone, Debug)]
pub struct User {
    pub name: String,
    pub home: PathBuf,
    pub uid: Uid,
    gid: Gid,
    groups: Vec<Gid>,
}

impl User {
    pub fn find(name: &str) -> Result<User> {
        let found = match name.parse() {
            Ok(number) => unistd::User::from_uid(Uid::from_raw(number)),
            Err(_) => unistd::User::from_name(name),
        };
        let found = found?.with_context(|| format!("there is no user called `{name}`"))?;
        ensure!(
            Uid::effective().is_root(),
            "only root can start a run as another user; leave out `--user`"
        );
        let groups = unistd::getgrouplist(&CString::new(found.name.as_str())?, found.gid)?;
        Ok(User { name: found.name, home: found.dir, uid: found.uid, gid: found.gid, groups })
    }

    /// Runs `work` with this user's access to files, so that root reads nothing on their behalf.
    /// Other threads stay as they are.
    pub fn impersonate<T>(&self, work: impl FnOnce() -> T) -> Result<T> {
        let take_on = |groups: &[Gid], gid: Gid, uid: Uid| {
            use rustix::process::{Gid, Uid};
            let groups: Vec<_> = groups.iter().map(|it| Gid::from_raw(it.as_raw())).collect();
            set_thread_res_uid(None, Uid::ROOT, None)?;
            set_thread_groups(&groups)?;
            set_thread_res_gid(None, Gid::from_raw(gid.as_raw()), None)?;
            set_thread_res_uid(None, Uid::from_raw(uid.as_raw()), None)
        };
        let (groups, gid) = (unistd::getgroups()?, Gid::effective());
        take_on(&self.groups, self.gid, self.uid)?;
        let result = work();
        take_on(&groups, gid, Uid::from_raw(0))?;
        Ok(result)
    }
}

/// Every id keeps its number. Root can map them all, so that files show their real owners; anyone
/// else can map only their own.
pub fn map_ids(pid: Pid) -> io::Result<()> {
    let write = |name: &str, text: &str| fs::write(format!("/proc/{pid}/{name}"), text);
    if capabilities(None)?.effective.contains(CapabilitySet::SETUID | CapabilitySet::SETGID) {
        for name in ["uid_map", "gid_map"] {
            let ours = fs::read_to_string(format!("/proc/self/{name}"))?;
            let range = |line: &str| match line.split_whitespace().collect::<Vec<_>>()[..] {
                [first, _, count] => format!("{first} {first} {count}\n"),
                _ => String::new(),
            };
            write(name, &ours.lines().map(range).collect::<String>())?;
        }
        return Ok(());
    }
    map_only(&pid.to_string(), Uid::effective(), Gid::effective())
}

fn map_only(process: &str, uid: Uid, gid: Gid) -> io::Result<()> {
    fs::write(format!("/proc/{process}/setgroups"), "deny")?;
    fs::write(format!("/proc/{process}/uid_map"), format!("{uid} {uid} 1"))?;
    fs::write(format!("/proc/{process}/gid_map"), format!("{gid} {gid} 1"))
}

/// Lets this process use the user's own files whatever modes an agent has given them. It has one thread.
pub fn override_own_permissions() -> Result<()> {
    let (uid, gid) = (Uid::effective(), Gid::effective());
    if !uid.is_root() {
        nix::sched::unshare(nix::sched::CloneFlags::CLONE_NEWUSER)
            .context("cannot make a user namespace")?;
        map_only("self", uid, gid)?;
    }
    Ok(())
}

/// Becomes the run's user, with the capabilities that build walls and none that open files.
pub fn assume(user: Option<&User>) -> Result<()> {
    if let Some(user) = user {
        rustix::thread::set_keep_capabilities(true)?;
        unistd::setgroups(&user.groups)?;
        unistd::setresgid(user.gid, user.gid, user.gid)?;
        unistd::setresuid(user.uid, user.uid, user.uid)?;
    }
    let building = CapabilitySet::SYS_ADMIN
        | CapabilitySet::SYS_CHROOT
        | CapabilitySet::NET_ADMIN
        | CapabilitySet::NET_BIND_SERVICE
        | CapabilitySet::SETPCAP
        | CapabilitySet::SYS_PTRACE;
    hold(building, building).map_err(explain_refusal)
}

pub fn keep_only_ptrace() -> Result<()> {
    // With an empty bounding set, not even user 0 regains anything at exec.
    for bit in 0..u64::BITS {
        match remove_capability_from_bounding_set(CapabilitySet::from_bits_retain(1 << bit)) {
            // That is past the kernel's last.
            Err(rustix::io::Errno::INVAL) if bit > 0 => break,
            removed => removed?,
        }
    }
    Ok(hold(CapabilitySet::SYS_PTRACE, CapabilitySet::SYS_PTRACE)?)
}

pub fn drop_all() -> rustix::io::Result<()> {
    hold(CapabilitySet::empty(), CapabilitySet::empty())
}

/// Runs `work` on this thread with no more right to look into processes than the agent has.
pub fn without_ptrace<T>(work: impl FnOnce() -> rustix::io::Result<T>) -> rustix::io::Result<T> {
    hold(CapabilitySet::empty(), CapabilitySet::SYS_PTRACE)?;
    let result = work();
    hold(CapabilitySet::SYS_PTRACE, CapabilitySet::SYS_PTRACE)?;
    result
}

fn hold(effective: CapabilitySet, permitted: CapabilitySet) -> rustix::io::Result<()> {
    set_capabilities(
        None,
        CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() },
    )
}

pub fn apparmor_remedy() -> Option<&'static str> {
    let restricted =
        fs::read_to_string("/proc/sys/kernel/apparmor_restrict_unprivileged_userns").ok()?;
    (restricted.trim() == "1").then_some(
        "AppArmor restricts user namespaces here; as root, give agent-run an AppArmor profile with \
         the `userns` rule, or run `sysctl kernel.apparmor_restrict_unprivileged_userns=0`",
    )
}

/// AppArmor lets the namespace be made, and then refuses the first use of a capability in it.
pub fn explain_refusal(errno: rustix::io::Errno) -> anyhow::Error {
    let remedy = apparmor_remedy()
        .unwrap_or("a security module withholds its capabilities; see the system log");
    anyhow!("cannot use the run's user namespace: {errno}: {remedy}")
}
