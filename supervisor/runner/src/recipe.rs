//! Where a run's policy comes from, so that it can be read again, and edited.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};

use agent_run_policy::{Context, Layers, Policy, Selection, Trust, add_lines};
use agent_run_recorder::Record;
use agent_run_sandbox::User;
use anyhow::{Context as _, Result};
use rustix::fs::{FallocateFlags, fallocate};
use rustix::io::Errno;

#[derive(Clone)]
pub struct Recipe {
    pub context: Context,
    pub user: Option<User>,
    pub selection: Selection,
}

impl Recipe {
    pub fn layers(&self) -> Result<Layers> {
        Ok(Layers::load(&self.selection, &self.context)?)
    }

    /// The layers, if the project's policy among them is as it was trusted.
    pub fn trusted_layers(&self) -> Result<Layers> {
        let layers = self.layers()?;
        layers.project.iter().try_for_each(Trust::check)?;
        Ok(layers)
    }

    pub fn compile(&self, layers: &Layers) -> Result<Policy> {
        self.as_user(|| Policy::compile(layers, self.context.clone()))
    }

    /// The policy that a run would enforce, with its layers.
    pub fn trusted_policy(&self) -> Result<(Policy, Layers)> {
        let layers = self.trusted_layers()?;
        Ok((self.compile(&layers)?, layers))
    }

    pub(crate) fn as_user(
        &self,
        compile: impl FnOnce() -> Result<Policy, agent_run_policy::Error>,
    ) -> Result<Policy> {
        let Some(user) = &self.user else { return Ok(compile()?) };
        let workspace = &self.context.workspace;
        let entered = user.impersonate(|| workspace.join(".").metadata())?;
        entered.with_context(|| {
            format!("{} cannot enter the workspace {}", user.name, workspace.display())
        })?;
        Ok(user.impersonate(compile)??)
    }

    /// Adds `lines` to the user's last policy file, which stays trusted if it was. Returns its path.
    pub fn amend(&self, lines: &str) -> Result<PathBuf> {
        let layers = self.trusted_layers()?;
        let (path, text) = layers
            .last_file()
            .context("there is no policy file to add it to; `agent-run init` writes one")?;
        let edited = add_lines(text, lines)?;
        replace(path, &edited).with_context(|| format!("cannot change {}", path.display()))?;
        let amended = self.layers()?;
        // What is trusted is our edit, and not one that came just after it.
        let expected =
            layers.texts().into_iter().map(|(_, it)| if it == text { edited.clone() } else { it });
        if amended.texts().into_iter().map(|(_, it)| it).eq(expected) {
            amended.project.iter().try_for_each(trust)?;
        }
        Ok(path.into())
    }
}

/// Accepts a project's policy as it was loaded.
pub fn trust(project: &Trust) -> Result<()> {
    project.store.parent().into_iter().try_for_each(Record::prepare)?;
    fs::write(&project.store, &project.digest)
        .with_context(|| format!("cannot write {}", project.store.display()))
}

/// In place: a new file beside it could be within a run's reach before it was renamed. An entry only
/// adds to the text, so room is made first, and a full disk changes nothing.
fn replace(path: &Path, text: &str) -> Result<()> {
    anyhow::ensure!(path.is_file(), "it is not a regular file");
    let file = fs::File::options().write(true).open(path)?;
    match fallocate(&file, FallocateFlags::KEEP_SIZE, 0, text.len() as u64) {
        Err(Errno::OPNOTSUPP) => {}
        reserved => reserved?,
    }
    file.write_all_at(text.as_bytes(), 0)?;
    file.set_len(text.len() as u64)?;
    Ok(file.sync_all()?)
}
