//! The settings of Anthropic's sandbox runtime, on which Claude Code's sandbox is built.

use std::net::IpAddr;

use agent_run_policy::net::{Pattern, is_public};
use agent_run_policy::{Context, Key};
use anyhow::Result;
use nix::sys::socket::SockaddrStorage;

use crate::draft::Draft;
use crate::host;
use crate::nesting::{self, Step};
use crate::node::Node;
use crate::path::{Syntax, Tree, literal};

/// Keys that restrict nothing, at the top and in `network` and `filesystem`.
pub const INERT: &str = "$schema ignoreViolations enableWeakerNestedSandbox ripgrep seccomp git \
    enableWeakerNetworkIsolation allowAppleEvents mandatoryDenySearchDepth allowPty bwrapPath \
    socatPath javaAgentJarPath windows";
pub const NETWORK: &str = "allowedDomains deniedDomains deniedDomainReasons strictAllowlist \
    deniedResolvedAddresses allowUnixSockets allowAllUnixSockets allowLocalBinding allowMachLookup \
    tlsTerminate";
pub const FILESYSTEM: &str = "denyRead allowRead allowWrite denyWrite allowGitConfig disabled";

/// What it never lets be written.
const PROTECTED: [&str; 4] = [
    "**/.{bashrc,bash_profile,zshrc,zprofile,profile,gitconfig,gitmodules,ripgreprc,mcp.json}",
    "**/.{vscode,idea}",
    "**/.claude/{commands,agents}",
    "**/.git/hooks",
];

pub fn convert(root: &Node, context: &Context, draft: &mut Draft) -> Result<()> {
    draft.lose_others(root, &format!("network filesystem credentials {INERT}"))?;
    draft.lose_others(&root.get("network"), NETWORK)?;
    draft.lose_others(&root.get("filesystem"), FILESYSTEM)?;
    sandbox(root, &Tree::new("."), context, draft)?;
    conclude(root, &Tree::new("."), context, draft)
}

/// Relative paths start at `base`.
pub fn sandbox(root: &Node, base: &Tree, context: &Context, draft: &mut Draft) -> Result<()> {
    reads(&root.get("filesystem"), base, context, draft)?;
    writes(&root.get("filesystem"), base, draft)?;
    network(&root.get("network"), draft)?;
    credentials(root, base, draft)
}

/// What depends on all the grants, and so comes last.
pub fn conclude(root: &Node, base: &Tree, context: &Context, draft: &mut Draft) -> Result<()> {
    let files = root.get("filesystem");
    let [closed, open] = ["denyRead", "allowRead"].map(|key| trees(&files.get(key), base));
    for tree in nesting::covered_writes(&closed?, &open?, &draft.writable, context) {
        draft.add(Key::Readonly, [tree.exactly()]);
        draft.narrow(tree, "read-only, as on Linux the original mounts an allowRead path so");
    }
    // It lets no name resolve to the host itself. We check only whether an address is public.
    if draft.has(Key::NetAllow) {
        let own = nix::ifaddrs::getifaddrs()?.filter_map(|it| ip_of(&it.address?));
        draft.add(Key::NetDeny, own.filter(|ip| is_public(*ip)).map(|ip| format!("[{ip}]:*")));
    }
    Ok(())
}

fn ip_of(address: &SockaddrStorage) -> Option<IpAddr> {
    let four = address.as_sockaddr_in().map(|it| it.ip().into());
    four.or(address.as_sockaddr_in6().map(|it| it.ip().into()))
}

fn trees(list: &Node, base: &Tree) -> Result<Vec<Tree>> {
    list.items()?.iter().map(|it| Ok(base.resolve(it.text()?))).collect()
}

fn reads(files: &Node, base: &Tree, context: &Context, draft: &mut Draft) -> Result<()> {
    let mut closed = trees(&files.get("denyRead"), base)?;
    let open = trees(&files.get("allowRead"), base)?;
    // To deny `/` would take the run's own /dev and /proc too.
    match closed.extract_if(.., |it| it.is_root()).count() {
        0 => draft.keep_usual_reads(),
        _ => draft.withdraw_reads(),
    }
    draft.add(Key::Read, open.iter().filter_map(|it| it.at_most(Syntax::Classes)));
    for step in nesting::order(&closed, &open, context) {
        match step {
            Step::Reopen(tree) => draft.add(Key::Deny, [format!("!{}", tree.exactly())]),
            Step::Close(tree) => restrict(Key::Deny, files.get("denyRead"), tree, draft),
        }
    }
    Ok(())
}

