//! Telling a connection to the run's own server from one that was meant for the host's.

use std::collections::HashMap;
use std::fs;
use std::sync::Mutex;
use std::time::{Duration, Instant};

use nix::unistd::Pid;

/// The kernel's tables take a millisecond or more to read, and a test suite connects all the time.
const REMEMBER: Duration = Duration::from_secs(1);
const LISTENING: &str = "0A";

pub struct Listeners {
    run: Pid,
    /// When each port was last found not to be the host's alone.
    innocent: Mutex<HashMap<u16, Instant>>,
}

impl Listeners {
    pub fn new(run: Pid) -> Listeners {
        Listeners { run, innocent: Mutex::default() }
    }

    /// Whether something listens on `port` on the host, and nothing does in the run.
    pub fn only_on_host(&self, port: u16) -> bool {
        let mut innocent = agent_run_policy::lock(&self.innocent);
        if innocent.get(&port).is_some_and(|checked| checked.elapsed() < REMEMBER) {
            return false;
        }
        let only_on_host = listens("self", port) && !listens(&self.run.to_string(), port);
        if !only_on_host {
            innocent.insert(port, Instant::now());
        }
        only_on_host
    }
}

/// Whether `port` is listened on in the network namespace of `process`.
fn listens(process: &str, port: u16) -> bool {
    let suffix = format!(":{port:04X}");
    ["tcp", "tcp6"].iter().any(|table| {
        let sockets =
            fs::read_to_string(format!("/proc/{process}/net/{table}")).unwrap_or_default();
        let fields =
            sockets.lines().map(|line| line.split_whitespace().take(4).collect::<Vec<_>>());
        fields
            .into_iter()
            .any(|it| matches!(it[..], [_, local, _, LISTENING] if local.ends_with(&suffix)))
    })
}
