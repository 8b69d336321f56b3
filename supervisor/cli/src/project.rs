//! `agent-run init` and `agent-run trust`

use std::fs::File;
use std::io::{ErrorKind, Write};

use agent_run_policy::{PROJECT_POLICY, Selection, starter_policy};
use agent_run_runner::Recipe;
use anyhow::{Context, Result, bail};

use crate::args::Options;
use crate::output::Output;
use crate::setting::recipe;

pub fn init(options: &Options) -> Result<i32> {
    let workspace = recipe(options)?.context.workspace;
    let path = workspace.join(PROJECT_POLICY);
    match File::create_new(&path)
        .and_then(|mut file| file.write_all(starter_policy(&workspace).as_bytes()))
    {
        Err(error) if error.kind() == ErrorKind::AlreadyExists => {
            bail!("{} exists already; edit it, then run `agent-run trust`", path.display())
        }
        written => written.with_context(|| format!("cannot write {}", path.display()))?,
    }
    // None of its text came from the workspace.
    trust(options)
}

pub fn trust(options: &Options) -> Result<i32> {
    let recipe = Recipe {
        selection: Selection { project: true, ..Selection::default() },
        ..recipe(options)?
    };
    let layers = recipe.layers()?;
    let Some(project) = &layers.project else {
        bail!(
            "{} has no {PROJECT_POLICY}; `agent-run init` writes one",
            recipe.context.workspace.display()
        );
    };
    recipe.compile(&layers)?;
    agent_run_runner::trust(project)?;

    let mut output = Output::new();
    project.files.iter().try_for_each(|file| output.line(format!("trusted {}", file.display())))?;
    output.finish(true)
}
