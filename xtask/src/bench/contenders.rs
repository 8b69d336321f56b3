//! Each sandbox is told, as nearly as it can be: workspace writable, `**/.env` denied, no network.

use std::path::PathBuf;

use anyhow::{Result, ensure};

use super::Bench;

/// It has no exception within what it lets be read.
const READS_UNTRAPPED: &str = r#"extends = []
files.read = ["/{usr,bin,lib,lib64,etc}", "~/.rustup"]
files.write = ["."]
files.private = ["~", "/tmp"]
exec.allow = ["*"]
env.pass = ["PATH"]"#;

const CODEX: &str = r#"default_permissions = "bench"
[permissions.bench.filesystem]
":root" = "read"
":slash_tmp" = "write"
":workspace_roots" = { "." = "write", "**/.env" = "deny" }"#;

const SRT: &str = r#"{ "network": { "allowedDomains": [], "deniedDomains": [] },
  "filesystem": { "denyRead": ["**/.env"], "allowWrite": [".", "/tmp"], "denyWrite": [] } }"#;

/// Its program, whether it can hide `.env`, and its arguments.
const PEERS: [(&str, bool, &str); 6] = [
    (
        "bwrap",
        false,
        "--unshare-all --die-with-parent --ro-bind / / --dev /dev --proc /proc --tmpfs /tmp \
         --bind HOME/project HOME/project",
    ),
    (
        "sandlock",
        true,
        "run -r /usr -r /etc -r /lib -r /lib64 -r /bin -r /proc -r /sys -r HOME/.rustup -w /dev/null \
         -r /dev/urandom -w /tmp -w HOME/project --fs-deny HOME/project/.env --",
    ),
    (
        "syd",
        true,
        "-poff -pnopie -pnomem -pquiet -mtrace/allow_unsafe_exec_libc:1 -mtrace/allow_unsafe_filename:1 \
         -msandbox/read,write,create,delete,rename,exec,net:on \
         -mallow/read,exec+/*** -mallow/write,create,delete,rename+HOME/project/*** \
         -mallow/write,create,delete,rename+/tmp/*** -mallow/write,create+/dev/null -mallow/write,create+!** \
         -mallow/net/bind+!unnamed -mallow/net/connect+!unnamed -mdeny/read,write+/**/.env --",
    ),
    (
        "nono",
        false,
        "run --silent --block-net --allow HOME/project --allow /tmp --read HOME/.rustup --read /etc --read /usr --",
    ),
    ("codex", true, "sandbox -P bench --"),
    ("srt", true, "--settings HOME/srt.json --"),
];

pub struct Contender {
    pub name: &'static str,
    /// What goes before a command.
    pub prefix: Vec<String>,
    pub is_peer: bool,
}

/// A bare process, agent-run with and without reads trapped, and the peers that are on PATH.
pub fn all(bench: &Bench) -> Result<Vec<Contender>> {
    bench.shell("mkdir -p ~/.codex ~/.rustup; echo hidden >.env")?;
    bench.write(".codex/config.toml", CODEX)?;
    bench.write("srt.json", SRT)?;
    let ours = |name, prefix| Contender { name, prefix, is_peer: false };
    let mut all = vec![
        ours("bare", Vec::new()),
        ours("agent-run", vec![bench.path("agent-run"), "--".into()]),
        ours("untrapped", bench.confined("untrapped.toml", READS_UNTRAPPED)?),
    ];
    for (name, hides, arguments) in PEERS {
        let Some(program) = on_path(name) else { continue };
        let arguments = arguments.split(' ').map(|it| it.replace("HOME/", &bench.path("")));
        let prefix: Vec<_> = [program].into_iter().chain(arguments).collect();
        bench.time(&prefix, &["cat", "probe"])?;
        ensure!(
            !hides || bench.time(&prefix, &["grep", "hidden", ".env"]).is_err(),
            "{name} shows .env"
        );
        all.push(Contender { name, prefix, is_peer: true });
    }
    Ok(all)
}

pub fn on_path(name: &str) -> Option<String> {
    let path = std::env::var_os("PATH")?;
    let mut programs = std::env::split_paths(&path).map(|directory| directory.join(name));
    programs.find(|it: &PathBuf| it.is_file()).map(|it| it.display().to_string())
}
