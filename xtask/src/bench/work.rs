//! Start-up and ordinary work, beside the peers.

use anyhow::Result;

use super::contenders::{self, Contender};
use super::{Bench, Options, interleave};
use crate::shell::{Checked, command};

const TREE: &str = r#"[ -e tree ] || python3 -c "
import pathlib
for n in range(20000):
    path = pathlib.Path(f'tree/{n // 100}/{n % 100}')
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text('hay\n' * 200 + 'needle\n')" && tar cf tree.tar tree"#;

const REAL_TREE: &str = "[ -e real ] || { mkdir real; cd real; git init -q
    cp -r /usr/include /usr/lib/python3* $(npm root -g) .; git add -A
    git -c user.name=a -c user.email=a@example.com -c gc.auto=0 commit -qm all; sleep 1; git status -s; }";

const CPP: &str = r#"printf '#include <%s>\n' iostream map >main.cpp
    echo 'int main() { std::map<int, std::string> m{{1, "a"}}; std::cout << m[1]; }' >>main.cpp"#;

const CRATES: &str = r#"mkdir crates; cd crates
    printf '[workspace]\nresolver = "3"\nmembers = ["c*"]' >Cargo.toml
    for n in $(seq 8); do
        cargo new -q --vcs none c$n
        echo 'fn main() { let mut m = std::collections::BTreeMap::new();
            for a in std::env::args() { m.insert(a.len(), a); } println!("{m:?}"); }' >c$n/src/main.rs
    done"#;

/// npm itself is a real package that bundles its dependencies, so no registry is needed.
const PACKAGE: &str = "tar czf npm.tgz --transform s,^npm,package, -C $(npm root -g) npm";

/// Its name, what prepares it, and what is timed.
const WORKLOADS: [(&str, &str, &str); 10] = [
    ("50,000 opens", TREE, "./probe opens $PWD/tree/0/0 50000"),
    ("grep -r, 20,000 files", TREE, "grep -rc needle tree"),
    (
        "tar x and rm -r, 20,000 files",
        TREE,
        "rm -rf out; mkdir out; tar -C out -xf tree.tar; rm -r out",
    ),
    ("git status, a real tree", REAL_TREE, "git -C real status"),
    ("rg, a real tree", REAL_TREE, "rg -c needle real"),
    ("C++ compile", CPP, "c++ -O1 -c main.cpp"),
    (
        "cargo build, 8 crates",
        CRATES,
        "cd crates; rm -rf target; CARGO_HOME=$PWD/target/home cargo build -q --offline",
    ),
    (
        "npm install",
        PACKAGE,
        "rm -rf app; mkdir app; cd app; echo {} >package.json
        npm install --offline --no-audit --no-fund --no-update-notifier --cache .cache ../npm.tgz",
    ),
    (
        "Python imports",
        "",
        "python3 -c 'import asyncio, decimal, email.mime.text, http.server, json, unittest'",
    ),
    ("300 execs", "", "for i in $(seq 300); do /bin/true; done"),
];

pub fn run(bench: &Bench, options: &Options) -> Result<()> {
    let contenders = contenders::all(bench)?;
    let chosen = Vec::from_iter(WORKLOADS.into_iter().filter(|it| it.0.contains(&options.only)));
    if chosen.iter().any(|it| it.1 == CRATES) {
        // The unprivileged user may not reach ours.
        let toolchain = command("rustc --print sysroot").read()?;
        command("cp -r bin lib").arg(bench.path(".rustup")).current_dir(toolchain).run()?;
        bench.hand_over()?;
    }
    for _ in 0..std::thread::available_parallelism()?.get() * usize::from(options.busy) {
        std::thread::spawn(|| {
            loop {
                std::hint::spin_loop()
            }
        });
    }

    let medians = |rounds, time: &dyn Fn(&[String]) -> Result<f64>| {
        interleave(contenders.len(), rounds, |at| {
            let Contender { prefix, is_peer, .. } = &contenders[at];
            time(prefix).or_else(|error| if *is_peer { Ok(f64::NAN) } else { Err(error) })
        })
    };
    let milliseconds = |seconds: &f64| format!("{:.1} ms", seconds * 1e3);
    let start = |name, rounds| {
        let seconds = medians(rounds, &|prefix| bench.time(prefix, &["/bin/true"]));
        seconds.map(|it| row(name, it.iter().map(milliseconds)))
    };
    row("", contenders.iter().map(|it| it.name.into()));
    start("start to exit of /bin/true", options.rounds * 10)?;
    chosen.iter().try_for_each(|it| bench.shell(it.1).map(drop))?;
    start("the same, in a full workspace", options.rounds * 2)?;
    for (name, _, script) in chosen {
        let seconds = medians(options.rounds, &|prefix| bench.time_inside(prefix, script))?;
        let ratio = |it: &f64| {
            if it.is_nan() { "fails".into() } else { format!("{:.2}x", it / seconds[0]) }
        };
        row(name, [milliseconds(&seconds[0])].into_iter().chain(seconds[1..].iter().map(ratio)));
    }
    println!(
        "Medians. Workloads are timed from inside. The real tree has {} files. Linux {}.",
        bench.shell("git -C real ls-files 2>/dev/null | wc -l")?,
        command("uname -r").read()?
    );
    Ok(())
}

fn row(name: &str, cells: impl Iterator<Item = String>) {
    println!("{name:30}{}", cells.map(|cell| format!("{cell:>11}")).collect::<String>());
}
