//! `agent-run service`

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::time::Duration;

use agent_run_daemon::protocol::Condition;
use agent_run_daemon::units::{self, Declaration};
use anyhow::{Context, Result, ensure};
use clap::Subcommand;
use serde_json::json;

use crate::args::Options;
use crate::control::survey;
use crate::output::{Output, tell};
use crate::setting::recipe;
use crate::source::Source;

const UNITS: &str = "/etc/systemd/system";

#[derive(Subcommand)]
pub enum Task {
    /// Print the systemd units for a service file
    Units { file: PathBuf },
    /// Install those units, and start the service now and at each boot; takes root
    Install { file: PathBuf },
    /// Stop a service, and remove its units; takes root
    Remove { name: String },
    /// Before each start: wait twice as long as before the last, unless that run lasted
    #[command(hide = true)]
    BackOff { first: u64, most: u64 },
    /// After each health check: restart the instance once enough have failed in a row
    #[command(hide = true)]
    Checked { instance: u8, failures: u64 },
}

pub fn perform(options: &Options, task: Task) -> Result<i32> {
    let mut output = Output::new();
    match task {
        Task::Units { file } => {
            for (name, text) in Declaration::read(&file)?.units(&std::env::current_exe()?)? {
                match options.json {
                    true => output.json(&json!({ "name": name, "text": text }))?,
                    false => output.lines(format!("# {name}\n{text}\n").lines())?,
                }
            }
        }
        Task::Install { file } => output.line(format!("started {}", install(options, &file)?))?,
        Task::Remove { name } => {
            require_root()?;
            units::check_name(&name)?;
            let target = units::target(&name);
            ensure!(
                Path::new(UNITS).join(&target).exists(),
                "no service called `{name}` is installed"
            );
            systemctl(&["disable", "--now", &target])?;
            clear(&name)?;
            systemctl(&["daemon-reload"])?;
            output.line(format!("removed {target}"))?
        }
        Task::BackOff { first, most } => back_off(first, most)?,
        Task::Checked { instance, failures } => checked(options, instance, failures)?,
    }
    output.finish(true)
}

fn systemctl(args: &[&str]) -> Result<()> {
    let output = Command::new("systemctl").args(args).output().context("services need systemd")?;
    let said = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "`systemctl {}` failed: {}", args.join(" "), said.trim());
    Ok(())
}

fn require_root() -> Result<()> {
    ensure!(
        nix::unistd::geteuid().is_root(),
        "that takes root; `agent-run service units` only prints"
    );
    Ok(())
}

fn install(options: &Options, file: &Path) -> Result<String> {
    require_root()?;
    let service = Declaration::read(file)?;
    // What is wrong with the policy is better said now than in the journal.
    let (user, workspace) = (Some(service.user.clone()), Some(service.workspace.clone().into()));
    let recipe =
        recipe(&Options { policy: service.policy.clone(), user, workspace, ..options.clone() })?;
    recipe.compile(&recipe.layers()?)?;
    let (texts, target) = (service.units(&std::env::current_exe()?)?, units::target(&service.name));
    clear(&service.name)?;
    for (name, text) in texts {
        fs::write(Path::new(UNITS).join(&name), text)
            .with_context(|| format!("cannot write {UNITS}/{name}"))?;
    }
    systemctl(&["daemon-reload"])?;
    systemctl(&["enable", "--now", &target]).map(|()| target)
}

/// Stops a service's instances, and removes its files. Its target stays up, for those that need it.
fn clear(name: &str) -> Result<()> {
    systemctl(&["stop", &format!("agent-run-{name}@*.service")])?;
    let files = units::files(name).map(|file| Path::new(UNITS).join(file));
    files.iter().filter(|file| file.exists()).try_for_each(fs::remove_file)?;
    let kept = (1..=u8::MAX).map(|instance| units::runtime_directory(name, instance));
    for directory in kept {
        _ = fs::remove_file(directory.with_added_extension("failures"));
        if directory.exists() {
            fs::remove_dir_all(directory)?;
        }
    }
    Ok(())
}

fn number_in(path: &Path) -> Option<u64> {
    fs::read_to_string(path).ok()?.parse().ok()
}

/// systemd has this itself only from version 254. The file's time is that of the last start.
fn back_off(first: u64, most: u64) -> Result<()> {
    let path =
        Path::new(&std::env::var_os("RUNTIME_DIRECTORY").context("this is for systemd to run")?)
            .join("back-off");
    let lasted = path.metadata().and_then(|it| it.modified()).ok().and_then(|at| at.elapsed().ok());
    let wait = match number_in(&path) {
        None => 0,
        Some(_) if lasted.is_some_and(|it| it.as_secs() > most) => first,
        Some(before) => before.saturating_mul(2).clamp(first.min(most), most),
    };
    if wait > 0 {
        tell(&[format!("agent-run: starting again in {wait} s")]);
    }
    std::thread::sleep(Duration::from_secs(wait));
    Ok(fs::write(path, wait.to_string())?)
}

fn checked(options: &Options, instance: u8, failures: u64) -> Result<()> {
    let name = options.name.as_ref().context("this is for systemd to run")?;
    let path = units::runtime_directory(name, instance).with_added_extension("failures");
    // A restart would undo a pause, and a paused run cannot pass.
    let is_paused = || {
        let live = Source::open(options)
            .and_then(|mut source| survey(options, &mut source))
            .unwrap_or_default();
        live.iter().any(|(_, it)| it.condition != Condition::Running)
    };
    let has_failed =
        std::env::var("SERVICE_RESULT").is_ok_and(|it| it != "success") && !is_paused();
    let failed = if has_failed { number_in(&path).unwrap_or(0) + 1 } else { 0 };
    fs::write(path, (failed % failures.max(1)).to_string())?;
    if failed < failures {
        return Ok(());
    }
    tell(&[format!(
        "agent-run: restarting {name} {instance}, which has failed {failed} health checks in a row"
    )]);
    systemctl(&["try-restart", "--no-block", &format!("agent-run-{name}@{instance}.service")])
}
