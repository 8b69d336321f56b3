//! Path rules, resolved on the host.

use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use crate::glob::{Part, PathGlob};
use crate::resolve::{Kind, Link, Resolved, Resolver};
use crate::{Context, Error, Key, Rule};

/// One alternative of a rule, with its literal prefix resolved.
#[derive(Clone, Debug)]
pub struct Located {
    pub written: PathGlob,
    pub found: Resolved,
}

impl Located {
    pub fn glob(&self) -> PathGlob {
        PathGlob { prefix: self.found.path.clone(), rest: self.written.rest.clone() }
    }

    pub fn is_literal(&self) -> bool {
        self.written.rest.is_empty()
    }
}

#[derive(Clone, Debug)]
pub struct PathRule {
    pub rule: Rule,
    pub places: Vec<Located>,
}

impl PathRule {
    pub fn locate(rule: &Rule, context: &Context, resolver: &Resolver) -> Result<PathRule, Error> {
        let globs = PathGlob::parse(&rule.text, context).map_err(|error| error.at(&rule.origin))?;
        let locate =
            |written: PathGlob| Located { found: resolver.resolve(&written.prefix), written };
        let mut places: Vec<_> = globs.into_iter().map(locate).collect();
        if matches!(rule.key, Key::Private | Key::Cache) && !places.iter().all(Located::is_literal)
        {
            let error =
                Error::new(format!("`{}` takes directories, not patterns", rule.key.name()));
            return Err(error.help("name each directory").at(&rule.origin));
        }
        if rule.key.restricts() && !rule.negated {
            let linked: Vec<_> =
                places.iter().filter_map(|it| linked_instance(it, context, resolver)).collect();
            places.extend(linked);
        }
        Ok(PathRule { rule: rule.clone(), places })
    }

    /// The globs to match. A restriction also covers its path as written, in case a symlink on the
    /// way is replaced by the real thing.
    pub fn globs(&self) -> Vec<PathGlob> {
        let mut globs: Vec<_> = self.places.iter().map(Located::glob).collect();
        if !self.rule.loosens() {
            let linked = self.places.iter().filter(|place| !place.found.links.is_empty());
            globs.extend(linked.map(|place| place.written.clone()));
        }
        globs
    }
}

/// For `**/name`: the workspace's own `name`, if that is a symlink, since its target is what
/// people mean. Deeper ones would take a scan to find.
fn linked_instance(place: &Located, context: &Context, resolver: &Resolver) -> Option<Located> {
    let (Part::Any, names) = place.written.rest.split_first()? else { return None };
    let mut path =
        context.workspace.starts_with(&place.found.path).then(|| context.workspace.clone())?;
    for name in names {
        path.push(Path::new(std::str::from_utf8(&name.literal()?).ok()?));
    }
    let found = resolver.resolve(&path);
    // What a `.git` link leads to gets finer rules of its own.
    let followed = !found.links.is_empty() && !path.ends_with(".git") && found.kind != Kind::Device;
    followed.then(|| Located { written: PathGlob::exactly(path), found })
}

/// Keeps a built-in `/**/name` from matching above the workspace, where it would cover all of it:
/// agents keep work trees in places such as `~/.codex`. It starts at each granted tree instead.
pub fn anchor_builtins(rules: &mut [PathRule], context: &Context) {
    let grants = rules
        .iter()
        .filter(|it| it.rule.may_write() || (it.rule.key == Key::Read && !it.rule.negated));
    let trees: Vec<_> =
        grants.flat_map(|it| &it.places).map(|place| place.found.path.clone()).collect();
    for rule in rules.iter_mut().filter(|it| it.rule.origin.is_in("workspace")) {
        let too_high =
            |place: &mut Located| !place.is_literal() && place.written.covers(&context.workspace);
        for place in rule.places.extract_if(.., too_high).collect::<Vec<_>>() {
            let others = trees.iter().filter(|tree| !context.workspace.starts_with(tree));
            let start = |path: &PathBuf| Located {
                found: Resolved { path: path.clone(), ..place.found.clone() },
                ..place.clone()
            };
            rule.places.extend(others.chain([&context.workspace]).map(start));
        }
    }
}

