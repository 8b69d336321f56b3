//! Finding a policy's layers, and joining them in order.

use std::fs::{self, File};
use std::io::{ErrorKind, Read};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sha2::{Digest, Sha256};

use crate::after::{Block, MAX_BLOCKS};
use crate::builtin::{self, BUILTIN, Given};
use crate::document::Document;
use crate::glob::expand_literal;
use crate::rule::{Source, SourceKind};
use crate::text::closest;
use crate::{Context, Error, Key, Mode, Origin, PROJECT_POLICY, Rule};

pub(crate) const HOST_POLICY: &str = "/etc/agent-run/host.toml";

const FLAGS: &str = "command-line";

const MAX_BYTES: usize = 2 << 20;
const MAX_RULES: usize = 20_000;
const MAX_LAYERS: usize = 64;

/// Which layers the command line asks for.
#[derive(Clone, Debug, Default)]
pub struct Selection {
    /// Built-in names and paths.
    pub policies: Vec<String>,
    /// Whether the workspace's `agent-run.toml` is a layer, if there is one.
    pub project: bool,
    pub flags: Vec<(Key, String)>,
    /// Whether to open the walls as far as `learn` does.
    pub learning: bool,
}

/// A project's policy, and what `agent-run trust` stores for it.
#[derive(Clone, Debug)]
pub struct Trust {
    pub policy: PathBuf,
    /// The policy and the files that it extends.
    pub files: Vec<PathBuf>,
    /// The file that must hold `digest`.
    pub store: PathBuf,
    pub digest: String,
}

impl Trust {
    pub fn check(&self) -> Result<(), Error> {
        let state = match fs::read_to_string(&self.store) {
            Ok(stored) if stored == self.digest => return Ok(()),
            Ok(_) => "has changed since you trusted it, or extends a file that has",
            Err(_) => "is not trusted yet",
        };
        Err(Error::new(format!("{} {state}", self.policy.display()))
            .help("read it, then run `agent-run trust`"))
    }
}

#[derive(Debug)]
pub struct Layers {
    pub(crate) document: Document,
    /// The host's policy, which is judged apart.
    pub(crate) ceiling: Document,
    pub(crate) sources: Vec<Arc<Source>>,
    /// The files that the built-in layers put into a run.
    pub(crate) given: Vec<Given>,
    /// The project's policy, unless the command line named that same file.
    pub project: Option<Trust>,
}

impl Layers {
    /// Loads the selected layers. The caller checks [`Layers::project`] before it enforces them.
    pub fn load(selection: &Selection, context: &Context) -> Result<Layers, Error> {
        let mut loader = Loader::new(context);
        for name in &selection.policies {
            loader.load(name, &context.cwd)?;
        }
        let policy = context.workspace.join(PROJECT_POLICY);
        let mut project = None;
        if selection.project && policy.symlink_metadata().is_ok() {
            let named = loader.loaded.len();
            loader.untrusted = true;
            loader.load_file(policy.clone())?;
            project = (loader.loaded.len() > named).then(|| loader.trust(policy));
        }
        if loader.loaded.is_empty() {
            loader.load("default", &context.cwd)?;
        }

        // Parents first, so that one which a later policy brings in cannot undo an earlier policy.
        let parents: Vec<_> =
            loader.loaded.iter().flat_map(|layer| layer.parents.clone()).collect();
        loader.loaded.sort_by_key(|layer| !parents.contains(&layer.identity));
        let (mut document, mut sources) = (Document::default(), Vec::new());
        for layer in loader.loaded {
            document.merge(layer.document);
            sources.push(layer.source);
        }
        document.merge(flags(&selection.flags, context)?);
        let given = builtin::complete(&mut document, &mut sources, context)?;
        if selection.learning {
            let source = Source::new(
                "builtin/learn.toml".into(),
                crate::learn::open_walls(),
                SourceKind::Builtin,
            );
            document.merge(Document::parse(&source)?);
            sources.push(source);
        }
        let conditional = document.after.iter().flat_map(Block::rules);
        if let Some(rule) = document.rules.iter().chain(conditional).nth(MAX_RULES) {
            return Err(too_big(format!("more than {MAX_RULES} rules")).at(&rule.origin));
        }
        let ceiling = load_ceiling(context, &mut sources)?;
        if let Some(block) = document.after.iter().chain(&ceiling.after).nth(MAX_BLOCKS) {
            return Err(
                too_big(format!("more than {MAX_BLOCKS} [[after]] blocks")).at(&block.origin)
            );
        }
        Ok(Layers { document, ceiling, sources, given, project })
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.sources.iter().map(|source| source.name.as_str())
    }

