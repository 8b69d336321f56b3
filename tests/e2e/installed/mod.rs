//! Real agents, toolchains and browsers, which the test guests do not have.

mod agent;
mod as_root;
mod builtin;
mod cpython;
mod packages;
mod programs;
mod python;
mod readers;
mod sdks;

use std::path::{Path, PathBuf};

use crate::support::{Lab, fixture};

/// Where `scripts/test` installs the npm and Python packages that these tests use.
fn tools() -> PathBuf {
    let tools = fixture("../../target/test-tools").canonicalize();
    tools.expect("target/test-tools is missing; scripts/test installs it")
}

/// The directory in which the invoking user's PATH has `program`.
fn directory_of(program: &str) -> PathBuf {
    let search = std::env::var_os("PATH").unwrap();
    std::env::split_paths(&search)
        .find(|it| it.join(program).exists())
        .unwrap_or_else(|| panic!("{program} is not installed"))
}

fn put_first_on_path(lab: &Lab, directories: &[&Path]) {
    let system = ["/usr/bin", "/bin", "/usr/local/bin"].map(Path::new);
    lab.set_env("PATH", std::env::join_paths(directories.iter().chain(&system)).unwrap());
}
