//! Codex's permission profiles, and the `sandbox_mode` that came before them.

use std::collections::BTreeMap;

use agent_run_policy::{Context, Key};
use anyhow::{Result, bail, ensure};

use crate::draft::Draft;
use crate::host;
use crate::nesting::{self, Step};
use crate::node::{MAX_ITEMS, Node};
use crate::path::{Syntax, Tree};

/// What `:minimal` stands for on Linux.
const MINIMAL: &str = "/bin /sbin /usr /etc /lib /lib64 /nix/store /run/current-system/sw";
/// Read-only at the top of each writable tree.
const METADATA: [&str; 4] = [".git", ".agents", ".codex", ".aws"];
const NETWORK: &str = "enabled mode domains unix_sockets allow_local_binding proxy_url socks_url \
    enable_socks5 enable_socks5_udp allow_upstream_proxy dangerously_allow_non_loopback_proxy \
    dangerously_allow_all_unix_sockets";
const MAX_PARENTS: usize = 16;

#[derive(Clone, Copy, PartialEq)]
enum Access {
    Read,
    Write,
    Deny,
}

/// A profile and its parents, in which a child's key replaces its parent's.
#[derive(Default)]
struct Profile<'a> {
    /// By path, and the path beneath it, which is empty if the entry is no table.
    files: BTreeMap<(&'a str, &'a str), Access>,
    roots: BTreeMap<&'a str, bool>,
    online: bool,
    only_reads: bool,
    /// Whether each is allowed.
    domains: BTreeMap<String, bool>,
}

/// Returns the name of the profile.
pub fn convert(
    root: &Node,
    wanted: Option<&str>,
    context: &Context,
    draft: &mut Draft,
) -> Result<String> {
    let mut profile = Profile::default();
    let modes = ["read-only", "workspace-write", "danger-full-access"];
    let name = match (wanted, root.get("sandbox_mode").choice(&modes)?) {
        (None, Some(mode)) if !root.get("default_permissions").is_set() => {
            profile.take_mode(mode, root, draft)?
        }
        _ => {
            let name = wanted.map_or_else(|| default_name(root), Ok)?;
            profile.take(name, &root.get("permissions"), 0, draft)?;
            name
        }
    };
    profile.files(context, draft)?;
    profile.network(&root.get("features").get("network_proxy"), draft)?;
    the_rest(root, draft)?;
    Ok(name.into())
}

fn default_name<'a>(root: &Node<'a>) -> Result<&'a str> {
    let names: Vec<_> = root.get("permissions").entries()?.iter().map(|it| it.0).collect();
    match (root.get("default_permissions"), &names[..]) {
        (named, _) if named.is_set() => named.text(),
        (_, [only]) => Ok(only),
        (_, []) => bail!("it has no profile in `permissions`"),
        _ => bail!("choose one of its profiles with --profile: {}", names.join(", ")),
    }
}

/// The settings outside the profile that restrict commands or tools.
fn the_rest(root: &Node, draft: &mut Draft) -> Result<()> {
    if *root.get("approval_policy").value == "untrusted" {
        draft.lose(root.get("approval_policy"), "list the commands to ask about in exec.ask");
    }
    if root.get("profile").is_set() {
        draft.lose(root.get("profile"), "the settings of that configuration profile are not read");
    }
    for (_, server) in root.get("mcp_servers").entries()? {
        let lists = ["enabled_tools", "disabled_tools"].map(|key| server.get(key));
        for list in lists.iter().filter(|it| !it.value.is_null()) {
            draft.lose(list, "run the server under `agent-run mcp`, with rules in [tools]");
        }
    }
    let environment = root.get("shell_environment_policy");
    let filters = environment.others("set ignore_default_excludes experimental_use_profile")?;
    if filters.iter().any(|it| *it.value != "all") {
        draft.add(Key::EnvPass, ["!*"]);
        draft.narrow(environment, "no variable is passed; add those that you need to env.pass");
    }
    Ok(())
}

