//! The end-to-end suite, packed so that another user or another kernel can run it.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::Result;

use crate::shell::{Checked, NOBODY, cargo_builds, command, compile_c, is_root};

/// Leaves out the tests that need what the invoking user has installed for themselves.
const SHARED_ONLY: &[&str] = &[
    "installed::agent",
    "installed::builtin",
    "installed::packages",
    "installed::python",
    "installed::readers",
    "installed::sdks",
];
const UNPRIVILEGED: &[&str] = &["installed::as_root"];

pub fn pack(directory: &Path) -> Result<()> {
    fs::create_dir_all(directory)?;
    fs::set_permissions(directory, Permissions::from_mode(0o755))?;
    fs::copy(cargo_builds("cargo build --release", "agent-run")?, directory.join("agent-run"))?;
    fs::copy(
        cargo_builds("cargo test --workspace --no-run --test e2e", "e2e")?,
        directory.join("e2e"),
    )?;
    compile_c("tests/fixtures/probe.c", directory.join("probe"))
}

pub fn test_on_host(arguments: &[String]) -> Result<()> {
    let bundle = tempfile::tempdir()?;
    pack(bundle.path())?;
    let nobody = format!("setpriv --reuid={NOBODY} --regid={NOBODY} --clear-groups env");
    let settings = match is_root()? {
        true => [("env", vec![]), (&nobody, [SHARED_ONLY, UNPRIVILEGED].concat())],
        false => [("env", UNPRIVILEGED.to_vec()), ("sudo env", SHARED_ONLY.to_vec())],
    };
    for (user, skipped) in settings {
        println!("end-to-end tests, under `{user}`");
        let mut suite = command(user);
        suite
            .arg(format!("AGENT_RUN_TEST_BUNDLE={}", bundle.path().display()))
            .arg(bundle.path().join("e2e"));
        // Several tests only wait.
        suite
            .args(["--test-threads", "4"])
            .args(skipped.iter().flat_map(|it| ["--skip", it]))
            .args(arguments)
            .current_dir("/")
            .run()?;
    }
    Ok(())
}
