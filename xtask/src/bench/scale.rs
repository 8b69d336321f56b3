//! What must not grow: with the rules, the agent's threads, the number of runs, or idle time.

use std::fs;
use std::process::Stdio;
use std::time::Duration;

use anyhow::{Context, Result};

use super::{Bench, interleave};
use crate::shell::{Checked, cargo_builds};

const OPENS: usize = 48_000;
const IDLE: Duration = Duration::from_secs(10);

pub fn run(bench: &Bench, rounds: usize) -> Result<()> {
    bench.shell("mkdir -p src/server/handlers; echo >src/server/handlers/session.rs")?;
    rules(bench, rounds)?;
    let ours = [bench.path("agent-run"), "--".into()];
    callers(bench, &ours, rounds)?;
    runs(bench, &ours)?;
    idle(bench, &ours)
}

/// `count` rules that deny, of four shapes.
pub fn denials(count: usize) -> String {
    let rule = |n: usize| match n % 4 {
        0 => format!("'src/module{n}/generated',"),
        1 => format!("'**/*.kind{n}',"),
        2 => format!("'data/*/part{n}-*',"),
        _ => format!("'**/private{n}',"),
    };
    format!("files.deny = [{}]", (0..count).map(rule).collect::<String>())
}

fn opens(each: usize, callers: usize) -> String {
    format!("./probe opens $PWD/src/server/handlers/session.rs {each} &\n").repeat(callers) + "wait"
}

fn rules(bench: &Bench, rounds: usize) -> Result<()> {
    let prefixes = [
        bench.confined("few.toml", &denials(10))?,
        bench.confined("many.toml", &denials(10_000))?,
        bench.confined("net.toml", "net.allow = ['example.com', '*.example.org']")?,
        bench.confined("http.toml", "net.allow = ['GET example.com/a/**']")?,
    ];
    let first = interleave(prefixes.len(), rounds, |at| {
        bench.shell("rm -rf ~/.local/state/agent-run/compiled")?;
        bench.time(&prefixes[at], &["/bin/true"])
    })?;
    let start =
        interleave(prefixes.len(), rounds * 10, |at| bench.time(&prefixes[at], &["/bin/true"]))?;
    let total = interleave(prefixes.len(), rounds, |at| {
        bench.time_inside(&prefixes[at], &opens(OPENS, 1))
    })?;
    let decide = cargo_builds("cargo build --release --workspace --example decide", "decide")?;
    println!(
        "{:16}{:>14}{:>14}{:>10}{:>12}",
        "", "first launch", "later ones", "an open", "a decision"
    );
    for (at, name) in ["10 rules", "10,000 rules", "hosts", "HTTP rules"].iter().enumerate() {
        let open = total[at] * 1e6 / OPENS as f64;
        let decision = std::process::Command::new(&decide).arg(&prefixes[at][2]).read()?;
        println!(
            "{name:16}{:>11.1} ms{:>11.1} ms{open:>7.1} us{decision:>12}",
            first[at] * 1e3,
            start[at] * 1e3
        );
    }
    Ok(())
}

fn callers(bench: &Bench, ours: &[String], rounds: usize) -> Result<()> {
    const CALLERS: [usize; 4] = [1, 2, 8, 32];
    let seconds = interleave(CALLERS.len(), rounds, |at| {
        bench.time_inside(ours, &opens(OPENS / CALLERS[at], CALLERS[at]))
    })?;
    for (callers, seconds) in CALLERS.iter().zip(seconds) {
        println!("{callers:3} callers: {:7.0} opens a second", OPENS as f64 / seconds);
    }
    Ok(())
}

/// Each run waits on a lock until all have started, and then makes 500 opens.
fn runs(bench: &Bench, ours: &[String]) -> Result<()> {
    let script = format!("echo >>started; flock -s gate true; {}", opens(500, 1));
    for count in [2, 20, 200] {
        let mut all = bench.command(&[], &["bash", "-c", RUNS, "bash", &count.to_string()]);
        let seconds = all.args(ours).args(["sh", "-c", &script]).read()?;
        let seconds: f64 = seconds.split(' ').map(str::parse::<f64>).sum::<Result<_, _>>()?;
        println!("{count:3} runs at once: {:5.1} ms of CPU each", seconds * 1e3 / f64::from(count));
    }
    Ok(())
}

const RUNS: &str = r#"count=$1; shift; : >started; exec 9>gate; flock 9; TIMEFORMAT='%3U %3S'
    { time {
        for _ in $(seq "$count"); do "$@" 9>&- & done
        until mapfile lines <started; ((${#lines[@]} == count)); do sleep 0.5; done
        flock -u 9; wait
    }; } 2>&1"#;

fn idle(bench: &Bench, ours: &[String]) -> Result<()> {
    let mut run = bench.command(ours, &["cat"]).stdin(Stdio::piped()).spawn()?;
    std::thread::sleep(Duration::from_secs(2));
    let init = fs::read_to_string(format!("/proc/{0}/task/{0}/children", run.id()))?;
    let processes = [run.id().to_string(), init.trim().into()].map(|pid| format!("/proc/{pid}"));
    let switches = || -> Result<u64> {
        let threads = processes.iter().flat_map(|it| fs::read_dir(format!("{it}/task"))).flatten();
        threads.map(|it| field(it?.path().join("status"), "voluntary_ctxt_switches:")).sum()
    };
    let before = switches()?;
    std::thread::sleep(IDLE);
    let wakes = switches()? - before;
    let megabytes = |name| -> Result<f64> {
        let each = processes.iter().map(|it| field(format!("{it}/smaps_rollup"), name));
        Ok(each.sum::<Result<u64>>()? as f64 * 1024.0 / 1e6)
    };
    println!(
        "an idle run: {:.1} MB of its own, {:.1} MB of files that runs share, {wakes} wake-ups in {IDLE:?}",
        megabytes("Pss_Anon:")?,
        megabytes("Pss_File:")?
    );
    drop(run.stdin.take());
    Ok(run.wait().map(drop)?)
}

fn field(file: impl AsRef<std::path::Path>, name: &str) -> Result<u64> {
    let text = fs::read_to_string(file)?;
    let value = text.lines().find_map(|line| line.strip_prefix(name)?.split_whitespace().next());
    Ok(value.with_context(|| format!("the kernel gives no {name}"))?.parse()?)
}
