//! A policy, compiled for one invocation.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Arc;

use agent_run_matcher::{Access, Ruling};
use serde::{Deserialize, Serialize};

use crate::after::Block;
use crate::content::ContentRules;
use crate::document::Document;
use crate::exec::ExecRules;
use crate::files::grant::{
    Located, PathRule, WritableTrees, anchor_builtins, planted_error, refuse_case_folding,
};
use crate::files::{self, FileRules};
use crate::git::Repository;
use crate::glob::PathGlob;
use crate::limits::Limits;
use crate::models::ModelRules;
use crate::net::{Client, Destination, NetRules};
use crate::quota::{Quota, Resource};
use crate::resolve::Resolver;
use crate::secret::{Provider, Secret};
use crate::tools::ToolRules;
use crate::view::{Planner, View};
use crate::{
    Approvals, Context, Error, Expectation, Judgement, Key, Layers, Level, Mode, OnViolation,
    Origin, Rule, Verdict, env,
};

/// What is serialised is what a broker needs at a reload. It has the view already.
#[derive(Debug, Serialize, Deserialize)]
pub struct Policy {
    pub mode: Mode,
    pub on_violation: OnViolation,
    pub level: Level,
    pub files: FileRules,
    pub exec: ExecRules,
    pub net: NetRules,
    #[serde(skip)]
    pub view: Arc<View>,
    /// The user's, then the host's.
    #[serde(skip)]
    pub after: Vec<Block>,
    #[serde(skip)]
    pub secrets: Vec<Secret>,
    #[serde(skip)]
    pub content: Option<ContentRules>,
    #[serde(skip)]
    pub models: ModelRules,
    #[serde(skip)]
    pub tools: ToolRules,
    /// The user's and the host's, all of which bind.
    #[serde(skip)]
    pub quotas: Vec<Quota>,
    #[serde(skip)]
    pub limits: Limits,
    #[serde(skip)]
    pub approvals: Approvals,
    /// Where the daemon is required, if it is.
    #[serde(skip)]
    pub requires_daemon: Option<Origin>,
    #[serde(skip)]
    pub env: BTreeMap<OsString, OsString>,
    #[serde(skip)]
    pub expectations: Vec<Expectation>,
    /// Every rule that a layer wrote, the host's last.
    #[serde(skip)]
    pub rules: Vec<Rule>,
    #[serde(skip)]
    pub context: Context,
}

impl Policy {
    pub fn compile(layers: &Layers, context: Context) -> Result<Policy, Error> {
        Policy::compile_for(layers, context, |planned| Ok(planned.into()))
    }

