//! A first policy for a project, from the files at its top.

use std::path::Path;

/// A file that marks a kind of project, and the variables that its tools commonly need.
const KINDS: [(&str, &str, &[&str]); 6] = [
    ("Cargo.toml", "Rust", &["RUST_LOG", "RUST_BACKTRACE", "RUSTFLAGS"]),
    ("package.json", "Node", &["NODE_ENV"]),
    ("pyproject.toml", "Python", &["PYTHONPATH"]),
    ("requirements.txt", "Python", &["PYTHONPATH"]),
    ("go.mod", "Go", &["GOFLAGS"]),
    ("pom.xml", "Java", &["MAVEN_OPTS"]),
];

/// What runs with more authority than the agent has, once it is pushed.
const PIPELINES: [&str; 4] = [".github/workflows", ".gitlab-ci.yml", ".circleci", "Jenkinsfile"];

const SECRET_NAMES: [&str; 3] = ["secrets", ".secrets", ".npmrc"];
const SECRET_ENDINGS: [&str; 5] = ["pem", "key", "p12", "tfstate", "tfvars"];

pub fn starter_policy(workspace: &Path) -> String {
    let has = |name: &&str| workspace.join(name).exists();
    let kinds: Vec<_> = KINDS.iter().filter(|(marker, ..)| has(marker)).collect();
    let mut names: Vec<_> = kinds.iter().map(|(_, name, _)| *name).collect();
    let mut variables: Vec<_> =
        kinds.iter().flat_map(|(.., variables)| variables.iter().copied()).collect();
    names.dedup();
    variables.dedup();

    let top: Vec<_> =
        workspace.read_dir().into_iter().flatten().flatten().map(|entry| entry.path()).collect();
    let seen =
        |ending: &&str| top.iter().any(|path| path.extension().is_some_and(|it| it == *ending));
    let endings = SECRET_ENDINGS.into_iter().filter(seen).map(|ending| format!("**/*.{ending}"));
    let secrets: Vec<_> =
        SECRET_NAMES.into_iter().filter(has).map(String::from).chain(endings).collect();
    let pipelines: Vec<_> = PIPELINES.into_iter().filter(has).collect();
    let mut programs = vec!["git push --force*", "git push -f"];
    programs.extend(seen(&"tf").then_some("terraform apply"));

    format!(
        r#"# agent-run policy for this {kind}project. After an edit, run `agent-run trust`.
version = 1

# The default policy makes this directory writable, hides .env files and the rest of HOME,
# and protects git hooks. `agent-run check` tests what follows.
extends = ["default"]

[files]
# Neither read nor changed.
deny = {secrets}
# Read, but not changed.
readonly = {pipelines}

[exec]
deny = {programs}

[net]
# Nothing is reachable until it is listed. A denial prints the line to add.
allow = []

[env]
pass = {variables}

[expect]
allow = ["write README.md", "exec git status"]
deny = ["read .env", "read ~/.ssh/id_ed25519", "exec git push --force"]
"#,
        kind = if names.is_empty() { String::new() } else { names.join(" and ") + " " },
        secrets = crate::text::toml_list(&secrets),
        pipelines = crate::text::toml_list(&pipelines),
        programs = crate::text::toml_list(&programs),
        variables = crate::text::toml_list(&variables),
    )
}