/// Rules go by spelling, so where `.ENV` opens `.env` they cannot be enforced.
pub fn refuse_case_folding(rules: &[PathRule]) -> Result<(), Error> {
    let folds = |path: &Path| {
        let name = path.file_name().unwrap_or_default();
        let other = [name.to_ascii_uppercase(), name.to_ascii_lowercase()]
            .into_iter()
            .find(|it| it != name);
        let identity = |path: &Path| path.symlink_metadata().ok().map(|it| (it.dev(), it.ino()));
        other
            .and_then(|other| identity(&path.with_file_name(other)))
            .is_some_and(|it| Some(it) == identity(path))
    };
    let checked = |it: &&PathRule| {
        it.rule.may_write() || (it.rule.key == Key::Read && !it.rule.origin.is_builtin())
    };
    for PathRule { rule, places } in rules.iter().filter(checked).filter(|it| !it.rule.negated) {
        let mut trees =
            places.iter().filter(|it| it.found.kind == Kind::Directory).map(|it| &it.found.path);
        if let Some(tree) = trees.find(|tree| folds(tree) || folds(&tree.join(".git"))) {
            let error = Error::new(format!(
                "{} ignores letter case, so no rule on a name could hold there",
                tree.display()
            ));
            return Err(error
                .help("move it to a file system that tells cases apart")
                .at(&rule.origin));
        }
    }
    Ok(())
}

/// The trees in which this run, and so perhaps an earlier one, can make symlinks.
pub struct WritableTrees(Vec<PathBuf>);

impl WritableTrees {
    pub fn new(rules: &[PathRule], context: &Context) -> WritableTrees {
        let grants = || {
            let grants = rules.iter().filter(|it| it.rule.may_write());
            grants.flat_map(|it| &it.places).filter(|place| place.is_literal())
        };
        let trees = |places: &mut dyn Iterator<Item = &Located>| {
            let mut trees: Vec<_> = places.map(|place| place.found.path.clone()).collect();
            trees.push(context.workspace.clone());
            trees.sort_unstable();
            trees.dedup_by(|later, earlier| later.starts_with(earlier));
            WritableTrees(trees)
        };
        // A grant through a planted symlink must not vouch for itself.
        let claimed = trees(&mut grants());
        let sound = |place: &&Located| place.found.links.iter().all(|link| !claimed.hold(&link.at));
        trees(&mut grants().filter(sound))
    }

    pub fn hold(&self, path: &Path) -> bool {
        let after = self.0.partition_point(|tree| tree.as_path() <= path);
        after.checked_sub(1).is_some_and(|index| path.starts_with(&self.0[index]))
    }

    /// The first symlink on the way to `found` that an agent could have made.
    pub fn planted<'a>(&self, found: &'a Resolved) -> Option<&'a Link> {
        found.links.iter().find(|link| self.hold(&link.at))
    }

    /// Keeps symlinks that an agent could have made from widening `rule`.
    pub fn distrust_links(&self, rule: &mut PathRule) -> Result<(), Error> {
        if !rule.rule.loosens() && !rule.rule.may_write() {
            return Ok(());
        }
        let mut kept = Vec::with_capacity(rule.places.len());
        for place in rule.places.drain(..) {
            match self.planted(&place.found) {
                None => kept.push(place),
                // A `!` that lifts a restriction applies to the path as it is spelled, or not at all.
                Some(_) if rule.rule.negated || rule.rule.origin.is_builtin() => {}
                Some(_) if self.hold(&place.found.path) => kept.push(place),
                Some(link) => {
                    return Err(planted_error(link, &place.found.path).at(&rule.rule.origin));
                }
            }
        }
        rule.places = kept;
        Ok(())
    }
}

pub fn planted_error(link: &Link, destination: &Path) -> Error {
    let (at, destination) = (link.at.display(), destination.display());
    Error::new(format!(
        "this leads to {destination} through the symlink {at}, which an earlier run could have made"
    ))
    .help(format!("if you mean it, name {destination} itself"))
}
