//! The settings that make git run nothing. Whatever is not listed is taken to run something.

use super::config::Setting;
use crate::view::leads_to_cache;

/// Habits that are as right inside a run as outside it, by section.
const PREFERENCES: [(&str, &str); 16] = [
    ("user", "name email useconfigonly"),
    ("author", "name email"),
    ("committer", "name email"),
    ("core", "autocrlf eol safecrlf quotepath whitespace abbrev commentchar"),
    ("init", "defaultbranch"),
    ("pull", "rebase ff"),
    ("push", "default autosetupremote followtags"),
    ("fetch", "prune prunetags"),
    ("merge", "ff conflictstyle"),
    ("rebase", "autostash autosquash updaterefs"),
    ("rerere", "enabled"),
    ("diff", "algorithm renames"),
    ("branch", "autosetupmerge autosetuprebase sort"),
    ("color", "ui"),
    ("advice", "detachedhead"),
    ("safe", "directory"),
];

/// What git itself records about a repository, and how it is signed.
const BOOKKEEPING: [(&str, &str); 13] = [
    ("core", "repositoryformatversion filemode bare logallrefupdates ignorecase symlinks"),
    ("core", "precomposeunicode sparsecheckout sparsecheckoutcone untrackedcache compression"),
    ("extensions", "objectformat worktreeconfig refstorage relativeworktrees"),
    ("index", "sparse"),
    ("gc", "auto"),
    ("maintenance", "auto"),
    ("lfs", "repositoryformatversion"),
    ("receive", "denycurrentbranch denynonfastforwards"),
    ("submodule", "active"),
    ("user", "signingkey"),
    ("commit", "gpgsign"),
    ("tag", "gpgsign"),
    ("gpg", "format"),
];

/// The same, for sections that name a remote, branch or submodule.
const NAMED: [(&str, &str); 3] = [
    ("remote", "fetch push mirror tagopt prune promisor partialclonefilter gh-resolved"),
    ("branch", "merge rebase description vscode-merge-base"),
    ("submodule", "active branch path ignore shallow"),
];

fn listed(setting: &Setting, table: &[(&str, &str)]) -> bool {
    table.iter().any(|(section, names)| {
        *section == setting.section && names.split(' ').any(|name| name == setting.name)
    })
}

pub fn is_preference(setting: &Setting) -> bool {
    setting.subsection.is_none() && listed(setting, &PREFERENCES)
}

pub fn is_harmless(setting: &Setting) -> bool {
    match (setting.section.as_str(), &setting.subsection, setting.name.as_str()) {
        ("remote", None, "pushdefault")
        | ("remote", Some(_), "url" | "pushurl")
        | ("branch", Some(_), "remote" | "pushremote")
        | ("submodule", Some(_), "url") => is_plain_url(setting.text()),
        ("submodule", Some(_), "update") => {
            ["checkout", "rebase", "merge", "none"].contains(&setting.text())
        }
        (_, Some(_), _) => listed(setting, &NAMED),
        (_, None, _) => is_preference(setting) || listed(setting, &BOOKKEEPING),
    }
}

/// Other schemes, and `helper::address`, start a `git-remote-*` program; `ext::` runs a command.
fn is_plain_url(url: &str) -> bool {
    let (scheme, rest) = url.split_once("://").unwrap_or(("file", url));
    let names_helper = url.split_once("::").is_some_and(|(helper, _)| !helper.contains(['/', '[']));
    let disguised = rest.starts_with('-')
        || url.contains('\n')
        || (url.starts_with("file:") && url.contains('%'));
    let is_known = ["https", "http", "ssh", "git", "file"].contains(&scheme);
    is_known && !names_helper && !disguised && !leads_to_cache(url.as_bytes())
}
