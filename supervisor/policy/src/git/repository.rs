//! What the workspace's repository and the user's git settings say, read once at launch.

use std::fs::{self, File};
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::ControlFile;
use super::config::{self, Setting};
use super::harmless::is_preference;
use crate::glob::{PathGlob, escape};
use crate::{Context, Key, Origin, Rule};

/// Git's own limit on nested includes.
const MAX_DEPTH: usize = 10;
const MAX_FILES: usize = 100;
const MAX_BYTES: u64 = 1 << 20;

#[derive(Default)]
pub(crate) struct Repository {
    /// The git directory and the one that it shares with other work trees, resolved.
    directories: Option<(PathBuf, PathBuf)>,
    /// Every settings file that git reads here, or would if it existed.
    files: Vec<PathBuf>,
    global: Vec<Setting>,
    local: Vec<Setting>,
}

impl Repository {
    pub fn discover(context: &Context) -> Repository {
        let mut repository =
            Repository { directories: directories(&context.workspace), ..Repository::default() };
        let config_home = context.place("XDG_CONFIG_HOME", ".config");
        let global = match context.var("GIT_CONFIG_GLOBAL") {
            Some(path) => vec![context.cwd.join(path)],
            None => vec![config_home.join("git/config"), context.home.join(".gitconfig")],
        };
        repository.global =
            global.into_iter().flat_map(|path| repository.read(path, context, 0)).collect();
        let local = repository
            .directories
            .clone()
            .map(|(own, common)| [common.join("config"), own.join("config.worktree")]);
        repository.local = local
            .into_iter()
            .flatten()
            .flat_map(|path| repository.read(path, context, 0))
            .collect();
        repository
    }

    fn read(&mut self, path: PathBuf, context: &Context, depth: usize) -> Vec<Setting> {
        if depth > MAX_DEPTH || self.files.len() > MAX_FILES {
            return Vec::new();
        }
        self.files.push(path.clone());
        let base = path.parent().unwrap_or(&path);
        let mut settings = Vec::new();
        for setting in read_small(&path).and_then(|bytes| config::parse(&bytes)).unwrap_or_default()
        {
            if matches!(setting.section.as_str(), "include" | "includeif") && setting.name == "path"
            {
                // Read even when its condition fails today, so that the file is protected.
                let included = self.read(expand(setting.text(), base, context), context, depth + 1);
                if setting.subsection.as_deref().is_none_or(|it| self.meets(it, base, context)) {
                    settings.extend(included);
                }
            } else {
                settings.push(setting);
            }
        }
        settings
    }

    fn meets(&self, condition: &str, base: &Path, context: &Context) -> bool {
        let Some(("gitdir" | "gitdir/i", pattern)) = condition.split_once(':') else {
            return false;
        };
        let anchored = pattern.starts_with(['/', '~']) || pattern.starts_with("./");
        let pattern = if anchored { pattern.to_owned() } else { format!("/**/{pattern}") };
        let base =
            Context { workspace: base.into(), home: context.home.clone(), ..Context::default() };
        let globs = PathGlob::parse(&pattern, &base).unwrap_or_default();
        self.directories.as_ref().is_some_and(|(own, _)| globs.iter().any(|glob| glob.covers(own)))
    }

    /// The git directory, if the workspace's repository keeps it elsewhere.
    pub fn outside(&self, workspace: &Path) -> Option<&Path> {
        let (own, common) = self.directories.as_ref()?;
        // A `.git` that came with the workspace must not open up some other project's repository.
        let setting = |name| self.local.iter().rfind(|it| it.is("core", name)).map(Setting::text);
        let points_back = |from: &Path, text: &str, to: &Path| {
            from.join(text.trim_end()).canonicalize().is_ok_and(|it| it == to)
        };
        let ours = if own != common {
            let back =
                read_small(&own.join("gitdir")).and_then(|bytes| String::from_utf8(bytes).ok());
            own.starts_with(common)
                && !own.starts_with(workspace)
                && back.is_some_and(|back| points_back(own, &back, &workspace.join(".git")))
        } else if let Some(tree) = setting("worktree") {
            points_back(own, tree, workspace)
        } else {
            !own.ends_with(".git") && setting("bare") == Some("false") && indexes(own, workspace)
        };
        (ours && !common.starts_with(workspace) && !workspace.starts_with(common)).then_some(common)
    }

