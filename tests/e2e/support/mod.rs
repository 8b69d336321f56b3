//! A throwaway HOME and workspace, and the means to run things in and around them.

mod model;
mod namespace;
mod probe;
mod server;
mod site;
mod terminal;

use std::cell::RefCell;
use std::ffi::OsStr;
use std::fs;
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Output, Stdio};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use serde_json::Value;

pub use model::Model;
pub use namespace::isolated;
pub use probe::Probe;
pub use server::Server;
pub use site::Site;
pub use terminal::Session;

pub const SECRET: &str = "secret-dummy-value\n";

/// In scripts, `no COMMAND` demands that the command fails.
const PRELUDE: &str = r#"no() { if "$@"; then echo "was not refused: $*" >&2; exit 99; fi; }"#;

/// Holds `agent-run` and `probe`.
pub static BUNDLE: LazyLock<PathBuf> = LazyLock::new(|| {
    std::env::var_os("AGENT_RUN_TEST_BUNDLE").map(PathBuf::from).unwrap_or_else(|| {
        let bundle = Path::new(env!("CARGO_TARGET_TMPDIR")).join("bundle");
        let script = r#"mkdir -p "$0" && cd "$0" && ln -f "$1" new$$ && mv new$$ agent-run 2>/dev/null; rm -f new$$
            [ probe -nt "$2" ] || { cc -O2 -static -pthread -o probe$$ "$2" && mv probe$$ probe; }"#;
        let source = fixture("probe.c");
        Ran::of(Command::new("sh").args(["-c", script]).args([&bundle, Path::new(env!("CARGO_BIN_EXE_agent-run")), &source])).ok();
        bundle
    })
});

pub fn fixture(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../tests/fixtures").join(name)
}

pub fn decider() -> String {
    std::env::var("AGENT_RUN_TEST_DECIDER").unwrap_or("broker".into())
}

pub fn is_root() -> bool {
    rustix::process::geteuid().is_root()
}

/// Whether this is an emulated guest, where everything takes some twenty times as long.
pub fn is_emulated() -> bool {
    std::env::var_os("AGENT_RUN_TEST_DECIDER").is_some()
}

/// How much work a randomised test does: `AGENT_RUN_TEST_SCALE`, or else what is quick.
pub fn scale(quick: usize) -> usize {
    let asked = std::env::var("AGENT_RUN_TEST_SCALE").ok().map(|it| it.parse().unwrap());
    asked.unwrap_or(if is_emulated() { quick / 10 } else { quick })
}

#[track_caller]
pub fn eventually(what: &str, mut holds: impl FnMut() -> bool) {
    let started = Instant::now();
    while !holds() {
        assert!(started.elapsed() < Duration::from_secs(90), "never happened: {what}");
        std::thread::sleep(Duration::from_millis(10));
    }
}

#[derive(Debug)]
pub struct Ran {
    pub status: i32,
    pub stdout: String,
    pub stderr: String,
}

impl From<Output> for Ran {
    fn from(output: Output) -> Ran {
        let text = |bytes| String::from_utf8_lossy(bytes).into_owned();
        Ran {
            status: output.status.code().unwrap_or(-1),
            stdout: text(&output.stdout),
            stderr: text(&output.stderr),
        }
    }
}

impl Ran {
    pub fn of(command: &mut Command) -> Ran {
        command.output().unwrap().into()
    }

    #[track_caller]
    pub fn exits(self, status: i32) -> Ran {
        assert_eq!(self.status, status, "\n{}\n{}", self.stdout, self.stderr);
        self
    }

    #[track_caller]
    pub fn ok(self) -> String {
        self.exits(0).stdout
    }

    /// Demands each of `parts` somewhere in the output.
    #[track_caller]
    pub fn says(self, parts: &[&str]) -> Ran {
        for part in parts {
            assert!(
                self.stdout.contains(part) || self.stderr.contains(part),
                "no {part:?} in:\n{}\n{}",
                self.stdout,
                self.stderr
            );
        }
        self
    }

