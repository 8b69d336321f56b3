//! For `git-ssh`: the user's ssh agent, and the hosts of the repository's remotes.

use std::collections::BTreeSet;
use std::os::unix::ffi::OsStrExt;

use super::Findings;
use crate::document::Document;
use crate::git::Repository;
use crate::glob::escape;
use crate::text::toml_string;
use crate::{Context, Key};

pub(super) fn find(found: &mut Findings, document: &Document, context: &Context) {
    let socket = context.var("SSH_AUTH_SOCK").map(|path| context.cwd.join(path));
    let entry = |path: std::path::PathBuf| format!("unix:{}", escape(path.as_os_str().as_bytes()));
    found.list("net.allow", socket.map(|path| toml_string(&entry(path))));

    // A run can point a remote at any server that the user's keys open. So a remote is asked about,
    // until the user's own policy names it.
    let repository = Repository::discover(context);
    let is_named = |host: &String| document.list(Key::NetAllow).any(|rule| rule.text == *host);
    let hosts: BTreeSet<_> =
        repository.remotes().filter_map(ssh_host).filter(|it| !is_named(it)).collect();
    let entry = |host: &String| format!("{{ to = {}, program = \"git\" }}", toml_string(host));
    found.list("net.ask", hosts.iter().map(entry));
}

/// `host:port`, if git would reach `url` by ssh.
fn ssh_host(url: &str) -> Option<String> {
    let authority = match url.split_once("://") {
        Some(("ssh" | "git+ssh" | "ssh+git", rest)) => rest.split('/').next()?,
        Some(_) => return None,
        None => {
            url.split_once(':')
                .filter(|(host, path)| !host.contains('/') && !path.starts_with(':'))?
                .0
        }
    };
    super::destination(authority.rsplit('@').next()?, 22)
}

#[cfg(test)]
mod tests {
    use super::ssh_host;

    #[test]
    fn only_one_host_that_is_reached_by_ssh_counts() {
        assert_eq!(ssh_host("git@git.test:a/b.git").unwrap(), "git.test:22");
        assert_eq!(ssh_host("ssh://git@Git.test:2222/a").unwrap(), "git.test:2222");
        for url in
            ["https://git.test/a", "../a:b", "ext::sh", "*:a", "ssh://*.test/a", "ssh://a.test:*/"]
        {
            assert_eq!(ssh_host(url), None, "{url}");
        }
    }
}
