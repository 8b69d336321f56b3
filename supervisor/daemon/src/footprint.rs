//! What a run has on the host: a cgroup by which the programs know it, and pins that keep them
//! attached even if the supervisor is killed. A later launch removes what such a one leaves.
//!
//! The pins could go with the run's own mount namespace, but then one of its processes might be the
//! last to let go of them. On Linux 6.1 that deadlocks with the PID 1 that waits for it.

use std::fs::{self, File};
use std::io::ErrorKind;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::{MetadataExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use aya::programs::links::{FdLink, PinnedLink};
use rustix::mount::MountFlags;

const PREFIX: &str = "agent-run-";
const PINS: &str = "/sys/fs/bpf";
const BPF_FS_MAGIC: i64 = 0xcafe_4a11;
/// Among a run's pins, a symlink to its cgroup.
const CGROUP: &str = "cgroup";

pub struct Footprint {
    pins: PathBuf,
    cgroup: File,
    links: Vec<PinnedLink>,
}

impl Footprint {
    pub fn create() -> Result<Footprint> {
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
        let root = roots.find(|root| root.join("cgroup.controllers").exists());
        let root =
            root.context("cgroup v2 is not mounted; run `mount -t cgroup2 none /sys/fs/cgroup`")?;
        if rustix::fs::statfs(PINS)?.f_type != BPF_FS_MAGIC {
            rustix::mount::mount("bpf", PINS, "bpf", MountFlags::empty(), c"mode=700")
                .with_context(|| format!("cannot mount {PINS}"))?;
        }
        sweep();

        // Beneath our own, so that whatever limits us limits the run.
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let name = format!("{PREFIX}{}", std::process::id());
        let (pins, path) = (Path::new(PINS).join(&name), root.join(own).join(name));
        fs::create_dir(&pins)
            .and_then(|()| symlink(&path, pins.join(CGROUP)))
            .with_context(|| format!("cannot make {}", pins.display()))?;
        let cgroup = fs::create_dir(&path).and_then(|()| File::open(&path));
        Ok(Footprint {
            cgroup: cgroup.with_context(|| format!("cannot make the cgroup {}", path.display()))?,
            pins,
            links: Vec::new(),
        })
    }

    pub fn pin(&mut self, name: &str, link: FdLink) -> Result<()> {
        self.links.push(link.pin(self.pins.join(name)).context("cannot pin the eBPF programs")?);
        Ok(())
    }

    pub fn cgroup(&self) -> BorrowedFd<'_> {
        self.cgroup.as_fd()
    }

    pub fn cgroup_id(&self) -> Result<u64> {
        Ok(self.cgroup.metadata()?.ino())
    }
}

impl Drop for Footprint {
    fn drop(&mut self) {
        remove(&self.pins);
    }
}

fn sweep() {
    for entry in fs::read_dir(PINS).into_iter().flatten().flatten() {
        let owner = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if owner.is_some_and(|pid| {
            pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists()
        }) {
            remove(&entry.path());
        }
    }
}

/// A cgroup that still has a process cannot be removed, and then its programs stay too.
fn remove(pins: &Path) {
    if fs::read_link(pins.join(CGROUP))
        .and_then(fs::remove_dir)
        .err()
        .is_none_or(|it| it.kind() == ErrorKind::NotFound)
    {
        _ = fs::remove_dir_all(pins);
    }
}