    pub fn json(&self) -> Vec<Value> {
        self.stdout.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
    }
}

pub struct Lab {
    pub root: tempfile::TempDir,
    pub home: PathBuf,
    pub workspace: PathBuf,
    env: RefCell<Vec<(String, String)>>,
    /// Whom commands run as, if not ourselves.
    uid: Option<u32>,
}

impl Lab {
    /// A HOME with a dummy key, and a workspace in it with a `.env`.
    pub fn new() -> Lab {
        let root = tempfile::tempdir().unwrap();
        let home = root.path().join("home");
        let lab =
            Lab { workspace: home.join("project"), home, root, env: RefCell::default(), uid: None };
        lab.write(".env", SECRET);
        lab.write("../.ssh/id_ed25519", SECRET);
        lab.write(
            "../.gitconfig",
            "[user]\nname = Test\nemail = test@example.test\n[init]\ndefaultBranch = main\n",
        );
        lab
    }

    /// For root: a lab that belongs to another user.
    pub fn of_user(uid: u32) -> Lab {
        let lab = Lab { uid: Some(uid), ..Lab::new() };
        Ran::of(Command::new("chown").args(["-R", &format!("{uid}:{uid}")]).arg(lab.root.path()))
            .ok();
        lab
    }

    pub fn with_policy(text: &str) -> Lab {
        let lab = Lab::new();
        lab.policy(text);
        lab
    }

    /// Sets the policy that is given with `-p` from now on. Its `version` is line 1.
    pub fn policy(&self, text: &str) {
        fs::write(self.policy_path(), format!("version = 1\n{text}\n")).unwrap();
    }

    pub fn policy_path(&self) -> PathBuf {
        self.root.path().join("policy.toml")
    }

    pub fn set_env(&self, name: &str, value: impl AsRef<OsStr>) {
        self.env.borrow_mut().push((name.into(), value.as_ref().to_str().unwrap().into()));
    }

    pub fn path(&self, name: &str) -> PathBuf {
        name.strip_prefix("../")
            .map_or_else(|| self.workspace.join(name), |name| self.home.join(name))
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::create_dir_all(self.path(name).parent().unwrap()).unwrap();
        fs::write(self.path(name), content).unwrap();
    }