impl<'a> Profile<'a> {
    fn take_mode(&mut self, mode: &str, root: &Node<'a>, draft: &mut Draft) -> Result<&'a str> {
        let name = match mode {
            "read-only" => ":read-only",
            "workspace-write" => ":workspace",
            _ => ":danger-full-access",
        };
        self.take(name, &root.get("permissions"), 0, draft)?;
        if name == ":workspace" {
            let more = root.get("sandbox_workspace_write");
            let known = "writable_roots network_access exclude_tmpdir_env_var exclude_slash_tmp";
            draft.lose_others(&more, known)?;
            self.online = more.get("network_access").flag()? == Some(true);
            for item in more.get("writable_roots").items()? {
                self.roots.insert(item.text()?, true);
            }
        }
        Ok(name)
    }

    fn take(&mut self, name: &str, all: &Node<'a>, depth: usize, draft: &mut Draft) -> Result<()> {
        ensure!(depth < MAX_PARENTS, "`extends` forms a cycle, or a chain of over {MAX_PARENTS}");
        if matches!(name, ":read-only" | ":workspace" | ":danger-full-access") {
            self.files.insert((":root", ""), Access::Read);
            if name != ":read-only" {
                self.files.insert((":workspace_roots", "."), Access::Write);
            }
            if name == ":danger-full-access" {
                self.online = true;
                draft.narrow(name, "only the workspace is writable");
            }
            return Ok(());
        }
        let profile = all.get(name);
        ensure!(profile.value.is_object(), "it has no profile `{name}`");
        draft.lose_others(&profile, "description extends workspace_roots filesystem network")?;
        if profile.get("extends").is_set() {
            self.take(profile.get("extends").text()?, all, depth + 1, draft)?;
        }
        for (path, enabled) in profile.get("workspace_roots").entries()? {
            self.roots.insert(path, enabled.flag()? == Some(true));
        }
        for (path, entry) in profile.get("filesystem").entries()? {
            let path = if path == ":project_roots" { ":workspace_roots" } else { path };
            if entry.value.is_object() {
                self.files.remove(&(path, ""));
                for (beneath, entry) in entry.entries()? {
                    self.files.insert((path, beneath), access(&entry)?);
                }
            } else if path != "glob_scan_max_depth" {
                self.files.retain(|(inherited, _), _| *inherited != path);
                self.files.insert((path, ""), access(&entry)?);
            }
        }
        let network = profile.get("network");
        draft.lose_others(&network, NETWORK)?;
        draft.leave_out(&network, "unix_sockets dangerously_allow_all_unix_sockets");
        self.online = network.get("enabled").flag()?.unwrap_or(self.online);
        let mode = network.get("mode").choice(&["limited", "full"])?;
        self.only_reads = mode.map_or(self.only_reads, |it| it == "limited");
        let mut domains = BTreeMap::new();
        for (domain, verdict) in network.get("domains").entries()? {
            // Two spellings of one host may disagree.
            *domains.entry(domain.to_lowercase()).or_insert(true) &=
                verdict.one_of(&["allow", "deny"])? == "allow";
        }
        self.domains.extend(domains);
        Ok(())
    }

    fn trees(&self, draft: &mut Draft) -> Result<Vec<(Tree, Access)>> {
        let roots = self.roots.iter().filter(|(_, enabled)| **enabled).map(|(path, _)| *path);
        let roots: Vec<_> = roots.chain(["."]).collect();
        let mut trees = Vec::new();
        for (&(path, beneath), &access) in &self.files {
            let starts = match path {
                ":root" => vec!["/"],
                ":minimal" => MINIMAL.split(' ').collect(),
                ":workspace_roots" => roots.clone(),
                // Every run has temporary directories of its own.
                ":tmpdir" | ":slash_tmp" if access == Access::Write => continue,
                ":slash_tmp" => vec!["/tmp"],
                _ if path.starts_with(['/', '~']) => vec![path],
                _ => {
                    let why = "it is not a path that can be converted";
                    match access {
                        Access::Write => draft.narrow(path, why),
                        _ => draft.lose(path, why),
                    }
                    continue;
                }
            };
            trees.extend(starts.iter().map(|start| (Tree::new(start).join(beneath), access)));
            ensure!(trees.len() <= MAX_ITEMS, "the profile has more than {MAX_ITEMS} paths");
        }
        Ok(trees)
    }

    fn files(&self, context: &Context, draft: &mut Draft) -> Result<()> {
        let trees = self.trees(draft)?;
        let [mut read, write, mut deny] =
            [Access::Read, Access::Write, Access::Deny].map(|access| {
                let with = trees.iter().filter(|it| it.1 == access).map(|it| it.0.clone());
                with.collect::<Vec<_>>()
            });
        let open = [&read[..], &write].concat();
        if let Some(glob) = open.iter().find(|it| !it.is_literal()) {
            bail!("`{glob}` is a glob, which Codex takes only with \"deny\"");
        }
        // To deny `/` would take the run's own /dev and /proc too.
        let is_closed = deny.extract_if(.., |it| it.is_root()).count() > 0;
        match open.iter().any(Tree::is_root) && !is_closed {
            true => draft.keep_usual_reads(),
            false => draft.withdraw_reads(),
        }
        draft.add(Key::Read, read.iter().filter(|it| !it.is_root()).map(Tree::exactly));

        draft.withdraw_writes();
        let write: Vec<_> = write.into_iter().filter(|it| !(is_closed && it.is_root())).collect();
        draft.add(Key::Write, write.iter().map(Tree::exactly));
        read.retain(|it| !it.is_root() && !write.contains(it));
        for step in nesting::order(&read, &write, context) {
            draft.list(Key::Write).push(match step {
                Step::Close(tree) => format!("!{}", tree.exactly()),
                Step::Reopen(tree) => tree.exactly(),
            });
        }
        let metadata = write.iter().flat_map(|tree| METADATA.map(|name| tree.join(name)));
        draft.add(Key::Readonly, metadata.filter(|it| !write.contains(it)).map(|it| it.exactly()));

        let repositories = write.iter().filter_map(|tree| linked_repository(tree, context));
        draft.add(Key::Readonly, repositories.map(|it| it.exactly()));

        for step in nesting::order(&deny, &read, context) {
            if let Step::Reopen(tree) = step {
                draft.narrow(tree, "denied, as on Linux the original cannot read within a denial");
            }
        }
        for step in nesting::order(&deny, &write, context) {
            match step {
                Step::Reopen(tree) => draft.add(Key::Deny, [format!("!{}", tree.exactly())]),
                Step::Close(tree) if tree.is_literal() => draft.add(Key::Deny, [tree.exactly()]),
                Step::Close(tree) => match tree.at_least(Syntax::Braces) {
                    Some(entry) => draft.add(Key::Deny, [entry]),
                    None => draft.lose(tree, "the glob cannot be converted"),
                },
            }
        }
        Ok(())
    }

    fn network(&self, proxy: &Node, draft: &mut Draft) -> Result<()> {
        if !self.online {
            return Ok(());
        }
        if proxy.value.is_object() {
            draft.lose_others(proxy, "enabled proxy_url socks_url enable_socks5")?;
        }
        // Only its proxy knows hosts, and that allows none that is not listed.
        if self.domains.is_empty() && (!proxy.is_set() || *proxy.value == false) {
            draft.allow_host("network.enabled", "*");
        }
        for (domain, &allowed) in &self.domains {
            let what = format!("network.domains \"{domain}\"");
            // Codex ignores a port, so a denial holds on all of them.
            let name = host::split(domain).filter(|_| !allowed).map_or(&**domain, |it| it.0);
            let apex = name.strip_prefix("**.");
            for name in apex.into_iter().chain([&name[usize::from(apex.is_some())..]]) {
                match allowed {
                    true => draft.allow_host(&what, name),
                    false => draft.deny_host(&what, name),
                }
            }
        }
        for entry in draft.list(Key::NetAllow).iter_mut().filter(|_| self.only_reads) {
            entry.insert_str(0, "GET,HEAD,OPTIONS ");
        }
        Ok(())
    }
}

/// Where a `.git` file at the top of `tree` points.
fn linked_repository(tree: &Tree, context: &Context) -> Option<Tree> {
    let pointer = tree.locate(context)?.join(".git");
    pointer.metadata().ok().filter(|it| it.is_file() && it.len() < 4096)?;
    Some(tree.resolve(std::fs::read_to_string(pointer).ok()?.strip_prefix("gitdir:")?.trim()))
}

fn access(entry: &Node) -> Result<Access> {
    Ok(match entry.one_of(&["read", "write", "deny", "none"])? {
        "read" => Access::Read,
        "write" => Access::Write,
        _ => Access::Deny,
    })
}
