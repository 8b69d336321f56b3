//! A cgroup v2, by its directory.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use crate::process;

pub(crate) const CONTROLLERS: [&str; 3] = ["memory", "cpu", "pids"];

/// Begins the name of a cgroup that a supervisor makes for itself. Its process id follows.
pub const OWN_PREFIX: &str = "agent-run-";

#[derive(Clone, Debug)]
pub struct Cgroup {
    pub path: PathBuf,
}

impl Cgroup {
    pub fn at(path: PathBuf) -> Cgroup {
        Cgroup { path }
    }

    pub fn root() -> Result<Cgroup> {
        let mut roots = ["/sys/fs/cgroup", "/sys/fs/cgroup/unified"].map(Path::new).into_iter();
        let root = roots.find(|root| root.join("cgroup.controllers").exists());
        root.map(|root| Cgroup::at(root.into()))
            .context("cgroup v2 is not mounted; run `mount -t cgroup2 none /sys/fs/cgroup`")
    }

    /// The one that this process is in.
    pub fn own() -> Result<Cgroup> {
        let membership = fs::read_to_string("/proc/self/cgroup")?;
        let own = membership.lines().find_map(|line| line.strip_prefix("0::/"));
        Ok(Cgroup::root()?.child(own.unwrap_or_default()))
    }

    pub fn child(&self, name: &str) -> Cgroup {
        Cgroup::at(self.path.join(name))
    }

    pub fn children(&self) -> Vec<Cgroup> {
        let entries = fs::read_dir(&self.path).into_iter().flatten().flatten();
        let directories = entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_dir()));
        directories.map(|entry| Cgroup::at(entry.path())).collect()
    }

    pub fn name(&self) -> &str {
        self.path.file_name().and_then(|name| name.to_str()).unwrap_or_default()
    }

    /// One that is there already will do.
    pub fn create(self) -> Result<Cgroup> {
        match fs::create_dir(&self.path) {
            Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error)
                .with_context(|| format!("cannot make the cgroup {}", self.path.display())),
            _ => Ok(self),
        }
    }

    /// Fails while it has a process.
    pub fn remove(&self) -> io::Result<()> {
        fs::remove_dir(&self.path)
    }

    pub fn id(&self) -> io::Result<u64> {
        Ok(self.path.metadata()?.ino())
    }

    pub fn open(&self, file: &str) -> io::Result<File> {
        File::open(self.path.join(file))
    }

    pub fn has(&self, file: &str) -> bool {
        self.path.join(file).exists()
    }

    pub fn get(&self, file: &str) -> String {
        fs::read_to_string(self.path.join(file)).unwrap_or_default()
    }

    pub fn set(&self, file: &str, value: impl ToString) -> Result<()> {
        let path = self.path.join(file);
        fs::write(&path, value.to_string())
            .with_context(|| format!("cannot write {}", path.display()))
    }

    /// A number in a file of lines such as `populated 1`.
    pub fn counter(&self, file: &str, key: &str) -> u64 {
        let value = |line: &str| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok();
        self.get(file).lines().find_map(value).unwrap_or(0)
    }

    pub fn is_populated(&self) -> bool {
        self.counter("cgroup.events", "populated") == 1
    }

    /// Whether a supervisor made it for itself, and has died.
    pub fn is_abandoned(&self) -> bool {
        let supervisor = self.name().strip_prefix(OWN_PREFIX).and_then(|pid| pid.parse().ok());
        supervisor.is_some_and(|pid| !process::is_alive(pid))
    }

    /// Hands down each controller that it has. Whoever needs one looks for its files.
    pub fn share_controllers(&self) {
        for controller in CONTROLLERS {
            _ = self.set("cgroup.subtree_control", format!("+{controller}"));
        }
    }

    pub fn is_asked_to_freeze(&self) -> bool {
        self.get("cgroup.freeze").trim() == "1"
    }

    /// Returns once every process has stopped, or has had a second to.
    pub fn freeze(&self, frozen: bool) -> Result<()> {
        self.set("cgroup.freeze", u8::from(frozen))?;
        for _ in (0..1000).take_while(|_| frozen && self.counter("cgroup.events", "frozen") == 0) {
            std::thread::sleep(std::time::Duration::from_millis(1));
        }
        Ok(())
    }
}
