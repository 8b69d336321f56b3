//! From located rules to tables.

use std::path::Path;

use agent_run_matcher::{Entry, List};

use super::grant::PathRule;
use super::{FileRules, Listed, PROBE};
use crate::automaton::Builder;
use crate::exec::ExecRules;
use crate::glob::PathGlob;
use crate::resolve::Resolver;
use crate::secret::{Provider, Secret};
use crate::view::{BUNDLE, RETIRED, View};
use crate::{Context, Error, Key, Layers, Mode, PROJECT_POLICY, Rule};

pub(crate) fn compile(
    layers: &Layers,
    rules: &[PathRule],
    exec: &ExecRules,
    secrets: &[Secret],
    view: &View,
    context: &Context,
    resolver: &Resolver,
) -> Result<FileRules, Error> {
    let mut table = Table { context, entries: Vec::new() };
    let audit = matches!(layers.document.mode, Some((Mode::Audit, _)));
    for located in rules {
        let (rule, globs) = (&located.rule, located.globs());
        // Audit mode relaxes `deny`, but for credentials that no later rule has lifted.
        if audit && rule.key == Key::Deny && (rule.negated || rule.origin.is_in("credentials")) {
            let lifts_everywhere = rule.negated && rule.origin.is_builtin();
            if !lifts_everywhere {
                table.add(List::CeilingDeny, rule, globs.clone());
            }
        }
        match rule.key {
            Key::Read => table.add(List::Read, rule, globs),
            Key::Write => table.add(List::Write, rule, globs),
            Key::Readonly => table.add(List::Readonly, rule, globs),
            Key::Ask => table.add(List::Ask, rule, globs),
            Key::Deny => table.add(List::Deny, rule, globs),
            _ => {}
        }
    }
    table.add_ceiling(layers, resolver)?;
    table.entries.extend(exec.denied_programs());
    for Secret { from, origin, .. } in secrets {
        if let Provider::File(path) = from {
            let rule = Rule::new(Key::Deny, &path.to_string_lossy(), origin.clone());
            table.add(List::CeilingDeny, &rule, every_name(path, resolver).collect());
        }
    }
    let has_read_exceptions = table.entries.iter().any(limits_reading);

    table.add_guards(layers, resolver);
    for (rule, glob) in &view.scratch {
        table.add(List::Scratch, rule, vec![glob.clone()]);
    }

    let mut builder = Builder::default();
    for (index, Listed { list, rule, globs }) in table.entries.iter().enumerate() {
        let entry = Entry::new(index as u32, rule.negated);
        // Built-in rules protect the host, and the run's own files never reach it.
        let entry = if rule.origin.is_builtin() && !is_probe(globs) {
            entry.sparing_scratch()
        } else {
            entry
        };
        for glob in globs {
            builder.add(glob, &context.workspace, *list, entry);
        }
    }
    let mut automaton = builder.build(context).map_err(|error| blame(error, &table.entries))?;
    let after = super::after::compile(
        [&layers.document, &layers.ceiling],
        &mut table.entries,
        exec,
        context,
        resolver,
    )?;
    automaton.unstored.extend(after.all().flat_map(|it| it.unstored.clone()));
    Ok(FileRules {
        automaton,
        after,
        entries: table.entries,
        has_read_exceptions,
        workspace: context.workspace.clone(),
        home: resolver.resolve(&context.home).path,
        ungranted: [Key::Read, Key::Write].map(|key| layers.document.cite(key)),
        ungranted_by_host: [Key::Read, Key::Write].map(|key| layers.ceiling.cite(key)),
    })
}

/// Points at the rule with the most wildcards, as the likeliest cause of too large a DFA.
fn blame(error: Error, entries: &[Listed]) -> Error {
    let own = entries.iter().map(|it| &it.rule).filter(|rule| !rule.origin.is_builtin());
    match own.max_by_key(|rule| rule.text.matches(['*', '?', '[']).count()) {
        Some(rule) => error.at(&rule.origin),
        None => error,
    }
}

/// The file, and each symlink on the way to it. A link's own path is all that a rule on it covers.
fn every_name(path: &Path, resolver: &Resolver) -> impl Iterator<Item = PathGlob> + use<> {
    let found = resolver.resolve(path);
    found.links.into_iter().map(|link| link.at).chain([found.path]).map(PathGlob::exactly)
}

