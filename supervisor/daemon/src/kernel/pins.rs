//! One set of programs and maps, pinned so that it holds even if whoever loaded it is killed.
//!
//! The pins could go with a run's own mount namespace, but then one of its processes might be the
//! last to let go of them. On Linux 6.1 that deadlocks with the PID 1 that waits for it.

use std::fs::{self, File};
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use rustix::mount::MountFlags;

use crate::cgroup::Cgroup;

const PREFIX: &str = "agent-run-";
const PINS: &str = "/sys/fs/bpf";
const BPF_FS_MAGIC: i64 = 0xcafe_4a11;
/// Among the pins, a symlink of this name leads to each cgroup that they confine.
const HOLDS: &str = "holds-";

/// The directory stays locked while its loader lives.
pub struct Pins {
    pub directory: PathBuf,
    _lock: File,
}

impl Pins {
    pub fn exist(name: &str) -> bool {
        Path::new(PINS).join(format!("{PREFIX}{name}")).exists()
    }

    pub fn claim(name: &str) -> Result<Pins> {
        if rustix::fs::statfs(PINS)?.f_type != BPF_FS_MAGIC {
            rustix::mount::mount("bpf", PINS, "bpf", MountFlags::empty(), c"mode=700")
                .with_context(|| format!("cannot mount {PINS}"))?;
        }
        let directory = Path::new(PINS).join(format!("{PREFIX}{name}"));
        let claim = || {
            // So that no sweep finds it made and not yet locked.
            let turn = File::open(PINS)?;
            turn.lock()?;
            fs::create_dir_all(&directory)?;
            let lock = File::open(&directory)?;
            lock.lock().map(|()| lock)
        };
        let lock = claim().with_context(|| format!("cannot make {}", directory.display()))?;
        Ok(Pins { directory, _lock: lock })
    }

    pub fn hold(&self, cgroup: &Cgroup) -> Result<()> {
        self.let_go(cgroup.id()?);
        Ok(symlink(&cgroup.path, self.directory.join(format!("{HOLDS}{}", cgroup.id()?)))?)
    }

    pub fn let_go(&self, cgroup: u64) {
        _ = fs::remove_file(self.directory.join(format!("{HOLDS}{cgroup}")));
    }

    /// Unpins everything, unless some process is still confined.
    pub fn remove_if_idle(&self) {
        remove_if_idle(&self.directory);
    }
}

/// Removes what loaders that are gone have left.
pub fn sweep() {
    let Ok(_turn) = File::open(PINS).and_then(|pins| pins.lock().map(|()| pins)) else { return };
    for entry in fs::read_dir(PINS).into_iter().flatten().flatten() {
        let is_ours = entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes());
        if is_ours && File::open(entry.path()).is_ok_and(|pins| pins.try_lock().is_ok()) {
            remove_if_idle(&entry.path());
        }
    }
}

fn remove_if_idle(directory: &Path) {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    let cgroups: Vec<_> =
        entries.filter_map(|entry| fs::read_link(entry.path()).ok().map(Cgroup::at)).collect();
    if !cgroups.iter().any(Cgroup::is_populated) {
        cgroups.iter().filter(|it| it.is_abandoned()).for_each(|it| _ = it.remove());
        _ = fs::remove_dir_all(directory);
    }
}
