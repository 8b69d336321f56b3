//! A policy, compiled for one invocation.

use std::collections::BTreeMap;
use std::ffi::OsString;

use crate::exec::ExecRules;
use crate::files::grant::{Located, PathRule, WritableTrees};
use crate::files::{self, FileRules};
use crate::git::Repository;
use crate::glob::PathGlob;
use crate::net::NetRules;
use crate::resolve::Resolver;
use crate::view::{Planner, View};
use crate::{Context, Error, Expectation, Key, Layers, Mode, OnViolation, Rule, env};

#[derive(Debug)]
pub struct Policy {
    pub mode: Mode,
    pub on_violation: OnViolation,
    pub files: FileRules,
    pub exec: ExecRules,
    pub net: NetRules,
    pub env: BTreeMap<OsString, OsString>,
    pub view: View,
    pub expectations: Vec<Expectation>,
    /// Every rule that a layer wrote, the host's last.
    pub rules: Vec<Rule>,
    pub context: Context,
}

impl Policy {
    pub fn compile(layers: &Layers, context: Context) -> Result<Policy, Error> {
        let documents @ [document, ceiling] = [&layers.document, &layers.ceiling];
        let resolver = Resolver::default();
        let identity = document.git_identity == Some(true);
        let guarded = document.rules.iter().any(|rule| rule.origin.is_in("git"));
        let repository = if identity || guarded {
            Repository::discover(&context)
        } else {
            Repository::default()
        };

        let mut paths = locate(&document.rules, &repository, &context, &resolver)?;
        let trees = WritableTrees::new(&paths, &context);
        paths.iter_mut().try_for_each(|rule| trees.distrust_links(rule))?;
        let exec = ExecRules::compile(documents, &context, &resolver, &trees)?;
        let net = NetRules::compile(documents, &context, &resolver, &trees)?;

        let home = resolver.resolve(&context.home);
        let mut planner = Planner::new(&paths, &context, &resolver);
        net.granted_sockets().for_each(|socket| planner.add_socket(socket));
        if identity {
            planner.add_default_text(&home.path.join(".gitconfig"), repository.identity());
            let ignores =
                [denied_names(&document.rules).into(), repository.ignores(&context)].concat();
            planner.add_default_text(&home.path.join(".config/git/ignore"), ignores);
        }
        let view = planner.finish(&home);

        let expectations = documents
            .iter()
            .flat_map(|it| &it.rules)
            .filter_map(|rule| Expectation::parse(rule, &context));
        Ok(Policy {
            mode: match &ceiling.mode {
                Some((required, _)) => *required,
                None => document.mode.as_ref().map(|(mode, _)| *mode).unwrap_or_default(),
            },
            on_violation: document.on_violation.max(ceiling.on_violation).unwrap_or_default(),
            files: files::compile(layers, &paths, &exec, &view, &context, &resolver)?,
            env: env::compile(documents, &context, &view.cwd)?,
            expectations: expectations.collect::<Result<_, _>>()?,
            rules: document.rules.iter().chain(&ceiling.rules).cloned().collect(),
            exec,
            net,
            view,
            context,
        })
    }

    pub fn audits(&self) -> bool {
        self.mode == Mode::Audit
    }
}

/// The rules on paths. Those that the repository calls for follow the built-in ones on git, so
/// that a later layer can lift them in the same way.
fn locate(
    rules: &[Rule],
    repository: &Repository,
    context: &Context,
    resolver: &Resolver,
) -> Result<Vec<PathRule>, Error> {
    let last_git = rules.iter().rposition(|rule| rule.origin.is_in("git"));
    let origin = rules.iter().find(|rule| rule.origin.is_in("git")).map(|rule| &rule.origin);
    let derived = origin.map(|origin| repository.rules(context, origin)).unwrap_or_default();
    let (early, late) = rules.split_at(last_git.map_or(0, |at| at + 1));
    let on_paths = early
        .iter()
        .chain(&derived)
        .chain(late)
        .filter(|rule| rule.key.name().starts_with("files."));
    let mut paths = on_paths
        .map(|rule| PathRule::locate(rule, context, resolver))
        .collect::<Result<Vec<_>, _>>()?;

    // A linked work tree's repository is granted as the workspace is.
    if let Some(outside) = origin.and(repository.outside(&context.workspace)) {
        let covers =
            |it: &&PathRule| it.places.iter().any(|place| place.glob().covers(&context.workspace));
        let grant = |key| {
            paths.iter().filter(|it| it.rule.key == key).rfind(covers).filter(|it| !it.rule.negated)
        };
        if let Some(PathRule { rule, .. }) = grant(Key::Write).or(grant(Key::Read)) {
            let place =
                Located { written: PathGlob::exactly(outside), found: resolver.resolve(outside) };
            paths.insert(0, PathRule { rule: rule.clone(), places: vec![place] });
        }
    }
    Ok(paths)
}

/// Ignore patterns for the names that are denied everywhere: `git add .` fails at a file that it
/// cannot read.
fn denied_names(rules: &[Rule]) -> String {
    let names = rules.iter().filter(|rule| rule.key == Key::Deny).flat_map(|rule| {
        let name = rule.text.trim_start_matches('/').strip_prefix("**/");
        let name = name.or(rule.text.rsplit('/').next().filter(|_| rule.negated));
        let names = name
            .filter(|name| !name.contains(['/', '\n', '$']))
            .and_then(|name| crate::glob::alternatives(name).ok());
        names
            .into_iter()
            .flatten()
            .map(|name| format!("\n{}{name}\n", if rule.negated { "!" } else { "" }))
    });
    names.collect()
}
