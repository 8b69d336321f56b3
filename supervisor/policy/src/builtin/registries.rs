//! For `python`, `node` and `rust`: the registries that the user's own settings name.
//!
//! The run may reach each, and gets settings that name it and hold no token. A project's settings
//! never count, since a run can write them.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use toml_edit::{DocumentMut, Item, value};

use super::Findings;
use crate::Context;
use crate::git::read_small;
use crate::text::toml_string;

struct Registry {
    /// Without its user, password and query.
    url: String,
    /// `host:port`
    destination: String,
}

impl Registry {
    fn parse(url: &str) -> Option<Registry> {
        let (scheme, rest) = url.trim().trim_matches(['"', '\'']).split_once("://")?;
        let port = match scheme.trim_prefix("sparse+") {
            "https" => 443,
            "http" => 80,
            _ => return None,
        };
        // The last `@` in the authority: a password may hold one.
        let (authority, path) = rest.split_at(rest.find('/').unwrap_or(rest.len()));
        let (host, path) = (authority.rsplit('@').next()?, path.split(['?', '#']).next()?);
        let destination = super::destination(host, port)?;
        // An `@` that begins no name ends a password that held a slash.
        let is_path = !path.contains(char::is_whitespace) && !path.replace("/@", "").contains('@');
        is_path.then(|| Registry { url: format!("{scheme}://{host}{path}"), destination })
    }
}

impl Findings {
    fn allow<'a>(&mut self, registries: impl IntoIterator<Item = &'a Registry>) {
        let destinations: BTreeSet<_> = registries.into_iter().map(|it| &it.destination).collect();
        self.list("net.allow", destinations.into_iter().map(|it| toml_string(it)));
    }
}

fn text(path: &Path, context: &Context) -> String {
    let is_users = |path: &PathBuf| !path.starts_with(&context.workspace);
    let bytes = path.canonicalize().ok().filter(is_users).and_then(|path| read_small(&path));
    String::from_utf8_lossy(&bytes.unwrap_or_default()).into()
}

fn variable<'a>(name: &str, context: &'a Context) -> Option<&'a str> {
    context.var(name)?.to_str()
}

pub(super) fn node(found: &mut Findings, context: &Context) {
    let settings = text(&context.place("NPM_CONFIG_USERCONFIG", ".npmrc"), context);
    let written = settings.lines().filter_map(|line| line.split_once('='));
    let is_registry =
        |key: &str| key == "registry" || (key.starts_with('@') && key.ends_with(":registry"));
    let written = written.map(|(key, url)| (key.trim(), url)).filter(|(key, _)| is_registry(key));
    let set = ["NPM_CONFIG_REGISTRY", "npm_config_registry"].map(|name| variable(name, context));
    let registries: BTreeMap<_, _> = written
        .chain(set.into_iter().flatten().map(|url| ("registry", url)))
        .filter_map(|(key, url)| Some((key, Registry::parse(url)?)))
        .collect();
    found.allow(registries.values());
    let lines = registries.iter().map(|(key, it)| format!("{key}={}\n", it.url));
    found.give(context.home.join(".npmrc"), lines.collect::<String>());
}

/// The settings of pip that apply to installing. An indented line continues the one before.
fn pip_settings(text: &str) -> Vec<(String, String)> {
    let (mut settings, mut applies) = (Vec::<(String, String)>::new(), false);
    for line in text.lines().filter(|line| !line.trim_start().starts_with(['#', ';'])) {
        if line.starts_with('[') {
            applies = matches!(line.trim(), "[global]" | "[install]");
        } else if !applies {
            continue;
        } else if line.starts_with([' ', '\t']) {
            settings.last_mut().into_iter().for_each(|(_, value)| *value += line);
        } else if let Some((key, value)) = line.split_once(['=', ':']) {
            settings.push((key.trim().replace('_', "-"), value.into()));
        }
    }
    settings
}

#[derive(Default)]
struct Indexes {
    main: Option<Registry>,
    extra: Vec<Registry>,
}

impl Indexes {
    fn all(&self) -> impl Iterator<Item = &Registry> {
        self.main.iter().chain(&self.extra)
    }
}

fn pip_indexes(settings: &BTreeMap<String, String>, context: &Context) -> Indexes {
    let setting = |name, key| variable(name, context).or(settings.get(key).map(String::as_str));
    let extra = setting("PIP_EXTRA_INDEX_URL", "extra-index-url").unwrap_or_default();
    Indexes {
        main: setting("PIP_INDEX_URL", "index-url").and_then(Registry::parse),
        extra: extra.split_whitespace().filter_map(Registry::parse).collect(),
    }
}

