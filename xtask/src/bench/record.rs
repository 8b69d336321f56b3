//! The record: how fast it is written, and how fast the commands read it, at two sizes.

use std::process::Stdio;
use std::time::Instant;

use anyhow::Result;

use crate::shell::{Checked, cargo_builds, command};

const QUERIES: [&str; 8] = [
    "log --all --path /home/someone/project/module123/part45",
    "log --all --path /nowhere",
    "log --all --verdict deny",
    "log --all --program curl",
    "log --all --host host3.example.com",
    "log --name agent7 --action exec",
    "log --user 1001 --verdict deny --action write",
    "log --since 0s",
];

/// These read all that they are about, and are timed once.
const WHOLE: [&str; 4] =
    ["log verify", "log export", "report --json", "replay default --name agent7"];

pub fn run(rounds: usize) -> Result<()> {
    let program = cargo_builds("cargo build --release", "agent-run")?;
    let fill = cargo_builds("cargo build --release --workspace --example fill", "fill")?;
    for events in [1_000_000, 10_000_000] {
        let state = tempfile::tempdir_in("/var/tmp")?;
        let directory = state.path().join("agent-run");
        let written =
            std::process::Command::new(&fill).arg(&directory).arg(events.to_string()).read()?;
        println!(
            "{events} events, {} MB: {written}",
            directory.join("record.db").metadata()?.len() / 1_000_000
        );
        for (line, rounds) in
            QUERIES.map(|it| (it, rounds)).into_iter().chain(WHOLE.map(|it| (it, 1)))
        {
            let mut reader = command("env");
            reader
                .arg(&program)
                .arg("--local")
                .args(line.split(' '))
                .env("XDG_STATE_HOME", state.path());
            let (mut times, mut lines) = (Vec::new(), 0);
            for _ in 0..rounds {
                let started = Instant::now();
                let output = reader.stderr(Stdio::null()).output()?;
                times.push(started.elapsed());
                anyhow::ensure!(output.status.success(), "`{line}` failed");
                lines = output.stdout.iter().filter(|byte| **byte == b'\n').count();
            }
            times.sort();
            println!(
                "  {line:58} {:9.1} ms {lines:7} lines",
                times[rounds / 2].as_secs_f64() * 1e3
            );
        }
    }
    Ok(())
}
