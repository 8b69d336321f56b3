//! agent-run beside a bare process and bubblewrap: interleaved in one run, as an unprivileged user,
//! with the `default` policy and recording on.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Instant;

use anyhow::{Result, ensure};

use crate::shell::{Checked, NOBODY, cargo_builds, command, compile_c, is_root};

const OPENS: u32 = 50_000;
const BUBBLEWRAP: &str =
    "bwrap --unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp";

#[derive(clap::Args)]
pub struct Options {
    /// How often each workload runs; start-up runs 20 times as often
    #[arg(long, default_value_t = 9)]
    rounds: usize,
    /// Only the workloads whose name holds this; `network`, `record` and `tools` time those instead
    #[arg(default_value = "")]
    only: String,
}

pub struct Bench<'a> {
    pub home: &'a Path,
    workspace: &'a Path,
    root: bool,
    /// What each contender puts before a command.
    contenders: [(&'static str, Vec<String>); 3],
}

pub fn run(options: &Options) -> Result<()> {
    if options.only == "record" {
        return crate::bench_record::run(options.rounds);
    }
    let home = tempfile::tempdir_in("/var/tmp")?;
    let (home, workspace) = (home.path(), &home.path().join("project"));
    fs::set_permissions(home, Permissions::from_mode(0o755))?;
    fs::copy(cargo_builds("cargo build --release", "agent-run")?, home.join("agent-run"))?;
    populate(workspace)?;
    let root = is_root()?;
    if root {
        command(&format!("chown -R {NOBODY}:{NOBODY}")).arg(home).run()?;
    }
    let shown = workspace.display().to_string();
    let contenders = [
        ("bare", Vec::new()),
        (
            "bubblewrap",
            BUBBLEWRAP.split(' ').chain(["--bind", &shown, &shown]).map(String::from).collect(),
        ),
        ("agent-run", vec![home.join("agent-run").display().to_string(), "--".into()]),
    ];
    let bench = Bench { home, workspace, root, contenders };

    if options.only == "network" {
        return crate::bench_network::run(&bench, options.rounds);
    }
    if options.only == "tools" {
        return crate::bench_tools::run(&bench, options.rounds);
    }
    let start = bench.medians(&["/bin/true"], options.rounds * 20)?;
    println!(
        "{:28}{}",
        "",
        bench.contenders.iter().map(|(name, _)| format!("{name:>22}")).collect::<String>()
    );
    row("start to exit of /bin/true", start, 1e3, "ms");
    let opens = OPENS.to_string();
    let workloads: [(&str, &[&str]); 6] = [
        ("one open, of 50,000", &["./probe", "opens", &format!("{shown}/tree/0/0"), &opens]),
        ("grep -r, 20,000 files", &["grep", "-rc", "needle", "tree"]),
        ("tar x, 20,000 files", &["sh", "-c", "mkdir out && tar -C out -xf tree.tar && rm -r out"]),
        ("C++ compile", &["c++", "-O1", "-c", "main.cpp"]),
        (
            "Python imports",
            &[
                "python3",
                "-c",
                "import asyncio, decimal, email.mime.text, http.server, json, unittest",
            ],
        ),
        ("300 execs", &["sh", "-c", "for i in $(seq 300); do /bin/true; done"]),
    ];
    for (name, words) in workloads.into_iter().filter(|(name, _)| name.contains(&options.only)) {
        let total = bench.medians(words, options.rounds)?;
        let net = std::array::from_fn(|at| total[at] - start[at]);
        if words.contains(&"opens") {
            row(name, net, 1e6 / f64::from(OPENS), "us")
        } else {
            row(name, net, 1e3, "ms")
        }
    }
    println!("Medians. Workloads have start-up subtracted. Linux {}.", command("uname -r").read()?);
    Ok(())
}

fn row(name: &str, seconds: [f64; 3], scale: f64, unit: &str) {
    let cells = seconds
        .map(|it| format!("{:>22}", format!("{:.2} {unit} ({:.2}x)", it * scale, it / seconds[0])));
    println!("{name:28}{}", cells.concat());
}

impl Bench<'_> {
    fn medians(&self, words: &[&str], rounds: usize) -> Result<[f64; 3]> {
        interleave(rounds, |at| self.time(&self.contenders[at].1, words))
    }

    pub fn time(&self, prefix: &[String], words: &[&str]) -> Result<f64> {
        let line: Vec<_> = prefix.iter().map(String::as_str).chain(words.iter().copied()).collect();
        let mut command = Command::new(line[0]);
        command
            .args(&line[1..])
            .current_dir(self.workspace)
            .stdin(Stdio::null())
            .stdout(Stdio::null())
            .stderr(Stdio::piped());
        command.env_clear().env("HOME", self.home).env("PATH", "/usr/bin:/bin");
        if self.root {
            command.uid(NOBODY).gid(NOBODY);
        }
        let started = Instant::now();
        let output = command.output()?;
        let seconds = started.elapsed().as_secs_f64();
        ensure!(
            output.status.success(),
            "{line:?} failed: {}",
            String::from_utf8_lossy(&output.stderr)
        );
        Ok(seconds)
    }
}

/// Each contender's median. The first round warms the caches, and each starts with another contender.
pub fn interleave<const N: usize>(
    rounds: usize,
    time: impl Fn(usize) -> Result<f64>,
) -> Result<[f64; N]> {
    let mut times = [const { Vec::new() }; N];
    for round in 0..=rounds {
        for at in (0..N).map(|at| (at + round) % N) {
            let seconds = time(at)?;
            times[at].extend((round > 0).then_some(seconds));
        }
    }
    Ok(times.map(|mut it| *it.select_nth_unstable_by(rounds / 2, f64::total_cmp).1))
}

fn populate(workspace: &Path) -> Result<()> {
    for directory in (0..200).map(|number| workspace.join(format!("tree/{number}"))) {
        fs::create_dir_all(&directory)?;
        (0..100).try_for_each(|number| {
            fs::write(directory.join(number.to_string()), "hay\n".repeat(200) + "needle\n")
        })?;
    }
    let source = "#include <iostream>\n#include <map>\nint main() { std::map<int, std::string> m{{1, \"a\"}}; std::cout << m[1]; }\n";
    fs::write(workspace.join("main.cpp"), source)?;
    command("tar cf tree.tar tree").current_dir(workspace).run()?;
    command("git init -q").current_dir(workspace).run()?;
    compile_c("tests/fixtures/probe.c", workspace.join("probe"))
}
