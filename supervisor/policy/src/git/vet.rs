//! Judging new content for the files that git has to be able to change.

use std::path::{Component, Path, PathBuf};

use super::config::{self, Setting};
use super::harmless::is_harmless;
use crate::Access;
use crate::files::FileRules;
use crate::view::leads_to_cache;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ControlFile {
    /// `config` or `config.worktree`
    Settings,
    /// `.git`, when it is a file that names the real directory
    GitLink,
    /// `commondir`
    CommonDir,
}

impl ControlFile {
    pub fn at(path: &Path) -> Option<ControlFile> {
        match path.file_name()?.to_str()? {
            "config" | "config.worktree" => Some(ControlFile::Settings),
            ".git" => Some(ControlFile::GitLink),
            "commondir" => Some(ControlFile::CommonDir),
            _ => None,
        }
    }

    /// The directory that a link or `commondir` file at `path` names, if it names one plainly.
    pub(super) fn target(self, path: &Path, content: &[u8]) -> Option<PathBuf> {
        let text = std::str::from_utf8(content).ok()?.trim_end_matches(['\n', '\r']);
        let text = if self == ControlFile::GitLink { text.strip_prefix("gitdir: ")? } else { text };
        join_plainly(path.parent()?, text)
    }
}

/// Joins a path whose `..` components all lead, so that no symlink can change where they go.
fn join_plainly(base: &Path, text: &str) -> Option<PathBuf> {
    let (mut out, mut descended) = (base.to_owned(), false);
    for component in Path::new(text).components() {
        match component {
            Component::ParentDir if descended => return None,
            Component::ParentDir => _ = out.pop(),
            Component::CurDir => {}
            _ => {
                out.push(component);
                descended = true;
            }
        }
    }
    (!text.is_empty() && !text.contains(char::is_control)).then_some(out)
}

/// A change to one control file.
pub struct Vetting<'a> {
    pub files: &'a FileRules,
    pub kind: ControlFile,
    pub path: &'a Path,
}

impl Vetting<'_> {
    /// Why the file may not go from `old` to `new`. `None` is a file that is not there.
    pub fn objection(&self, old: Option<&[u8]>, new: Option<&[u8]>) -> Option<String> {
        if self.kind != ControlFile::Settings {
            // Git writes no other `commondir`, and any other could come to mean something else.
            let in_worktrees =
                self.path.ancestors().nth(2).is_some_and(|it| it.ends_with("worktrees"));
            let plain = |content: &[u8]| match self.kind {
                ControlFile::CommonDir => in_worktrees && content.trim_ascii_end() == b"../..",
                _ => !leads_to_cache(content),
            };
            let sound = |content| {
                plain(content)
                    && self.kind.target(self.path, content).is_some_and(|it| self.is_guarded(&it))
            };
            return new
                .filter(|new| old != Some(new) && !sound(new))
                .map(|_| "it would not lead to a protected git directory".into());
        }
        let running = |content: Option<&[u8]>| {
            let settings = config::parse(content.unwrap_or_default())?;
            Some(
                settings
                    .into_iter()
                    .filter(|it| !is_harmless(it) && !self.is_own_worktree(it))
                    .collect::<Vec<_>>(),
            )
        };
        let (Some(old), Some(new)) = (running(old), running(new)) else {
            return Some("it is not plainly a git settings file".into());
        };
        let differs = (0..old.len().max(new.len())).find(|at| old.get(*at) != new.get(*at))?;
        let changed =
            new.iter().skip(differs).find(|it| !old[differs.min(old.len())..].contains(it));
        let changed = changed.or(old.get(differs)).or(new.get(differs))?;
        Some(format!("{} is not known to run nothing", changed.key()))
    }

    /// Whether `directory` is one of the run's, in which git's settings and hooks are protected.
    fn is_guarded(&self, directory: &Path) -> bool {
        let ruling = |name| self.files.ruling(&directory.join(name), Access::Write, false);
        ruling("HEAD").allowed
            && ["config", "commondir", "hooks/pre-commit"]
                .into_iter()
                .all(|name| self.files.is_git_guard(ruling(name)))
    }

    /// A submodule's directory names its work tree. The host's git writes there, so it must be a
    /// place that the run can write to anyway.
    fn is_own_worktree(&self, setting: &Setting) -> bool {
        let tree = self.path.parent().and_then(|directory| join_plainly(directory, setting.text()));
        setting.is("core", "worktree")
            && tree.is_some_and(|tree| {
                let walk = self.files.automaton.walk(&tree);
                walk.ruling(Access::Write, false).allowed
                    && !walk.in_scratch()
                    && self.path.ancestors().any(|dir| dir.ends_with("modules"))
                    && !tree.iter().any(|name| name == ".git")
            })
    }
}
