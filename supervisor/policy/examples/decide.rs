//! Prints how long the matcher takes over a path, under the policy in the file that is named.

use std::hint::black_box;
use std::time::Instant;

use agent_run_policy::{Access, Context, Error, Layers, Policy, Selection};

const ROUNDS: u32 = 200_000;
const PATHS: [&str; 5] = [
    "/home/someone/project/src/server/handlers/session.rs",
    "/home/someone/project/.git/refs/heads/main",
    "/home/someone/project/node_modules/left/lib/index.js",
    "/usr/lib/x86_64-linux-gnu/libc.so.6",
    "/usr/lib/python3/json/__pycache__/decoder.pyc",
];

fn main() -> Result<(), Error> {
    let context = Context {
        home: "/home/someone".into(),
        workspace: "/home/someone/project".into(),
        state_dir: "/home/someone/.local/state/agent-run".into(),
        cache_dir: "/home/someone/.cache/agent-run".into(),
        ..Context::default()
    };
    let selection =
        Selection { policies: std::env::args().skip(1).collect(), ..Selection::default() };
    let policy = Policy::compile(&Layers::load(&selection, &context)?, context)?;
    let started = Instant::now();
    for path in (0..ROUNDS).flat_map(|_| PATHS) {
        assert!(policy.files.ruling(black_box(path).as_ref(), Access::Read, false).allowed);
    }
    println!("{} ns", (started.elapsed() / ROUNDS / PATHS.len() as u32).as_nanos());
    Ok(())
}