fn is_probe(globs: &[PathGlob]) -> bool {
    globs.first().is_some_and(|glob| glob.prefix == Path::new(PROBE))
}

fn limits_reading(Listed { list, rule, globs }: &Listed) -> bool {
    match list {
        List::Read | List::Write => rule.negated || globs.iter().any(|glob| !glob.rest.is_empty()),
        List::CeilingRead => !rule.origin.is_builtin(),
        List::Readonly | List::CeilingReadonly | List::CeilingWrite => false,
        _ => !rule.negated,
    }
}

struct Table<'a> {
    context: &'a Context,
    entries: Vec<Listed>,
}

impl Table<'_> {
    fn add(&mut self, list: List, rule: &Rule, globs: Vec<PathGlob>) {
        self.entries.push(Listed { list, rule: rule.clone(), globs });
    }

    fn add_ceiling(&mut self, layers: &Layers, resolver: &Resolver) -> Result<(), Error> {
        let ceiling = &layers.ceiling;
        let declared = |key| ceiling.declared(key);
        for rule in &ceiling.rules {
            let lists: &[List] = match rule.key {
                Key::Read if declared(Key::Write).is_none() => {
                    &[List::CeilingRead, List::CeilingWrite]
                }
                Key::Read => &[List::CeilingRead],
                Key::Write => &[List::CeilingWrite],
                Key::Readonly => &[List::CeilingReadonly],
                Key::Ask => &[List::CeilingAsk],
                Key::Deny => &[List::CeilingDeny],
                _ => continue,
            };
            let mut located = PathRule::locate(rule, self.context, resolver)?;
            // The user decides what is in HOME and the workspace, and must not stretch a grant by it.
            let users = |path: &Path| {
                path.starts_with(&self.context.home) || path.starts_with(&self.context.workspace)
            };
            let stretched = |at: &Path| rule.loosens() && users(at) && at != self.context.home;
            located
                .places
                .retain(|place| !place.found.links.iter().any(|link| stretched(&link.at)));
            lists.iter().for_each(|list| self.add(*list, rule, located.globs()));
        }
        let everything = || vec![PathGlob::exactly("/")];
        let open = Rule::guard(Key::Read, "the host's policy sets no limit");
        match (declared(Key::Read), declared(Key::Write)) {
            (None, None) => self.add(List::CeilingWrite, &open, everything()),
            (None, Some(_)) => self.add(List::CeilingRead, &open, everything()),
            // An empty list grants nothing, and is an exception to reading like any other.
            (Some(origin), _) => {
                self.add(List::CeilingRead, &Rule::new(Key::Read, "", origin.clone()), vec![])
            }
        }
        Ok(())
    }

    /// What holds in every run. These come last, so that no `!` lifts them.
    fn add_guards(&mut self, layers: &Layers, resolver: &Resolver) {
        let context = self.context;
        let mut guard = |list, key, reason, paths: &mut dyn Iterator<Item = &Path>| {
            let globs = paths.flat_map(|path| every_name(path, resolver));
            self.entries.push(Listed {
                list,
                rule: Rule::guard(key, reason),
                globs: globs.collect(),
            });
        };
        let sealed: Vec<_> = context.sealed().into_iter().chain([RETIRED.into()]).collect();
        let project = context.workspace.join(PROJECT_POLICY);
        let mut policies = layers.files().chain([&project, Path::new("/etc/agent-run")]);
        let mut kernel = ["/proc", "/sys"].map(Path::new).into_iter();
        guard(
            List::CeilingDeny,
            Key::Deny,
            "the record and other workspaces' caches are out of every run's reach",
            &mut sealed.iter().map(|it| it.as_path()),
        );
        guard(
            List::CeilingReadonly,
            Key::Readonly,
            "no run may change a policy that is in use",
            &mut policies,
        );
        guard(
            List::CeilingReadonly,
            Key::Readonly,
            "no run may change the kernel's settings",
            &mut kernel,
        );
        guard(
            List::Given,
            Key::Read,
            "every run may read /proc, its standard input and what agent-run gives it",
            &mut ["/proc", BUNDLE, crate::inside::DIRECTORY]
                .map(Path::new)
                .into_iter()
                .chain(context.stdin.as_deref()),
        );
        self.add(
            List::CeilingDeny,
            &Rule::guard(Key::Deny, "this file tests the decider"),
            vec![PathGlob::exactly(PROBE)],
        );
    }
}