    /// Rules for what the built-in patterns cannot know: this repository's own places.
    pub fn rules(&self, context: &Context, origin: &Origin) -> Vec<Rule> {
        let mut rules = Vec::new();
        let mut add = |negated, path: &Path, beneath: &str| {
            let text = escape(path.as_os_str().as_bytes()) + beneath;
            rules.push(Rule {
                when: None,
                role: None,
                key: Key::Readonly,
                text,
                negated,
                program: None,
                origin: origin.clone(),
            });
        };
        let common = self.directories.as_ref().map(|(_, common)| common);
        let by_pattern = |path: &Path| path.iter().any(|name| name == ".git");
        if let Some(common) =
            common.filter(|it| !by_pattern(it) && !context.workspace.starts_with(it))
        {
            add(true, common, "/**/HEAD");
            add(false, common, "/**/{config,config.worktree,commondir,hooks/*}");
            add(true, common, "/**/hooks/*.sample");
            add(false, common, "/**/hooks/*.sample/*");
        }
        for file in self
            .files
            .iter()
            .filter(|it| !by_pattern(it) || ControlFile::at(it).is_none() || it.is_symlink())
        {
            add(false, file, "");
        }
        let chosen = self
            .global
            .iter()
            .chain(&self.local)
            .filter(|it| it.is("core", "hookspath") && !it.text().is_empty());
        let chosen = chosen.map(|setting| expand(setting.text(), &context.workspace, context));
        for hooks in chosen.chain(common.map(|it| it.join("hooks"))) {
            if !hooks.parent().is_some_and(|it| it.ends_with(".git"))
                || !hooks.ends_with("hooks")
                || hooks.is_symlink()
            {
                add(false, &hooks, "/*");
            }
            // husky's stubs call the scripts beside their directory.
            if let Some(scripts) = hooks.parent().filter(|_| hooks.ends_with(".husky/_")) {
                add(false, scripts, "/*");
            }
            let entries = fs::read_dir(&hooks).into_iter().flatten().flatten().take(MAX_FILES);
            for link in entries.filter(|entry| entry.file_type().is_ok_and(|it| it.is_symlink())) {
                add(false, &link.path(), "");
            }
        }
        rules
    }

    /// A global settings file with the user's name and habits, and none of their tokens or commands.
    pub fn identity(&self) -> Vec<u8> {
        self.global
            .iter()
            .filter(|it| is_preference(it))
            .map(Setting::render)
            .collect::<String>()
            .into()
    }

    /// Where the repository's remotes are fetched from and pushed to.
    pub fn remotes(&self) -> impl Iterator<Item = &str> {
        let is_url =
            |it: &&Setting| it.section == "remote" && matches!(&*it.name, "url" | "pushurl");
        self.local.iter().filter(is_url).map(Setting::text)
    }

    /// The user's global ignore patterns.
    pub fn ignores(&self, context: &Context) -> Vec<u8> {
        let chosen = self.global.iter().rfind(|it| it.is("core", "excludesfile"));
        let path = match chosen {
            Some(setting) => expand(setting.text(), &context.home, context),
            None => context.place("XDG_CONFIG_HOME", ".config").join("git/ignore"),
        };
        read_small(&path).unwrap_or_default()
    }
}

fn directories(workspace: &Path) -> Option<(PathBuf, PathBuf)> {
    let follow =
        |kind: ControlFile, path: &Path| kind.target(path, &read_small(path)?)?.canonicalize().ok();
    let dot_git = workspace.join(".git");
    let own = if dot_git.is_dir() {
        dot_git.canonicalize().ok()?
    } else {
        follow(ControlFile::GitLink, &dot_git)?
    };
    let common =
        follow(ControlFile::CommonDir, &own.join("commondir")).unwrap_or_else(|| own.clone());
    Some((own, common))
}

/// Whether the index in `directory` is of this very work tree: it holds the times of one of its files,
/// and nobody can choose a file's change time. A repository with no commit yet has nothing to lose.
fn indexes(directory: &Path, workspace: &Path) -> bool {
    let Some(index) = read_small(&directory.join("index")) else {
        let no_branch =
            fs::read_dir(directory.join("refs/heads")).is_ok_and(|mut it| it.next().is_none());
        return no_branch && !directory.join("packed-refs").exists();
    };
    let entries = fs::read_dir(workspace).into_iter().flatten().flatten().take(MAX_FILES);
    entries.filter_map(|entry| entry.metadata().ok()).any(|it| {
        let times = [it.ctime(), it.ctime_nsec(), it.mtime(), it.mtime_nsec()]
            .map(|part| (part as u32).to_be_bytes());
        index.windows(size_of_val(&times)).any(|window| window == times.as_flattened())
    })
}

fn expand(text: &str, base: &Path, context: &Context) -> PathBuf {
    text.strip_prefix("~/").map_or_else(|| base.join(text), |rest| context.home.join(rest))
}

/// A regular file's content. The workspace could offer a FIFO or a device instead.
pub(crate) fn read_small(path: &Path) -> Option<Vec<u8>> {
    let mut bytes = Vec::new();
    File::open(Some(path).filter(|path| path.is_file())?)
        .ok()?
        .take(MAX_BYTES)
        .read_to_end(&mut bytes)
        .ok()?;
    Some(bytes)
}
