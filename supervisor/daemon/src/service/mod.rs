//! The daemon. It keeps nothing that it could not find again in the cgroups, the pinned maps and the
//! record, so its death loosens nothing: supervisors hold their runs back, and connect again.

mod account;
mod live;
mod metrics;
mod session;

use std::collections::HashMap;
use std::fs::{self, File, Permissions};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agent_run_policy::{DAEMON_RUNTIME, DAEMON_STATE, lock};
use agent_run_recorder::{Record, Retention};
use anyhow::{Context, Result, ensure};
use rustix::event::{PollFd, PollFlags, poll};
use sd_notify::NotifyState;

use crate::cgroup::Cgroup;
use crate::kernel::{self, Kernel, Reports};
use crate::protocol::{Bytes, Message};
use crate::wire::socket_path;
use account::Account;
use live::Live;
pub use metrics::Endpoint;

const CGROUP: &str = "agent-run";

/// How often what dead supervisors have left is removed, and the watchdog is fed.
const TICK: Duration = Duration::from_secs(2);
const PRUNE_EVERY: Duration = Duration::from_secs(6 * 3600);

pub struct Settings {
    pub audit_group: String,
    pub admin_group: String,
    pub runs_per_user: usize,
    /// What one user's runs may add to the record in a day, in bytes.
    pub record_per_user: u64,
    pub retention: Retention,
    pub metrics: Option<Endpoint>,
}

struct Daemon {
    settings: Settings,
    cgroup: Cgroup,
    /// Or why there are no programs.
    kernel: Result<(Mutex<Kernel>, Mutex<Reports>), String>,
    runs: Mutex<HashMap<String, Arc<Live>>>,
    accounts: Mutex<HashMap<u32, Arc<Account>>>,
    /// Verifying and pruning read the whole record, so one does at a time.
    reading_all: Mutex<()>,
    counters: metrics::Counters,
}

/// Returns only on failure.
pub fn serve(settings: Settings) -> Result<!> {
    ensure!(rustix::process::geteuid().is_root(), "the daemon takes root");
    let state = Path::new(DAEMON_STATE);
    Record::prepare(state)?;
    let alone = File::open(state)?;
    alone.try_lock().ok().context("another daemon is running")?;
    Record::open(state)?.public_key()?;

    let root = Cgroup::root()?;
    root.share_controllers();
    let cgroup = root.child(CGROUP).create()?;
    cgroup.share_controllers();
    let kernel = Kernel::shared().map(|(kernel, reports)| (kernel.into(), reports.into()));
    let daemon = Arc::new(Daemon {
        kernel: kernel
            .map_err(|error| format!("{error:#}"))
            .inspect_err(|why| log::warn!("runs will use the broker: {why}")),
        runs: live::recover(&cgroup).into(),
        accounts: Mutex::default(),
        reading_all: Mutex::default(),
        counters: metrics::Counters::default(),
        settings,
        cgroup,
    });
    let listener =
        listen().with_context(|| format!("cannot listen on {}", socket_path().display()))?;
    if let Some(endpoint) = &daemon.settings.metrics {
        metrics::serve(daemon.clone(), endpoint)?;
    }
    for job in [Daemon::hear_kernel, Daemon::keep_house, Daemon::retain] {
        let daemon = daemon.clone();
        std::thread::Builder::new().spawn(move || job(&daemon))?;
    }
    log::info!("ready, with {} live runs", lock(&daemon.runs).len());
    _ = sd_notify::notify(&[NotifyState::Ready]);
    loop {
        let served = listener
            .accept()
            .map_err(Into::into)
            .and_then(|(stream, _)| session::start(&daemon, stream));
        if let Err(error) = served {
            log::warn!("cannot serve a client: {error:#}");
            // Out of descriptors or threads, most likely.
            std::thread::sleep(Duration::from_millis(10));
        }
    }
}

/// Removes what a daemon that has stopped has left, but for what still confines a run.
pub fn unload() {
    if let Ok(all) = Cgroup::root().map(|root| root.child(CGROUP)) {
        live::recover(&all).values().for_each(|run| _ = run.remove_if_over());
        all.children().iter().chain([&all]).for_each(|cgroup| _ = cgroup.remove());
    }
    kernel::sweep();
}

fn listen() -> Result<UnixListener> {
    if let Some(listener) = listenfd::ListenFd::from_env().take_unix_listener(0)? {
        return Ok(listener.set_nonblocking(false).map(|()| listener)?);
    }
    fs::create_dir_all(DAEMON_RUNTIME)?;
    fs::set_permissions(DAEMON_RUNTIME, Permissions::from_mode(0o755))?;
    _ = fs::remove_file(socket_path());
    let listener = UnixListener::bind(socket_path())?;
    // Anyone may connect, and the kernel says who has.
    Ok(fs::set_permissions(socket_path(), Permissions::from_mode(0o666)).map(|()| listener)?)
}

impl Daemon {
    fn kernel(&self) -> Result<std::sync::MutexGuard<'_, Kernel>> {
        let (kernel, _) = self.kernel.as_ref().map_err(|why| anyhow::anyhow!("{why}"))?;
        Ok(lock(kernel))
    }

    fn hear_kernel(&self) {
        let Ok((_, reports)) = &self.kernel else { return };
        let Ok(ring) = lock(reports).as_fd().try_clone_to_owned() else { return };
        loop {
            _ = poll(&mut [PollFd::new(&ring, PollFlags::IN)], None);
            self.pass_on_denials();
        }
    }

    /// Passes on at least what is waiting now. One run that floods the ring cannot keep us here.
    fn pass_on_denials(&self) {
        const RING_HOLDS: usize = (1 << 20) / 48;
        let Ok((_, reports)) = &self.kernel else { return };
        let mut reports = lock(reports);
        for (denial, target) in std::iter::from_fn(|| reports.pop()).take(RING_HOLDS) {
            let runs = lock(&self.runs);
            let run = runs.values().find(|run| run.cgroup_id == denial.cgroup);
            run.inspect(|run| run.push(Message::Denial(denial, Bytes(target))));
        }
    }

    fn keep_house(&self) {
        loop {
            self.sweep();
            kernel::sweep();
            _ = sd_notify::notify(&[NotifyState::Watchdog]);
            std::thread::sleep(TICK);
        }
    }

    /// Forgets the runs that are over, and then their places in the maps.
    fn sweep(&self) {
        let mut runs = lock(&self.runs);
        runs.retain(|_, run| !run.remove_if_over());
        if let Ok(mut kernel) = self.kernel() {
            let live: std::collections::HashSet<_> =
                runs.values().map(|run| run.cgroup_id).collect();
            let mut gone = kernel.enrolled();
            gone.retain(|cgroup| !live.contains(cgroup));
            gone.into_iter().for_each(|cgroup| kernel.release(cgroup));
        }
        // Only that of a user with no run can be removed.
        self.cgroup.children().iter().for_each(|users| _ = users.remove());
    }

    fn retain(&self) {
        let retention = self.settings.retention;
        while retention.max_age.is_some() || retention.max_size.is_some() {
            let (turn, started) = (lock(&self.reading_all), Instant::now());
            match Record::open(Path::new(DAEMON_STATE)).and_then(|it| it.prune(retention)) {
                Ok(pruned) => log::info!(
                    "pruned {} runs and {} events in {:.1?}",
                    pruned.runs,
                    pruned.events,
                    started.elapsed()
                ),
                Err(error) => log::error!("cannot prune: {error}"),
            }
            drop(turn);
            std::thread::sleep(PRUNE_EVERY);
        }
    }
}