fn writes(files: &Node, base: &Tree, draft: &mut Draft) -> Result<()> {
    draft.withdraw_writes();
    draft.leave_out(files, "disabled");
    for item in files.get("allowWrite").items()? {
        allow_write(&item, &base.resolve(item.text()?), draft);
    }
    draft.add(Key::Readonly, PROTECTED);
    if files.get("allowGitConfig").flag()? != Some(true) {
        draft.add(Key::Readonly, ["**/.git/config"]);
    }
    for item in files.get("denyWrite").items()? {
        restrict(Key::Readonly, &item, &base.resolve(item.text()?), draft);
    }
    Ok(())
}

pub fn allow_write(item: &Node, tree: &Tree, draft: &mut Draft) {
    match tree.is_literal() {
        true => {
            draft.add(Key::Write, [tree.exactly()]);
            draft.writable.push(tree.clone());
        }
        false => draft.narrow(item, "not granted, as on Linux the original skips such a glob"),
    }
}

pub fn restrict(list: Key, what: impl std::fmt::Display, tree: &Tree, draft: &mut Draft) {
    match tree.at_least(Syntax::Classes) {
        // Brackets are a class, and also the name of a directory such as `[id]`.
        Some(entry) => draft.add(list, tree.at_least(Syntax::Stars).into_iter().chain([entry])),
        None => draft.lose(format!("{what} ({tree})"), "the glob cannot be converted"),
    }
}

fn network(network: &Node, draft: &mut Draft) -> Result<()> {
    for item in network.get("allowedDomains").items()? {
        allow_domain(&item, item.text()?, draft);
    }
    for item in network.get("deniedDomains").items()? {
        draft.deny_host(&item, item.text()?);
    }
    for item in network.get("deniedResolvedAddresses").items()? {
        let entry = format!("[{}]:*", item.text()?);
        Pattern::parse(&entry).map_err(|_| item.expected("an address or a network"))?;
        draft.add(Key::NetDeny, [entry]);
    }
    draft.leave_out(network, "allowUnixSockets allowAllUnixSockets");
    Ok(())
}

pub fn allow_domain(item: &Node, domain: &str, draft: &mut Draft) {
    match domain == "*" || domain.starts_with("*:") {
        true => draft.narrow(item, "not granted, as the original takes `*` only in a denial"),
        false => draft.allow_host(item, domain),
    }
}

fn credentials(root: &Node, base: &Tree, draft: &mut Draft) -> Result<()> {
    let credentials = root.get("credentials");
    draft.lose_others(&credentials, "files envVars allowPlaintextInject preset")?;
    for file in credentials.get("files").items()? {
        let path = file.get("path");
        restrict(Key::Deny, &path, &base.resolve(path.text()?), draft);
        if file.get("mode").one_of(&["deny", "mask"])? == "mask" {
            draft.narrow(&path, "denied, not masked");
        }
    }
    for variable in credentials.get("envVars").items()? {
        let name = variable.get("name").text()?;
        draft.add(Key::EnvPass, [format!("!{}", literal(name))]);
        if variable.get("mode").one_of(&["deny", "mask"])? == "mask" {
            mask(&variable, &root.get("network").get("allowedDomains"), draft)?;
        }
    }
    Ok(())
}

fn mask(variable: &Node, allowed: &Node, draft: &mut Draft) -> Result<()> {
    let (name, named) = (variable.get("name").text()?, variable.get("injectHosts"));
    let mut hosts = Vec::new();
    for item in if named.value.is_null() { allowed } else { &named }.items()? {
        hosts.extend(host::grant(item.text()?));
    }
    // We would send the value to loopback in clear text.
    let is_unfit = |it: &str| ["*:", "localhost:", "127.", "[::"].iter().any(|s| it.starts_with(s));
    hosts.retain(|it| !is_unfit(it));
    let is_name = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_');
    if hosts.is_empty() || !is_name || !variable.others("name mode injectHosts")?.is_empty() {
        draft.narrow(variable.get("name"), "withheld, not masked");
    } else {
        draft.set(&format!("secrets.{name}"), "from", format!("env:{name}"));
        draft.set(&format!("secrets.{name}"), "hosts", hosts);
    }
    Ok(())
}
