//! Long-lived agents. One file declares each, and becomes units: systemd does the supervising.

mod declaration;

use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

pub use declaration::{Declaration, check_name};

/// The variable that tells the command which instance it is, from 1.
pub const INSTANCE: &str = "AGENT_RUN_INSTANCE";

/// In an instance's runtime directory: it was killed, and nothing that needs it may start it again.
pub const KILLED: &str = "killed";

/// What the unit's `RuntimeDirectory` comes to.
pub fn runtime_directory(name: &str, instance: u8) -> PathBuf {
    format!("/run/agent-run-{name}.{instance}").into()
}

/// The unit that stands for all instances.
pub fn target(name: &str) -> String {
    format!("agent-run-{name}.target")
}

/// The target, the instances' template, and the two of the health check.
pub fn files(name: &str) -> [String; 4] {
    // A name has no dot, so no other service's units are called so.
    [".target", "@.service", ".health@.service", ".health@.timer"]
        .map(|end| format!("agent-run-{name}{end}"))
}

/// One word of a command line, in which systemd expands nothing.
fn word(text: &str) -> String {
    let escape = |c: char| match c {
        '"' | '\\' => format!("\\{c}"),
        '%' | '$' => format!("{c}{c}"),
        c if c.is_ascii_control() => format!("\\x{:02x}", u32::from(c)),
        c => c.into(),
    };
    format!("\"{}\"", text.chars().map(escape).collect::<String>())
}

fn line<'a>(words: impl IntoIterator<Item = &'a str>) -> String {
    words.into_iter().map(word).collect::<Vec<_>>().join(" ")
}

impl Declaration {
    /// Each unit's file name and text. `program` is the path of `agent-run`.
    pub fn units(&self, program: &Path) -> Result<Vec<(String, String)>> {
        let Declaration { name, user, workspace, health, .. } = self;
        let program = word(program.to_str().context("the path of agent-run is not UTF-8")?);
        let [target, service, check, timer] = files(name);
        let instance = |template: &str, number: &str| template.replace('@', &format!("@{number}"));
        let head = |what: &str| {
            format!(
                "# Written by `agent-run service`.\n[Unit]\nDescription=agent-run: {name}{what}\n"
            )
        };

        let instances: Vec<_> =
            (1..=self.instances).map(|number| instance(&service, &number.to_string())).collect();
        let instances = instances.join(" ");
        let all = format!(
            "{}Wants={instances}\nAfter={instances}\n\n[Install]\nWantedBy=multi-user.target\n",
            head("")
        );

        let unit = |needed: &String| {
            if needed.contains('.') { needed.clone() } else { self::target(needed) }
        };
        let needs = Vec::from_iter(
            ["agent-run.socket".into()].into_iter().chain(self.needs.iter().map(unit)),
        )
        .join(" ");
        let wants =
            health.as_ref().map_or_default(|_| format!("Wants={}\n", instance(&timer, "%i")));
        let policies = self.policy.iter().flat_map(|policy| ["--policy", policy]);
        let options = line(
            ["--service", "--name", name, "--workspace", workspace].into_iter().chain(policies),
        );
        let environment = self
            .environment_file
            .iter()
            .map(|file| format!("EnvironmentFile={}\n", file.replace('%', "%%")));
        let one = format!(
            "{head}PartOf={target}\nRequires={needs}\nAfter={needs}\n{wants}StartLimitIntervalSec=0\n\
             ConditionPathExists=!/run/agent-run-{name}.%i/{KILLED}\n\n\
             [Service]\nType=exec\nUser={user}\nWorkingDirectory={directory}\nEnvironment={INSTANCE}=%i\n{environment}\
             ExecStartPre={program} service back-off {first} {most}\n\
             ExecStart={program} {options} -- {command}\n\
             Restart={restart}\n\
             # That is how `agent-run kill` ends it.\nRestartPreventExitStatus=SIGTERM\n\
             SuccessExitStatus=143\nKillMode=mixed\nTimeoutStartSec=infinity\n\
             RuntimeDirectory=agent-run-{name}.%i\nRuntimeDirectoryMode=0700\nRuntimeDirectoryPreserve=yes\n",
            head = head(" %i"),
            directory = workspace.replace('%', "%%"),
            environment = environment.collect::<String>(),
            first = self.backoff.first.0,
            most = self.backoff.max.0,
            command = line(self.command.iter().map(String::as_str)),
            restart = self.restart.as_systemd(),
        );
        let checks = health.iter().flat_map(|health| {
            let (watched, every) = (instance(&service, "%i"), health.every.0);
            let probe = format!(
                "{}\n[Service]\nType=oneshot\nUser={user}\nEnvironment={INSTANCE}=%i\nTimeoutStartSec={}\nExecStart={}\n\
                 ExecStopPost=+{program} --user {user} --name {name} service checked %i {}\n",
                head(" %i, health check") + "StartLimitIntervalSec=0\n",
                health.timeout.0,
                line(["/bin/sh", "-c", &health.command]),
                health.failures,
            );
            let clock = format!(
                "{}BindsTo={watched}\nAfter={watched}\nDefaultDependencies=no\n\n\
                 [Timer]\nOnActiveSec={every}\nOnUnitInactiveSec={every}\nAccuracySec=100ms\n",
                head(" %i, health check"),
            );
            [(check.clone(), probe), (timer.clone(), clock)]
        });
        Ok([(target.clone(), all), (service.clone(), one)].into_iter().chain(checks).collect())
    }
}
