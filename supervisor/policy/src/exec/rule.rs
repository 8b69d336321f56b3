//! One entry of `exec.allow`, `exec.ask` or `exec.deny`.

use std::ffi::OsStr;
use std::fs;
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

use super::Invocation;
use crate::files::FileRules;
use crate::files::grant::{Located, PathRule, WritableTrees};
use crate::glob::{PathGlob, Word, escape, literal};
use crate::resolve::Resolver;
use crate::{Access, Context, Error, Key, Rule};

#[derive(Debug, Serialize, Deserialize)]
pub struct ExecRule {
    pub rule: Rule,
    /// The program by name, if the rule gives one.
    pub name: Option<Word>,
    /// The program by path: as the rule gives it, or where PATH leads, unless the name is in `exec.allow`.
    pub paths: Vec<PathGlob>,
    pub words: Vec<Word>,
}

/// Whether the agent cannot have chosen what is at `path`.
pub fn is_fixed(path: &Path, files: &FileRules) -> bool {
    // It may have done so before an [[after]] block took write away.
    !files.automaton.walk(path).ruling(Access::Write, false).is_possible()
}

pub fn spell_program(path: &Path) -> String {
    let glob = escape(path.as_os_str().as_bytes());
    if glob.contains([' ', '\\', '\'', '"', '#']) {
        shlex::try_quote(&glob).map_or_else(|_| glob.clone(), String::from)
    } else {
        glob
    }
}

impl ExecRule {
    pub fn parse(
        rule: &Rule,
        context: &Context,
        resolver: &Resolver,
        trees: &WritableTrees,
    ) -> Result<ExecRule, Error> {
        let words = shlex::split(&rule.text).unwrap_or_default();
        let Some((program, words)) = words.split_first() else {
            let error = Error::new("expected a program, then any words, with quotes that pair up");
            return Err(error.help("for example: \"git push --force*\""));
        };
        let words = words.iter().map(|word| Word::parse(word)).collect::<Result<Vec<_>, _>>()?;
        if program.contains('/') || program.starts_with(['~', '$']) {
            let mut located = PathRule::locate(
                &Rule { text: program.clone(), ..rule.clone() },
                context,
                resolver,
            )?;
            // A planted symlink is matched as the link that it is, and vouches for nothing else.
            let planted =
                |place: &mut Located| rule.loosens() && trees.planted(&place.found).is_some();
            let mut paths: Vec<_> =
                located.places.extract_if(.., planted).map(|place| place.written).collect();
            for place in &located.places {
                let link = place
                    .found
                    .links
                    .iter()
                    .find(|link| link.at.file_name() == place.written.prefix.file_name());
                match link
                    .filter(|link| place.is_literal() && is_multi_call(&link.at, &place.found.path))
                {
                    Some(link) => paths.push(PathGlob::exactly(&link.at)),
                    None => paths.push(place.glob()),
                }
            }
            return Ok(ExecRule { rule: rule.clone(), name: None, paths, words });
        }
        let name = Word::parse(program)?;
        let names =
            name.0.iter().filter(|_| rule.key != Key::ExecAllow).filter_map(|name| literal(name));
        let aliased = |path: PathBuf| {
            let found = resolver.resolve(&path);
            let planted = rule.loosens() && trees.planted(&found).is_some();
            let renamed = found.path.file_name() != path.file_name();
            (renamed && !planted && !is_multi_call(&path, &found.path))
                .then(|| PathGlob::exactly(found.path))
        };
        let search = context.search_path();
        let paths = names
            .filter_map(|name| find_program(OsStr::from_bytes(&name), search).and_then(aliased))
            .collect();
        Ok(ExecRule { rule: rule.clone(), name: Some(name), paths, words })
    }

    pub fn is_anything(&self) -> bool {
        self.words.is_empty() && self.name.as_ref().is_some_and(Word::is_anything)
    }

    pub fn matches(&self, call: &Invocation, files: &FileRules) -> bool {
        // The agent can give its own files any name, so there a name never earns it anything.
        let named = |path: &Path, name: &Word| {
            path.file_name().is_some_and(|it| name.matches(it.as_bytes()))
                && (!self.rule.loosens() || name.is_anything() || is_fixed(path, files))
        };
        let is_program = |path: &PathBuf| {
            self.name.as_ref().is_some_and(|name| named(path, name))
                || self.paths.iter().any(|glob| glob.covers(path))
        };
        let mut args = call.args.iter().map(|arg| arg.as_bytes());
        call.paths.iter().any(is_program)
            && self.words.iter().all(|word| match (self.rule.key, self.rule.negated) {
                (Key::ExecAllow, _) | (Key::ExecAsk, true) => {
                    args.next().is_some_and(|arg| word.matches(arg))
                }
                _ => args.any(|arg| word.matches(arg)),
            })
    }
}

/// The first executable file called `name` in the directories of `search`.
pub fn find_program(name: &OsStr, search: &OsStr) -> Option<PathBuf> {
    let mut candidates =
        std::env::split_paths(search).filter(|dir| dir.is_absolute()).map(|dir| dir.join(name));
    candidates.find(|path| is_program(path))
}

/// A program that is not installed is judged as if it were.
pub(crate) fn locate(name: &Path, search: &OsStr) -> PathBuf {
    find_program(name.as_os_str(), search).unwrap_or_else(|| Path::new("/usr/bin").join(name))
}

/// The first bytes of `path`, if it is a program.
pub(crate) fn head(path: &Path) -> Option<Vec<u8>> {
    let mut head = is_program(path).then(Vec::new)?;
    _ = File::open(path).and_then(|it| it.take(super::HEAD_LEN as u64).read_to_end(&mut head));
    Some(head)
}

pub fn is_program(path: &Path) -> bool {
    path.metadata().is_ok_and(|it| it.is_file() && it.permissions().mode() & 0o111 != 0)
}

/// Whether `file` is several programs, of which `link` names one. `python3 -> python3.11` is not.
fn is_multi_call(link: &Path, file: &Path) -> bool {
    let name = |path: &Path| path.file_name().unwrap_or_default().to_string_lossy().into_owned();
    let identity = |path: &Path| path.metadata().ok().map(|it| (it.dev(), it.ino()));
    if name(file).contains(&name(link)) || !is_program(file) {
        return false;
    }
    let wanted = identity(file);
    let mut siblings =
        link.parent().and_then(|dir| fs::read_dir(dir).ok()).into_iter().flatten().flatten();
    siblings.any(|entry| {
        Some(entry.file_name().as_os_str()) != link.file_name() && identity(&entry.path()) == wanted
    })
}
