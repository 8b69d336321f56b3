//! The facts about an invocation that a policy is compiled against.

use std::collections::BTreeMap;
use std::ffi::{OsStr, OsString};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use crate::Error;

pub const PROJECT_POLICY: &str = "agent-run.toml";
/// Holds the record of the runs that the daemon keeps.
pub const DAEMON_STATE: &str = "/var/lib/agent-run";
/// Holds the daemon's socket.
pub const DAEMON_RUNTIME: &str = "/run/agent-run";

#[derive(Clone, Debug, Default)]
pub struct Context {
    /// As the environment spells it, which may be through a symlink.
    pub home: PathBuf,
    /// Resolved.
    pub workspace: PathBuf,
    /// Resolved.
    pub cwd: PathBuf,
    pub env: BTreeMap<OsString, OsString>,
    /// Holds the record and the trusted digests. No run can reach it.
    pub state_dir: PathBuf,
    /// Holds every workspace's package caches. A run reaches only its own.
    pub cache_dir: PathBuf,
    /// The file that standard input is redirected from, which `/dev/stdin` reopens.
    pub stdin: Option<PathBuf>,
}

impl Context {
    /// The directories that no run may reach, including where other invocations keep theirs.
    pub(crate) fn sealed(&self) -> [PathBuf; 6] {
        [
            self.state_dir.clone(),
            self.cache_dir.clone(),
            self.home.join(".local/state/agent-run"),
            self.home.join(".cache/agent-run"),
            DAEMON_STATE.into(),
            DAEMON_RUNTIME.into(),
        ]
    }

    /// The path in the variable `name`, or else this one in HOME.
    pub(crate) fn place(&self, name: &str, in_home: &str) -> PathBuf {
        self.var(name).map_or_else(|| self.home.join(in_home), PathBuf::from)
    }

    pub(crate) fn search_path(&self) -> &OsStr {
        self.var("PATH").map_or(crate::exec::DEFAULT_PATH.as_ref(), |it| it)
    }

    pub(crate) fn var(&self, name: &str) -> Option<&OsString> {
        self.env.get(OsStr::new(name)).filter(|value| !value.is_empty())
    }
}

/// The workspace for the resolved directory `cwd`.
pub fn find_workspace(cwd: &Path, home: &Path) -> Result<PathBuf, Error> {
    let home = home.canonicalize().unwrap_or_else(|_| home.to_owned());
    // Anyone can leave a marker in a shared directory such as /tmp.
    let shared = |dir: &Path| dir.metadata().is_ok_and(|it| it.permissions().mode() & 0o1000 != 0);
    let nearest = |marker: &str| {
        cwd.ancestors().take_while(|dir| !home.starts_with(dir)).find(|dir| {
            dir.join(marker).symlink_metadata().is_ok() && (*dir == cwd || !shared(dir))
        })
    };
    let workspace = nearest(PROJECT_POLICY).or_else(|| nearest(".git")).unwrap_or(cwd);
    if home.starts_with(workspace) {
        let shown = workspace.display();
        return Err(Error::new(format!("the workspace would be {shown}, which holds all of HOME"))
            .help(format!(
                "change to a project's directory, or insist with `--workspace {shown}`"
            )));
    }
    Ok(workspace.to_owned())
}
