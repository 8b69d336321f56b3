//! `/metrics`, in Prometheus's text format, and `/health`.

use std::collections::BTreeMap;
use std::fmt::Write as _;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::{SocketAddr, TcpListener};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};
use std::str::FromStr;
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::Duration;

use agent_run_policy::{DAEMON_STATE, lock};
use agent_run_recorder::{Action, Event, Record};
use anyhow::{Context, Result, ensure};
use rustix::net::sockopt::{Timeout, set_socket_timeout};

use super::Daemon;

/// Any local user can connect, so each gets little time and few bytes.
const PATIENCE: Duration = Duration::from_secs(2);
const MAX_HEAD: u64 = 8192;
const MAX_VISITORS: usize = 16;

#[derive(Clone, Debug)]
pub enum Endpoint {
    Loopback(SocketAddr),
    Unix(PathBuf),
}

impl FromStr for Endpoint {
    type Err = String;

    fn from_str(text: &str) -> Result<Endpoint, String> {
        match text.replace("localhost:", "127.0.0.1:").parse::<SocketAddr>() {
            Ok(address) if address.ip().is_loopback() => Ok(Endpoint::Loopback(address)),
            Err(_) if text.starts_with('/') => Ok(Endpoint::Unix(text.into())),
            _ => {
                Err("give a loopback address and port, such as 127.0.0.1:9464, or a socket's path"
                    .into())
            }
        }
    }
}

/// Since the daemon started.
#[derive(Default)]
pub struct Counters {
    pub runs: AtomicU64,
    pub refused: AtomicU64,
    events: Mutex<BTreeMap<(&'static str, &'static str), u64>>,
}

impl Counters {
    pub fn count(&self, event: &Event) {
        let kind = (event.action.name(), event.verdict.name());
        *lock(&self.events).entry(kind).or_default() += u64::from(event.count);
    }
}

pub fn serve(daemon: Arc<Daemon>, endpoint: &Endpoint) -> Result<()> {
    let listener = match endpoint {
        Endpoint::Loopback(address) => TcpListener::bind(address).map(OwnedFd::from),
        Endpoint::Unix(path) => {
            if path.symlink_metadata().is_ok_and(|it| it.file_type().is_socket()) {
                std::fs::remove_file(path)?;
            }
            UnixListener::bind(path).map(OwnedFd::from)
        }
    };
    let listener = listener.with_context(|| format!("cannot serve metrics at {endpoint:?}"))?;
    let visitors = Arc::new(());
    std::thread::Builder::new().spawn(move || {
        loop {
            let Ok(visitor) = rustix::net::accept(&listener) else {
                std::thread::sleep(PATIENCE);
                continue;
            };
            let (daemon, place) = (daemon.clone(), visitors.clone());
            if Arc::strong_count(&place) <= MAX_VISITORS {
                _ = std::thread::Builder::new().spawn(move || (daemon.answer(visitor), place));
            }
        }
    })?;
    Ok(())
}

impl Daemon {
    fn answer(&self, visitor: OwnedFd) -> Result<()> {
        for direction in [Timeout::Recv, Timeout::Send] {
            set_socket_timeout(&visitor, direction, Some(PATIENCE))?;
        }
        let visitor = &std::fs::File::from(visitor);
        let mut head = BufReader::new(visitor.take(MAX_HEAD)).lines().map_while(Result::ok);
        let first = head.next().unwrap_or_default();
        head.take_while(|line| !line.is_empty()).count();
        let (status, body) = match first.split([' ', '?']).take(2).collect::<Vec<_>>()[..] {
            ["GET", "/metrics"] => ("200 OK", self.metrics()),
            ["GET", "/health"] => match self.health() {
                Ok(()) => ("200 OK", "ok\n".into()),
                Err(error) => ("503 Service Unavailable", format!("{error:#}\n")),
            },
            _ => ("404 Not Found", "there are /metrics and /health\n".into()),
        };
        let headers = "Content-Type: text/plain; version=0.0.4; charset=utf-8\r\nConnection: close";
        let response = format!(
            "HTTP/1.1 {status}\r\n{headers}\r\nContent-Length: {}\r\n\r\n{body}",
            body.len()
        );
        Ok((&*visitor).write_all(response.as_bytes())?)
    }

    /// Whether a run could be recorded now.
    fn health(&self) -> Result<()> {
        const ROOM: u64 = 16 << 20;
        Record::open(Path::new(DAEMON_STATE))?.public_key()?;
        let disk = rustix::fs::statvfs(DAEMON_STATE)?;
        ensure!(disk.f_bfree * disk.f_frsize >= ROOM, "the record's disk is nearly full");
        Ok(())
    }

    fn metrics(&self) -> String {
        let events = lock(&self.counters.events).clone();
        let lost = events
            .iter()
            .filter(|((action, _), _)| *action == Action::Gap.name())
            .map(|it| it.1)
            .sum();
        let size = Path::new(DAEMON_STATE).join("record.db").metadata().map_or(0, |it| it.len());
        let enrolled = self.kernel().map_or(0, |kernel| kernel.enrolled().len());
        let plain = [
            ("runs", "gauge", "Runs that are live.", lock(&self.runs).len() as u64),
            (
                "runs_started_total",
                "counter",
                "Runs that have begun.",
                self.counters.runs.load(SeqCst),
            ),
            (
                "ebpf_loaded",
                "gauge",
                "Whether the eBPF programs are attached.",
                self.kernel.is_ok().into(),
            ),
            ("ebpf_runs", "gauge", "Runs that have an entry in the eBPF maps.", enrolled as u64),
            ("events_lost_total", "counter", "Denials that were enforced and not recorded.", lost),
            (
                "requests_refused_total",
                "counter",
                "Requests that got an error.",
                self.counters.refused.load(SeqCst),
            ),
            ("record_bytes", "gauge", "The size of the record.", size),
        ];
        let head = |name, kind, help| {
            format!("# HELP agent_run_{name} {help}\n# TYPE agent_run_{name} {kind}\n")
        };
        let mut text = String::new();
        for (name, kind, help, value) in plain {
            _ = writeln!(text, "{}agent_run_{name} {value}", head(name, kind, help));
        }
        text += &head("events_total", "counter", "Events that were recorded.");
        for ((action, verdict), count) in events {
            _ = writeln!(
                text,
                "agent_run_events_total{{action=\"{action}\",verdict=\"{verdict}\"}} {count}"
            );
        }
        text
    }
}