fn uv_indexes(config: &Path, context: &Context) -> Indexes {
    let mut indexes = Indexes::default();
    for path in ["/etc/uv/uv.toml".into(), config.join("uv/uv.toml")] {
        let Ok(settings) = text(&path, context).parse::<DocumentMut>() else { continue };
        let url = |item: Option<&Item>| Registry::parse(item?.as_str()?);
        indexes.main = url(settings.get("index-url")).or(indexes.main);
        for index in (0..).map_while(|at: usize| settings.get("index")?.get(at)) {
            match index.get("default").and_then(Item::as_bool) {
                Some(true) => indexes.main = url(index.get("url")),
                _ if index.get("explicit").and_then(Item::as_bool) == Some(true) => {}
                _ => indexes.extra.extend(url(index.get("url"))),
            }
        }
    }
    let set = variable("UV_DEFAULT_INDEX", context).or(variable("UV_INDEX_URL", context));
    indexes.main = set.and_then(Registry::parse).or(indexes.main);
    indexes
}

pub(super) fn python(found: &mut Findings, context: &Context) {
    let config = context.place("XDG_CONFIG_HOME", ".config");
    let files =
        ["/etc/pip.conf".into(), context.home.join(".pip/pip.conf"), config.join("pip/pip.conf")];
    let files = files.into_iter().chain(context.var("PIP_CONFIG_FILE").map(PathBuf::from));
    let settings = files.flat_map(|path| pip_settings(&text(&path, context))).collect();
    let (pip, uv) = (pip_indexes(&settings, context), uv_indexes(&config, context));
    found.allow(pip.all().chain(uv.all()));

    let mut lines = vec!["[global]\n".to_owned()];
    lines.extend(pip.main.iter().map(|it| format!("index-url = {}\n", it.url)));
    lines.extend((!pip.extra.is_empty()).then(|| "extra-index-url =\n".into()));
    lines.extend(pip.extra.iter().map(|it| format!("  {}\n", it.url)));
    let trusted =
        variable("PIP_TRUSTED_HOST", context).or(settings.get("trusted-host").map(|it| &**it));
    lines.extend(trusted.map(|hosts| format!("trusted-host = {}\n", hosts.replace('\n', " "))));
    found.give(context.home.join(".config/pip/pip.conf"), lines.concat());

    let index = |it: &Registry, default| {
        format!("[[index]]\nurl = {}\ndefault = {default}\n", toml_string(&it.url))
    };
    let indexes =
        uv.extra.iter().map(|it| index(it, false)).chain(uv.main.iter().map(|it| index(it, true)));
    found.give(context.home.join(".config/uv/uv.toml"), indexes.collect::<String>());
}

pub(super) fn rust(found: &mut Findings, context: &Context) {
    let home = context.place("CARGO_HOME", ".cargo");
    let written = ["config", "config.toml"].map(|name| text(&home.join(name), context));
    let settings = written.iter().find(|it| !it.is_empty()).and_then(|it| it.parse().ok());
    let settings: DocumentMut = settings.unwrap_or_default();
    let (mut kept, mut registries) = (DocumentMut::new(), Vec::new());
    for (section, key) in [("source", "registry"), ("registries", "index")] {
        let tables = settings.get(section).and_then(Item::as_table_like);
        for (name, table) in tables.iter().flat_map(|it| it.iter()) {
            if let Some(registry) = table.get(key).and_then(Item::as_str).and_then(Registry::parse)
            {
                kept[section][name][key] = value(&registry.url);
                registries.push(registry);
            }
            if let Some(other) = table.get("replace-with").and_then(Item::as_str) {
                kept[section][name]["replace-with"] = value(other);
            }
        }
    }
    for name in context.env.keys().filter_map(|name| name.to_str()) {
        if let Some(called) = name.strip_circumfix("CARGO_REGISTRIES_", "_INDEX")
            && let Some(registry) = variable(name, context).and_then(Registry::parse)
        {
            kept["registries"][&called.to_lowercase().replace('_', "-")]["index"] =
                value(&registry.url);
            registries.push(registry);
        }
    }
    found.allow(&registries);
    found.give(home.join("config.toml"), kept.to_string());
}