    /// Each layer's name and text, the command line's and the host's among them.
    pub fn texts(&self) -> Vec<(String, String)> {
        let flags =
            self.document.rules.iter().filter(|it| it.origin.source.kind == SourceKind::Flags);
        let flags: String = flags.map(|rule| format!("{rule}\n")).collect();
        let layers = self.sources.iter().map(|source| (source.name.clone(), source.text.clone()));
        layers.chain((!flags.is_empty()).then(|| (FLAGS.into(), flags))).collect()
    }

    /// The user's last file, which has the last word in each of its lists, and its text.
    pub fn last_file(&self) -> Option<(&Path, &str)> {
        self.sources.iter().rev().find_map(|source| match &source.kind {
            SourceKind::File(path) if source.name != HOST_POLICY => Some((&**path, &*source.text)),
            _ => None,
        })
    }

    pub(crate) fn files(&self) -> impl Iterator<Item = &Path> {
        self.sources.iter().filter_map(|source| match &source.kind {
            SourceKind::File(path) => Some(path.as_path()),
            _ => None,
        })
    }
}

fn flags(flags: &[(Key, String)], context: &Context) -> Result<Document, Error> {
    let lines: Vec<_> = flags.iter().map(|(_, text)| text.replace('\n', " ")).collect();
    let source = Source::new(FLAGS.into(), lines.join("\n"), SourceKind::Flags);
    let mut document = Document::default();
    let mut start = 0;
    for (key, text) in flags {
        let origin = Origin { source: source.clone(), span: start..start + text.len() };
        start += text.len() + 1;
        // A shell completes paths from the current directory, and a denial must not miss in silence.
        let (here, there) = (context.cwd.join(text), context.workspace.join(text));
        if matches!(key, Key::Read | Key::Write | Key::Deny) && here.exists() && !there.exists() {
            let error = Error::new(format!(
                "relative paths start at the workspace, and {} does not exist",
                there.display()
            ));
            return Err(error.help(format!("did you mean {}?", here.display())).at(&origin));
        }
        document.rules.push(Rule::new(*key, text, origin));
    }
    Ok(document)
}

fn load_ceiling(context: &Context, sources: &mut Vec<Arc<Source>>) -> Result<Document, Error> {
    // Any other failure to read it stops the launch: it may hold restrictions.
    if Path::new(HOST_POLICY).symlink_metadata().is_err_and(|it| it.kind() == ErrorKind::NotFound) {
        return Ok(Document::default());
    }
    let source = Loader::new(context).read(HOST_POLICY.into())?;
    let document = Document::parse(&source)?;
    let meaningless = [
        document.extends.iter().flatten().next().map(|(_, origin)| origin),
        document.mode.as_ref().filter(|(mode, _)| *mode == Mode::Audit).map(|(_, origin)| origin),
        document.declared(Key::Private),
        document.declared(Key::Cache),
        document.secrets.first().map(|secret| &secret.origin),
    ];
    if let Some(origin) = meaningless.into_iter().flatten().next() {
        let error = Error::new("the host's policy cannot have this");
        return Err(error.help("it only sets limits, and extends nothing").at(origin));
    }
    sources.push(source);
    Ok(document)
}

struct Layer {
    /// A built-in's name or a file's resolved path.
    identity: PathBuf,
    source: Arc<Source>,
    document: Document,
    parents: Vec<PathBuf>,
}

struct Loader<'a> {
    context: &'a Context,
    loaded: Vec<Layer>,
    /// The chain of `extends` that is being followed.
    open: Vec<PathBuf>,
    bytes: usize,
    /// Whether the workspace chose the files, so that one may be a FIFO that never ends.
    untrusted: bool,
}

impl<'a> Loader<'a> {
    fn new(context: &'a Context) -> Self {
        Loader { context, loaded: vec![], open: vec![], bytes: 0, untrusted: false }
    }

