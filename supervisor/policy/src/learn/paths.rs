//! From many files to few grants.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use super::Use;
use crate::{Key, Policy};

/// A directory is granted whole once this many of its entries are wanted.
const ENOUGH: usize = 3;

/// How much of a tree is looked through for credentials before it is granted.
const MAX_LOOKED_AT: usize = 20_000;

/// In HOME, these hold the files of many programs.
const SHARED_IN_HOME: [&str; 7] =
    [".config", ".local", ".local/share", ".local/state", "Desktop", "Documents", "Downloads"];
const SHARED: [&str; 6] =
    ["/var/lib", "/var/log", "/var/tmp", "/var/spool", "/run/user", "/dev/shm"];

pub fn looks_secret(path: &Path) -> bool {
    const WORDS: [&str; 12] = [
        "secret",
        "secrets",
        "credential",
        "credentials",
        "token",
        "tokens",
        "password",
        "passwords",
        "auth",
        "apikey",
        "keyring",
        "cookies",
    ];
    const ENDINGS: [&str; 7] = ["pem", "key", "p12", "pfx", "kdbx", "keystore", "tfstate"];
    const CODE: [&str; 12] =
        ["py", "pyc", "js", "mjs", "ts", "rs", "go", "rb", "h", "c", "so", "md"];
    let name = path.file_name().unwrap_or_default().to_string_lossy().to_lowercase();
    let ending = name.rsplit_once('.').map_or("", |(_, ending)| ending);
    let is_named_so = name.split(|c: char| !c.is_alphanumeric()).any(|word| WORDS.contains(&word));
    let is_key =
        ["id_rsa", "id_ecdsa", "id_ed25519"].contains(&name.as_str()) || ENDINGS.contains(&ending);
    (is_key || (is_named_so && !CODE.contains(&ending))) && name != "cacert.pem" && !path.is_dir()
}

/// Whether to grant `directory` for the sake of a few of its entries would give much else away.
fn is_too_wide(directory: &Path, base: &Policy) -> bool {
    let home = base.files.home();
    let in_home = directory.strip_prefix(home).ok();
    let is_users_runtime = directory.parent() == Some(Path::new("/run/user"));
    directory.iter().count() <= 2
        || home.starts_with(directory)
        || base.context.workspace.starts_with(directory)
        || in_home.is_some_and(|it| SHARED_IN_HOME.iter().any(|name| it == Path::new(name)))
        || SHARED.iter().any(|it| directory == Path::new(it))
        || is_users_runtime
}

/// What looks like a credential in a tree, and is not denied. `None` if it is too large to tell.
fn secrets_in(directory: &Path, base: &Policy) -> Option<Vec<PathBuf>> {
    let (mut unvisited, mut found, mut budget) =
        (vec![directory.to_owned()], Vec::new(), MAX_LOOKED_AT);
    while let Some(directory) = unvisited.pop() {
        for entry in directory.read_dir().into_iter().flatten().flatten() {
            let path = entry.path();
            budget = budget.checked_sub(1)?;
            if entry.file_type().is_ok_and(|it| it.is_dir()) {
                unvisited.push(path);
            } else if looks_secret(&path) && !base.files.is_denied_as_credential(&path) {
                found.push(path);
            }
        }
    }
    Some(found)
}

#[derive(Default)]
pub struct Wanted {
    read: BTreeSet<PathBuf>,
    write: BTreeSet<PathBuf>,
    /// Directories that were listed, and directories in which names came or went.
    listed: BTreeSet<PathBuf>,
    changed: BTreeMap<PathBuf, BTreeSet<PathBuf>>,
    links: BTreeSet<PathBuf>,
}

impl Wanted {
    pub fn add(&mut self, path: &Path, how: Use, base: &Policy) {
        match (how, path.parent()) {
            (Use::Read, _) if path.is_dir() => {
                self.listed.extend((!is_too_wide(path, base)).then(|| path.into()))
            }
            (Use::Read, _) => _ = self.read.insert(path.into()),
            (Use::Create | Use::Remove, Some(parent)) => {
                _ = self.changed.entry(parent.into()).or_default().insert(path.into())
            }
            _ => _ = self.write.insert(path.into()),
        }
    }

    pub fn add_link(&mut self, path: &Path) {
        self.links.insert(path.into());
    }

    /// A directory that has to be granted comes with denials of the credentials in it. Also returns
    /// those that are too large to look through.
    pub fn generalise(mut self, base: &Policy) -> (Vec<(Key, PathBuf)>, Vec<PathBuf>) {
        let mut verdicts = BTreeMap::new();
        let mut is_fit = |directory: &Path| {
            let judge = || {
                !is_too_wide(directory, base)
                    && secrets_in(directory, base).is_some_and(|it| it.is_empty())
            };
            *verdicts.entry(directory.to_owned()).or_insert_with(judge)
        };
        // Names may differ the next time, as those of temporary files do.
        for (directory, entries) in self.changed {
            match is_fit(&directory) {
                true => self.write.extend([directory]),
                false => self.write.extend(entries.into_iter().filter(|it| it.exists())),
            }
        }
        self.read.extend(self.listed.iter().cloned());
        let write = collapse(self.write, &mut is_fit);
        let mut read = collapse(self.read, &mut is_fit);
        read.retain(|path| !is_within(path, &write));
        let is_given = |link: &PathBuf| is_within(link, &write) || is_within(link, &read);
        let links: Vec<_> = self.links.into_iter().filter(|link| !is_given(link)).collect();
        let resolved: BTreeSet<_> =
            links.iter().filter_map(|link| link.canonicalize().ok()).collect();
        read.retain(|path| !resolved.contains(path));
        read.extend(links);
        let (mut denied, mut doubtful) = (BTreeSet::new(), Vec::new());
        for directory in read.iter().chain(&write).filter(|it| it.is_dir() && !is_fit(it)) {
            match secrets_in(directory, base) {
                Some(secrets) => denied.extend(secrets),
                None => doubtful.push(directory.clone()),
            }
        }
        let lists = [(Key::Read, read), (Key::Write, write), (Key::Deny, denied)];
        (
            lists
                .into_iter()
                .flat_map(|(key, paths)| paths.into_iter().map(move |it| (key, it)))
                .collect(),
            doubtful,
        )
    }
}

fn is_within(path: &Path, trees: &BTreeSet<PathBuf>) -> bool {
    path.ancestors().any(|it| trees.contains(it))
}

/// A directory with enough wanted entries takes their place.
fn collapse(
    mut paths: BTreeSet<PathBuf>,
    is_fit: &mut impl FnMut(&Path) -> bool,
) -> BTreeSet<PathBuf> {
    let mut entries = BTreeMap::<PathBuf, BTreeSet<&Path>>::new();
    let wanted = paths.clone();
    for path in wanted.iter().flat_map(|path| path.ancestors()) {
        path.parent()
            .into_iter()
            .for_each(|parent| _ = entries.entry(parent.into()).or_default().insert(path));
    }
    for (directory, entries) in entries {
        if entries.len() >= ENOUGH && !is_within(&directory, &paths) && is_fit(&directory) {
            paths.insert(directory);
        }
    }
    let outermost =
        paths.iter().filter(|path| !path.parent().is_some_and(|it| is_within(it, &paths)));
    outermost.cloned().collect()
}