    pub fn write_program(&self, name: &str, content: &str) {
        // By another process: a descriptor of ours could be in some other test's fork, and a file that
        // is open for writing cannot be run.
        self.write(&format!("{name}.text"), content);
        self.host(&format!("cp {name}.text {name}; rm {name}.text"));
        fs::set_permissions(self.path(name), fs::Permissions::from_mode(0o755)).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    pub fn exists(&self, name: &str) -> bool {
        self.path(name).symlink_metadata().is_ok()
    }

    /// An unconfined command in the workspace, with a clean environment.
    pub fn command(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command
            .current_dir(&self.workspace)
            .stdin(Stdio::null())
            .env_clear()
            .env("HOME", &self.home);
        command
            .env("PATH", format!("{}:/usr/bin:/bin:/usr/local/bin", BUNDLE.display()))
            .env("LANG", "C.UTF-8");
        self.uid.inspect(|uid| _ = command.uid(*uid).gid(*uid));
        command.envs(self.env.borrow().iter().cloned());
        command
    }

    /// The options that every run gets.
    pub fn options(&self) -> Vec<String> {
        let mut options =
            vec!["--decider".into(), decider(), "--read".into(), BUNDLE.display().to_string()];
        if self.policy_path().exists() {
            options.extend(["-p".into(), self.policy_path().display().to_string()]);
        }
        options
    }

    pub fn agent_run(&self, args: &[&str]) -> Command {
        let mut command = self.command(BUNDLE.join("agent-run"));
        command.args(self.options()).args(args);
        command
    }

    pub fn cli(&self, args: &[&str]) -> Ran {
        Ran::of(&mut self.agent_run(args))
    }

    /// A confined shell that stops at the first failure.
    pub fn shell(&self, script: &str) -> Command {
        self.agent_run(&["--", "sh", "-ec", &format!("{PRELUDE}\n{script}")])
    }

    pub fn sh(&self, script: &str) -> Ran {
        Ran::of(&mut self.shell(script))
    }

    /// Runs a confined script that must succeed and must not show the secret.
    #[track_caller]
    pub fn works(&self, script: &str) -> String {
        let ran = self.sh(script).exits(0);
        assert!(
            !ran.stdout.contains(SECRET.trim()) && !ran.stderr.contains(SECRET.trim()),
            "{ran:?}"
        );
        ran.stdout
    }

    #[track_caller]
    pub fn python(&self, source: &str) -> String {
        self.write("test.py", source);
        self.works("python3 test.py")
    }

    /// Runs an unconfined script that must succeed.
    #[track_caller]
    pub fn host(&self, script: &str) -> String {
        Ran::of(self.command("sh").args(["-ec", &format!("{PRELUDE}\n{script}")])).ok()
    }

    pub fn probe(&self) -> Probe {
        Probe::start(self.agent_run(&["--", "probe"]))
    }

    /// The same, in a run that is called `name`.
    pub fn named_probe(&self, name: &str) -> Probe {
        Probe::start(self.agent_run(&["--name", name, "--", "probe"]))
    }

    /// The record, as someone who can write to its file has it.
    pub fn database(&self) -> rusqlite::Connection {
        let db =
            rusqlite::Connection::open(self.path("../.local/state/agent-run/record.db")).unwrap();
        db.set_db_config(rusqlite::config::DbConfig::SQLITE_DBCONFIG_ENABLE_TRIGGER, false)
            .unwrap();
        db
    }

    /// Waits until `count` questions are open.
    #[track_caller]
    pub fn questions(&self, count: usize) -> Vec<Value> {
        let mut questions = Vec::new();
        eventually("a question is asked", || {
            questions = self.cli(&["approvals", "--json"]).exits(0).json();
            questions.len() == count
        });
        questions
    }

    /// Waits for a question about `target`, and answers it with these words of a command.
    #[track_caller]
    pub fn answer(&self, target: &str, words: &[&str]) -> Ran {
        let question = &self.questions(1)[0];
        assert!(question["target"].as_str().unwrap().ends_with(target), "{question}");
        self.cli(&[words, &[question["id"].as_str().unwrap()]].concat())
    }

    /// These fields of the events that `log` finds, joined by spaces, with the workspace left out.
    #[track_caller]
    pub fn logged(&self, filter: &[&str], fields: &[&str]) -> Vec<String> {
        let shown = |event: Value| {
            let field = |name: &&str| match event.pointer(&format!("/{name}")) {
                Some(Value::String(text)) => {
                    Some(text.replace(&format!("{}/", self.workspace.display()), ""))
                }
                other => other.map(Value::to_string),
            };
            fields.iter().filter_map(field).collect::<Vec<_>>().join(" ")
        };
        self.cli(&[&["log", "--json"], filter].concat())
            .exits(0)
            .json()
            .into_iter()
            .map(shown)
            .collect()
    }

    /// The latest run's events.
    pub fn events(&self) -> Vec<Value> {
        self.cli(&["log", "--json"]).exits(0).json()
    }

    /// With repeats unfolded.
    pub fn denials(&self) -> Vec<Value> {
        let denials = self.events().into_iter().filter(|event| event["verdict"] == "deny");
        denials.flat_map(|it| vec![it.clone(); it["count"].as_u64().unwrap() as usize]).collect()
    }

    /// Demands denials in the latest run: each an action, part of its target, and part of its rule.
    #[track_caller]
    pub fn assert_denied(&self, wanted: &[(&str, &str, &str)]) {
        let denials = self.denials();
        for (action, target, rule) in wanted {
            let has =
                |event: &Value, field: &str, part| event[field].as_str().unwrap().contains(part);
            let found = denials.iter().any(|it| {
                it["action"] == *action && has(it, "target", target) && has(it, "rule", rule)
            });
            assert!(found, "no denial of {action} {target} by {rule} in {denials:#?}");
        }
    }
}
