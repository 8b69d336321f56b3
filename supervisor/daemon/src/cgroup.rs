//! The cgroup by which the programs know a run's processes.

use std::fs::{self, File};
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

const PREFIX: &str = "agent-run-";

pub struct Cgroup {
    path: PathBuf,
    directory: File,
}

impl Cgroup {
    /// Makes one beneath our own, so that whatever limits us limits the run.
    pub fn create() -> Result<Cgroup> {
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
        let root = roots.find(|root| root.join("cgroup.controllers").exists());
        let root =
            root.context("cgroup v2 is not mounted; run `mount -t cgroup2 none /sys/fs/cgroup`")?;
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/")).unwrap_or_default();
        let parent = root.join(own);
        sweep(&parent);

        let path = parent.join(format!("{PREFIX}{}", std::process::id()));
        let directory = fs::create_dir(&path).and_then(|()| File::open(&path));
        Ok(Cgroup {
            directory: directory
                .with_context(|| format!("cannot make the cgroup {}", path.display()))?,
            path,
        })
    }

    pub fn id(&self) -> Result<u64> {
        Ok(self.directory.metadata()?.ino())
    }
}

/// Removes what killed supervisors left behind. One that still has processes cannot be removed.
fn sweep(parent: &Path) {
    for entry in fs::read_dir(parent).into_iter().flatten().flatten() {
        let owner = entry
            .file_name()
            .to_str()
            .and_then(|name| name.strip_prefix(PREFIX)?.parse::<u32>().ok());
        if owner.is_some_and(|pid| {
            pid == std::process::id() || !Path::new(&format!("/proc/{pid}")).exists()
        }) {
            _ = fs::remove_dir(entry.path());
        }
    }
}

impl AsFd for Cgroup {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.directory.as_fd()
    }
}

impl Drop for Cgroup {
    fn drop(&mut self) {
        // If this fails, the next run sweeps it up.
        _ = fs::remove_dir(&self.path);
    }
}
