//! `agent-run init` and `agent-run trust`

use std::fs::{self, File};
use std::io::{ErrorKind, Write};

use agent_run_policy::{PROJECT_POLICY, Selection, starter_policy};
use agent_run_recorder::Record;
use anyhow::{Context, Result, bail};

use crate::args::Options;
use crate::output::Output;
use crate::setting::Setting;

pub fn init(options: &Options) -> Result<i32> {
    let workspace = Setting::new(options)?.context.workspace;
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
    let setting = Setting {
        selection: Selection { project: true, ..Selection::default() },
        ..Setting::new(options)?
    };
    let layers = setting.layers()?;
    let Some(project) = &layers.project else {
        bail!(
            "{} has no {PROJECT_POLICY}; `agent-run init` writes one",
            setting.context.workspace.display()
        );
    };
    setting.compile(&layers)?;
    project.store.parent().into_iter().try_for_each(Record::prepare)?;
    fs::write(&project.store, &project.digest)
        .with_context(|| format!("cannot write {}", project.store.display()))?;

    let mut output = Output::new();
    project.files.iter().try_for_each(|file| output.line(format!("trusted {}", file.display())))?;
    output.finish(true)
}