    /// `walls` turns the view that the policy calls for into the one that it gets.
    pub(crate) fn compile_for(
        layers: &Layers,
        context: Context,
        walls: impl FnOnce(View) -> Result<Arc<View>, Error>,
    ) -> Result<Policy, Error> {
        let documents @ [document, ceiling] = [&layers.document, &layers.ceiling];
        let resolver = Resolver::default();
        let identity = document.git_identity == Some(true) && ceiling.git_identity != Some(false);
        let guarded = document.rules.iter().any(|rule| rule.origin.is_in("git"));
        let repository = if identity || guarded {
            Repository::discover(&context)
        } else {
            Repository::default()
        };

        let mut paths = locate(&document.rules, &repository, &context, &resolver)?;
        refuse_case_folding(&paths)?;
        anchor_builtins(&mut paths, &context);
        let trees = WritableTrees::new(&paths, &context);
        paths.iter_mut().try_for_each(|rule| trees.distrust_links(rule))?;
        let exec = ExecRules::compile(documents, &context, &resolver, &trees)?;
        let net = NetRules::compile(documents, &context, &resolver, &trees)?;

        let secrets = secrets(document, &context, &resolver, &trees)?;
        let content = ContentRules::compile(documents)?;
        let (models, tools) = (ModelRules::compile(documents)?, ToolRules::compile(documents)?);
        let quotas: Vec<_> = documents.iter().flat_map(|it| it.quotas_in_force()).collect();

        let home = resolver.resolve(&context.home);
        let mut planner = Planner::new(&paths, &context, &resolver);
        net.granted_sockets().for_each(|socket| planner.add_socket(socket));
        let counts_requests = quotas.iter().any(|it| it.resource == Resource::Requests);
        if net.has_request_rules()
            || content.is_some()
            || counts_requests
            || models.are_mentioned()
            || tools.are_mentioned()
            || secrets.iter().any(|it| !it.exposed)
        {
            planner.add_authorities();
        }
        if identity {
            planner.add_default_text(&home.path.join(".gitconfig"), repository.identity());
            let ignores =
                [denied_paths(&document.rules).into(), repository.ignores(&context)].concat();
            planner.add_default_text(&home.path.join(".config/git/ignore"), ignores);
        }
        layers.given.iter().for_each(|file| planner.add_given(file));
        let view = walls(planner.finish(&home)?)?;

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
            level: document.level.max(ceiling.level).unwrap_or_default(),
            limits: document.limits.within(&ceiling.limits),
            approvals: ceiling.approvals.clone().or(&document.approvals),
            requires_daemon: documents.iter().find_map(|it| {
                it.requires_daemon.clone().and_then(|(required, origin)| required.then_some(origin))
            }),
            files: files::compile(layers, &paths, &exec, &secrets, &view, &context, &resolver)?,
            env: env::compile(documents, &secrets, &view, &context)?,
            expectations: expectations.collect::<Result<_, _>>()?,
            rules: document.rules.iter().chain(&ceiling.rules).cloned().collect(),
            after: document.after.iter().chain(&ceiling.after).cloned().collect(),
            exec,
            net,
            secrets,
            content,
            models,
            tools,
            quotas,
            view,
            context,
        })
    }

    /// Explains a decider's ruling. In audit mode, a denial is firm where the walls would fail the call anyway.
    pub fn explain(&self, path: &Path, access: Access, program: bool, ruling: Ruling) -> Judgement {
        let judgement = self.files.explain(path, access, program, ruling);
        let open = if access == Access::Write {
            self.view.writes_host(path)
        } else {
            self.view.shows_host(path)
        };
        let walled = !ruling.allowed
            && self.audits()
            && !open
            && !self.files.automaton.walk(path).in_scratch();
        if walled { judgement.walled() } else { judgement }
    }

    /// Whether the broker must see every read, whichever decider is in use: a hook can neither hold
    /// a call nor promise to report it.
    pub fn holds_reads(&self) -> bool {
        self.on_violation != OnViolation::Deny
            || self.level == Level::All
            || self.files.holds_reads()
    }

    /// The client that runs any of these executables.
    pub fn client(&self, executables: &[OsString]) -> Client {
        self.net.client(executables.iter().map(Into::into).collect(), &self.files)
    }

    /// One of the policy's own commands. It runs on the host, so neither its directory nor its PATH
    /// may hold anything of the agent's.
    pub fn host_command(&self, line: &str) -> Command {
        let is_safe = |directory: &PathBuf| {
            let resolved = directory.canonicalize().ok().filter(|_| directory.is_absolute());
            resolved.is_some_and(|it| {
                [&it, directory].iter().all(|it| {
                    self.files.judge_host_file(&it.join("x"), Access::Write, false).verdict()
                        == Verdict::Deny
                })
            })
        };
        let search = self.context.var("PATH").cloned().unwrap_or_default();
        let search = std::env::join_paths(std::env::split_paths(&search).filter(is_safe));
        let mut command = Command::new("/bin/sh");
        command.args(["-c", line]).current_dir("/").env("PATH", search.unwrap_or_default());
        command
    }

    /// Whether anything may be asked of a person.
    pub fn asks(&self) -> bool {
        self.rules
            .iter()
            .chain(self.after.iter().flat_map(Block::rules))
            .any(|rule| rule.key.asks())
            || self.quotas.iter().any(|quota| quota.asks)
            || self.tools.are_mentioned()
    }

    /// Whether models are served at `destination`, and the policy needs their calls seen.
    pub fn meters(&self, destination: &Destination) -> bool {
        (self.models.are_mentioned() || self.tools.bind())
            && self.models.format(destination).is_some()
    }

    pub fn audits(&self) -> bool {
        self.mode == Mode::Audit
    }
}

fn secrets(
    document: &Document,
    context: &Context,
    resolver: &Resolver,
    trees: &WritableTrees,
) -> Result<Vec<Secret>, Error> {
    let secrets = document
        .secrets
        .iter()
        .filter_map(|it| Secret::compile(it, context).transpose())
        .collect::<Result<Vec<_>, _>>()?;
    for Secret { from, origin, .. } in &secrets {
        if let Provider::File(path) = from
            && let found = resolver.resolve(path)
            && let Some(link) = trees.planted(&found)
        {
            return Err(planted_error(link, &found.path).at(origin));
        }
    }
    Ok(secrets)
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
    let on_paths = early.iter().chain(&derived).chain(late).filter(|rule| rule.key.is_on_files());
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

/// Ignore patterns for what is denied in the workspace: `git add .` fails at a file that it cannot read.
fn denied_paths(rules: &[Rule]) -> String {
    let patterns = rules.iter().filter(|rule| rule.key == Key::Deny).flat_map(|rule| {
        let text = rule
            .text
            .strip_prefix("/**/")
            .map_or(rule.text.clone(), |floating| format!("**/{floating}"));
        let inside = |text: &String| !text.starts_with(['/', '~']) && !text.contains(['\n', '$']);
        let texts =
            Some(text).filter(inside).and_then(|text| crate::glob::alternatives(&text).ok());
        texts.into_iter().flatten().map(|text| {
            format!("{}/{}\n", if rule.negated { "!" } else { "" }, text.trim_start_matches("./"))
        })
    });
    patterns.collect()
}
