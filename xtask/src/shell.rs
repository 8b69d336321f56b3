//! Running other programs.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};

pub const NOBODY: u32 = 65534;

pub fn command(line: &str) -> Command {
    let mut words = line.split(' ');
    let mut command = Command::new(words.next().unwrap_or_default());
    command.args(words);
    command
}

pub trait Checked {
    fn run(&mut self) -> Result<()>;
    fn read(&mut self) -> Result<String>;
}

impl Checked for Command {
    fn run(&mut self) -> Result<()> {
        self.stdout(Stdio::inherit()).read().map(drop)
    }

    fn read(&mut self) -> Result<String> {
        let output = self.stderr(Stdio::inherit()).output();
        let output = output.with_context(|| {
            format!(
                "cannot start {}; scripts/test installs what is needed",
                self.get_program().display()
            )
        })?;
        ensure!(output.status.success(), "{self:?} ended with {}", output.status);
        Ok(String::from_utf8_lossy(&output.stdout).trim_end().into())
    }
}

pub fn is_root() -> Result<bool> {
    Ok(command("id -u").read()? == "0")
}

/// The executable that a cargo command builds for the target `name`.
pub fn cargo_builds(line: &str, name: &str) -> Result<PathBuf> {
    let mut cargo = command(line);
    // These describe xtask. Build scripts watch them, and would have their crates built again.
    let is_ours =
        |name: &String| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    std::env::vars()
        .map(|(name, _)| name)
        .filter(is_ours)
        .for_each(|name| _ = cargo.env_remove(name));
    let messages = cargo.args(["--locked", "--message-format=json-render-diagnostics"]).read()?;
    let messages =
        messages.lines().filter_map(|line| serde_json::from_str::<serde_json::Value>(line).ok());
    let mut built = messages.filter(|it| it["target"]["name"] == name);
    built
        .find_map(|it| it["executable"].as_str().map(PathBuf::from))
        .with_context(|| format!("`{line}` built no {name}"))
}

pub fn compile_c(source: &str, to: impl AsRef<OsStr>) -> Result<()> {
    command("cc -O2 -static -pthread -Wall -Wextra -Werror -o").arg(to).arg(source).run()
}
