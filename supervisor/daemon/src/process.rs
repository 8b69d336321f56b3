//! What `/proc` says of a process.

use std::fs;

use serde::{Deserialize, Serialize};

/// The fields of `/proc/PID/stat` after the name, of which the first is the state.
fn stat(pid: u32) -> Vec<String> {
    let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
    let after_name = stat.rsplit(|byte| *byte == b')').next().unwrap_or_default();
    String::from_utf8_lossy(after_name).split_whitespace().map(String::from).collect()
}

pub fn is_alive(pid: u32) -> bool {
    stat(pid).first().is_some_and(|state| state != "Z")
}

pub fn is_stopped(pid: u32) -> bool {
    stat(pid).first().is_some_and(|state| state == "T")
}

/// Whether `pid` is a child of `parent`, the first process of a PID namespace, and wholly `uid`'s.
pub fn is_init_of(pid: u32, parent: u32, uid: u32) -> bool {
    let status = fs::read(format!("/proc/{pid}/status")).unwrap_or_default();
    let status = String::from_utf8_lossy(&status);
    let numbers = |field: &str| {
        let line = status.lines().find_map(|line| line.strip_prefix(field)).unwrap_or_default();
        line.split_whitespace().filter_map(|it| it.parse().ok()).collect::<Vec<u32>>()
    };
    numbers("PPid:") == [parent]
        && numbers("Uid:") == [uid; 4]
        && matches!(numbers("NSpid:")[..], [_, .., 1])
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub struct Usage {
    pub processes: u64,
    /// Resident, in bytes. What processes share is counted for each.
    pub memory: u64,
    pub cpu_seconds: f64,
}

/// What the descendants of `init` use, with the time of those that have ended.
pub fn usage(init: u32) -> Usage {
    const TICKS_A_SECOND: f64 = 100.0;
    const PAGE: u64 = 4096;
    let (mut usage, mut unvisited) = (Usage::default(), vec![init]);
    while let Some(pid) = unvisited.pop() {
        let stat = stat(pid);
        let number =
            |field: usize| stat.get(field - 3).and_then(|it| it.parse().ok()).unwrap_or(0_u64);
        usage.cpu_seconds += (14..=17).map(number).sum::<u64>() as f64 / TICKS_A_SECOND;
        if pid != init {
            usage.processes += 1;
            usage.memory += number(24) * PAGE;
        }
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let children = fs::read_to_string(thread.path().join("children")).unwrap_or_default();
            unvisited.extend(children.split_whitespace().filter_map(|it| it.parse::<u32>().ok()));
        }
    }
    usage
}
