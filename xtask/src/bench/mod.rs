//! Benchmarks: interleaved in one run, as an unprivileged user, with recording on.

mod commands;
mod contenders;
mod network;
mod record;
mod scale;
mod tools;
mod work;

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};
use tempfile::TempDir;

use crate::shell::{Checked, NOBODY, cargo_builds, command, compile_c, is_root};

#[derive(clap::Args)]
pub struct Options {
    #[arg(value_enum, default_value = "work")]
    suite: Suite,
    /// How often each thing is timed; start-up is timed ten times as often
    #[arg(long, default_value_t = 5)]
    rounds: usize,
    /// Only the workloads whose name holds this
    #[arg(long, default_value = "")]
    only: String,
    /// Keep every core busy meanwhile
    #[arg(long)]
    busy: bool,
}

#[derive(Clone, Copy, clap::ValueEnum)]
enum Suite {
    /// Start-up and workloads, beside a bare process and the sandboxes that are on PATH
    Work,
    /// Many rules, many threads, many runs, and an idle run
    Scale,
    /// The other commands, at two sizes
    Commands,
    /// The gateway
    Network,
    /// Writing and searching a large record
    Record,
    /// An MCP call
    Tools,
    /// The eBPF decider, in QEMU
    Ebpf,
}

pub fn run(options: &Options) -> Result<()> {
    let rounds = options.rounds;
    match options.suite {
        Suite::Work => work::run(&Bench::new()?, options),
        Suite::Scale => scale::run(&Bench::new()?, rounds),
        Suite::Commands => commands::run(&Bench::new()?),
        Suite::Network => network::run(&Bench::new()?, rounds),
        Suite::Tools => tools::run(&Bench::new()?, rounds),
        Suite::Record => record::run(rounds),
        Suite::Ebpf => crate::vm::bench(include_str!("guest.sh")),
    }
}

/// A HOME with `agent-run` in it, and a workspace with the probe.
pub struct Bench {
    home: TempDir,
    workspace: PathBuf,
    root: bool,
}

impl Bench {
    fn new() -> Result<Bench> {
        let home = tempfile::tempdir_in("/var/tmp")?;
        let bench = Bench { workspace: home.path().join("project"), home, root: is_root()? };
        fs::set_permissions(&bench.home, Permissions::from_mode(0o755))?;
        fs::create_dir(&bench.workspace)?;
        fs::copy(cargo_builds("cargo build --release", "agent-run")?, bench.path("agent-run"))?;
        compile_c("tests/fixtures/probe.c", bench.workspace.join("probe"))?;
        bench.hand_over().map(|()| bench)
    }

    /// Makes all of HOME the unprivileged user's.
    fn hand_over(&self) -> Result<()> {
        let mut chown = command(&format!("chown -R {NOBODY}:{NOBODY}"));
        if self.root { chown.arg(self.home.path()).run() } else { Ok(()) }
    }

    /// Of something in HOME.
    fn path(&self, name: &str) -> String {
        self.home.path().join(name).display().to_string()
    }

    /// Writes a file in HOME, and returns its path.
    fn write(&self, name: &str, text: &str) -> Result<String> {
        Ok(fs::write(self.path(name), text).map(|()| self.path(name))?)
    }

    /// What goes before a command to confine it by `policy`, which gets the file `name`.
    fn confined(&self, name: &str, policy: &str) -> Result<Vec<String>> {
        let file = self.write(name, &format!("version = 1\n{policy}"))?;
        Ok(vec![self.path("agent-run"), "-p".into(), file, "--".into()])
    }

    fn command(&self, prefix: &[String], words: &[&str]) -> Command {
        let line: Vec<_> = prefix.iter().map(String::as_str).chain(words.iter().copied()).collect();
        let mut command = Command::new(line[0]);
        command.args(&line[1..]).current_dir(&self.workspace).stdin(Stdio::null());
        command.env_clear().env("HOME", self.home.path()).env("NONO_NO_UPDATE_CHECK", "1");
        command.env("PATH", format!("/usr/local/bin:/usr/bin:/bin:{}", self.path(".rustup/bin")));
        if self.root {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// In seconds.
    fn time(&self, prefix: &[String], words: &[&str]) -> Result<f64> {
        let mut command = self.command(prefix, words);
        let started = Instant::now();
        let output = command.stdout(Stdio::null()).stderr(Stdio::piped()).output()?;
        let seconds = started.elapsed().as_secs_f64();
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{prefix:?} {words:?} failed: {said}");
        Ok(seconds)
    }

    /// The same for a script, without the start and end of whatever `prefix` is.
    fn time_inside(&self, prefix: &[String], script: &str) -> Result<f64> {
        let timed = format!(
            "from=${{EPOCHREALTIME/./}}; {{ {script}; }} >/dev/null; echo $((${{EPOCHREALTIME/./}} - from))"
        );
        let output = self.command(prefix, &["bash", "-ec", &timed]).output()?;
        let said = String::from_utf8_lossy(&output.stderr);
        ensure!(output.status.success(), "{prefix:?} `{script}` failed: {said}");
        Ok(String::from_utf8(output.stdout)?.trim().parse::<f64>()? / 1e6)
    }

    /// Runs a script in the workspace, unconfined.
    fn shell(&self, script: &str) -> Result<String> {
        self.command(&[], &["bash", "-ec", script]).read()
    }
}

/// The median of each of `count` contenders. The first round warms the caches, and each starts with
/// another contender.
fn interleave(
    count: usize,
    rounds: usize,
    time: impl Fn(usize) -> Result<f64>,
) -> Result<Vec<f64>> {
    let mut times = vec![Vec::new(); count];
    for round in 0..=rounds {
        for at in (0..count).map(|at| (at + round) % count) {
            let seconds = time(at)?;
            times[at].extend((round > 0).then_some(seconds));
        }
    }
    let median = |mut it: Vec<f64>| *it.select_nth_unstable_by(rounds / 2, f64::total_cmp).1;
    Ok(times.into_iter().map(median).collect())
}