    /// Loads a built-in name or a path, and returns its identity.
    fn load(&mut self, name: &str, base: &Path) -> Result<PathBuf, Error> {
        let name = name.trim();
        if let Some(&(name, text)) = BUILTIN.iter().find(|(builtin, _)| *builtin == name) {
            return self.layer(name.into(), |_| {
                Ok(Source::new(format!("builtin/{name}.toml"), text.into(), SourceKind::Builtin))
            });
        }
        let path = base.join(expand_literal(name, self.context)?);
        if !name.contains(['/', '.']) && !path.is_file() {
            let names = BUILTIN.map(|(name, _)| name);
            let help = match closest(name, names) {
                Some(meant) => format!("did you mean `{meant}`?"),
                None => format!("give a file, or one of: {}", names.join(", ")),
            };
            return Err(Error::new(format!("there is no policy called `{name}`")).help(help));
        }
        self.load_file(path)
    }

    fn load_file(&mut self, path: PathBuf) -> Result<PathBuf, Error> {
        let identity = path.canonicalize().unwrap_or_else(|_| path.clone());
        self.layer(identity, |loader| loader.read(path))
    }

    fn layer(
        &mut self,
        identity: PathBuf,
        read: impl FnOnce(&mut Self) -> Result<Arc<Source>, Error>,
    ) -> Result<PathBuf, Error> {
        if self.loaded.iter().any(|layer| layer.identity == identity) {
            return Ok(identity);
        }
        if let Some(first) = self.open.iter().position(|open| *open == identity) {
            let chain = self.open[first..].iter().chain([&identity]);
            let chain: Vec<_> = chain.map(|it| it.display().to_string()).collect();
            let error = Error::new(format!("`extends` forms a cycle: {}", chain.join(" -> ")));
            return Err(error.help("remove one of these links"));
        }
        if self.open.len() + self.loaded.len() >= MAX_LAYERS {
            return Err(too_big(format!("more than {MAX_LAYERS} layers")));
        }
        let source = read(self)?;
        let document = Document::parse(&source)?;

        self.open.push(identity.clone());
        let base = identity.parent().unwrap_or(Path::new("/"));
        let parents = match &document.extends {
            None => vec![self.load("default", base)?],
            Some(names) => names
                .iter()
                .map(|(name, origin)| self.load(name, base).map_err(|error| error.at(origin)))
                .collect::<Result<_, _>>()?,
        };
        self.open.pop();

        self.loaded.push(Layer { identity: identity.clone(), source, document, parents });
        Ok(identity)
    }

    fn read(&mut self, path: PathBuf) -> Result<Arc<Source>, Error> {
        let name = path.display().to_string();
        if self.untrusted && path.metadata().is_ok_and(|it| !it.is_file()) {
            return Err(Error::new(format!("the policy {name} is not a regular file")));
        }
        let mut bytes = Vec::new();
        File::open(&path)
            .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
            .map_err(|error| Error::new(format!("cannot read the policy {name}: {error}")))?;
        self.bytes += bytes.len();
        if self.bytes > MAX_BYTES {
            return Err(too_big(format!("more than {} MiB of text, with {name}", MAX_BYTES >> 20)));
        }
        let text = String::from_utf8(bytes).map_err(|_| {
            Error::new(format!("the policy {name} is not UTF-8 text")).help("save it as UTF-8")
        })?;
        Ok(Source::new(name, text, SourceKind::File(path)))
    }

    /// Digests the text that was loaded, so that what is trusted is what is enforced.
    fn trust(&self, policy: PathBuf) -> Trust {
        let mut wanted: Vec<_> = self.loaded.last().map(|it| &it.identity).into_iter().collect();
        let (mut hasher, mut files) = (Sha256::new(), Vec::new());
        // Parents are loaded before their children.
        for layer in self.loaded.iter().rev() {
            if wanted.contains(&&layer.identity) && layer.identity.is_absolute() {
                wanted.extend(&layer.parents);
                hasher.update(Sha256::digest(layer.identity.as_os_str().as_bytes()));
                hasher.update(Sha256::digest(&layer.source.text));
                files.push(layer.identity.clone());
            }
        }
        let name = hex::encode(Sha256::digest(policy.as_os_str().as_bytes()));
        let store = self.context.state_dir.join("trusted").join(name);
        Trust { policy, files, store, digest: hex::encode(hasher.finalize()) }
    }
}

fn too_big(what: String) -> Error {
    Error::new(format!("the policy is too big: {what}")).help("join rules with globs")
}
