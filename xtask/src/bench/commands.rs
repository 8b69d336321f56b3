//! The commands besides `run`, on a job of usual size and on ten times that.

use anyhow::Result;

use super::{Bench, scale};

const SIZES: [usize; 2] = [2_000, 20_000];

/// A fresh record, with one run under `--review` that changes or is denied `$N` files, half each.
const PREPARE: &str = r#"rm -rf ~/.local/state agent-run.toml src ~/data; mkdir src
    python3 -c "
import pathlib, sys
for top in 'src', '../data':
    for n in range($N):
        path = pathlib.Path(f'{top}/{n // 50}/{n}.txt')
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text('a line\n' * 40)"
    ~/agent-run -q --review --deny '**/*[13579].txt' -- python3 -c "
import contextlib, pathlib
for path in pathlib.Path('src').glob('*/*'):
    with contextlib.suppress(PermissionError), path.open('a') as file:
        file.write('another\n')"
    seq -f '{"jsonrpc":"2.0","id":%g,"method":"tools/call","params":{"name":"a"}}' $N >~/calls"#;

/// In an order in which each leaves the next its job.
const COMMANDS: [&str; 11] = [
    "log",
    "log --json",
    "log verify",
    "report -o -",
    "replay default",
    "learn --from",
    "diff",
    "apply",
    "check ~/rules.toml",
    "mcp -- wc -l <~/calls",
    "learn -- grep -r line ~/data",
];

pub fn run(bench: &Bench) -> Result<()> {
    let mut times = Vec::new();
    for size in SIZES {
        bench.shell(&format!("N={size}; {PREPARE}"))?;
        bench.write("rules.toml", &format!("version = 1\n{}", scale::denials(size / 2)))?;
        // Some answer with 1 for no.
        let time =
            |line| bench.time(&[], &["sh", "-c", &format!("~/agent-run {line}; [ $? -le 1 ]")]);
        times.push(COMMANDS.into_iter().map(time).collect::<Result<Vec<_>>>()?);
    }
    println!("{:32}{:>12}{:>12}", "files, events or calls", SIZES[0], SIZES[1]);
    for (line, (small, large)) in COMMANDS.iter().zip(times[0].iter().zip(&times[1])) {
        println!("{line:32}{:>9.0} ms{:>9.0} ms{:>8.1}x", small * 1e3, large * 1e3, large / small);
    }
    println!("Timed once each. `check` has half as many rules.");
    Ok(())
}
