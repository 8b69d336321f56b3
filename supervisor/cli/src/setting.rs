//! From the options and the environment to the recipe for a policy.

use std::env;
use std::path::{Path, PathBuf};

use agent_run_policy::{Context, Key, Selection, find_workspace};
use agent_run_runner::{Recipe, User};
use anyhow::{Context as _, Result, ensure};

use crate::args::Options;

pub fn recipe(options: &Options) -> Result<Recipe> {
    let (mut context, user) = outside_any_project(options)?;
    context.workspace = match &options.workspace {
        None => find_workspace(&context.cwd, &context.home)?,
        Some(named) => named
            .canonicalize()
            .with_context(|| format!("cannot use the workspace {}", named.display()))?,
    };
    ensure!(
        context.workspace.is_dir(),
        "the workspace {} is not a directory",
        context.workspace.display()
    );
    Ok(Recipe { context, user, selection: selection(options) })
}

pub fn selection(options: &Options) -> Selection {
    let lists = [
        (Key::Read, &options.read),
        (Key::Write, &options.write),
        (Key::Deny, &options.deny),
        (Key::NetAllow, &options.net),
    ];
    let flags = lists
        .into_iter()
        .flat_map(|(key, entries)| entries.iter().map(move |entry| (key, entry.clone())))
        .chain(options.service.then(|| (Key::EnvPass, agent_run_daemon::units::INSTANCE.into())))
        .collect();
    Selection { policies: options.policy.clone(), project: true, flags, learning: false }
}

/// The invoking user's context, but for its workspace.
pub fn own_context() -> Result<Context> {
    let own_home = env::home_dir()
        .filter(|home| home.is_absolute())
        .context("HOME is not set to an absolute path")?;
    let base = |variable, fallback| {
        env::var_os(variable)
            .map(PathBuf::from)
            .filter(|it| it.is_absolute())
            .unwrap_or_else(|| own_home.join(fallback))
    };
    Ok(Context {
        cwd: env::current_dir().context("cannot find the current directory")?,
        workspace: PathBuf::new(),
        env: env::vars_os().collect(),
        state_dir: base("XDG_STATE_HOME", ".local/state").join("agent-run"),
        cache_dir: base("XDG_CACHE_HOME", ".cache").join("agent-run"),
        stdin: redirected_input(),
        home: own_home,
    })
}

/// The same for the user whom a run would be started as.
pub fn outside_any_project(options: &Options) -> Result<(Context, Option<User>)> {
    let mut context = own_context()?;
    let user = options.user.as_deref().map(User::find).transpose()?;
    if let Some(user) = &user {
        // The record stays root's, where the user cannot change it. What points into root's home goes.
        let roots = std::mem::replace(&mut context.home, user.home.clone());
        context.env.retain(|name, value| {
            name == "PATH" || roots.parent().is_none() || !Path::new(value).starts_with(&roots)
        });
        context.env.extend(["USER", "LOGNAME"].map(|name| (name.into(), user.name.clone().into())));
        context.cache_dir = user.home.join(".cache/agent-run");
    }
    Ok((context, user))
}

fn redirected_input() -> Option<PathBuf> {
    let path = std::fs::read_link("/proc/self/fd/0")
        .ok()
        .filter(|path| path.is_absolute() && !path.starts_with("/dev"))?;
    // A here-document is a file that has been unlinked.
    Some(
        path.to_str()
            .and_then(|it| it.strip_suffix(" (deleted)"))
            .map_or(path.clone(), PathBuf::from),
    )
}
