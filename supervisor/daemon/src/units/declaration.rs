//! The file that declares a service.

use std::io::Read;
use std::num::NonZeroU8;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde::Deserialize;

const MAX_BYTES: u64 = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Declaration {
    version: u32,
    #[serde(default)]
    pub name: String,
    pub command: Vec<String>,
    pub user: String,
    pub workspace: String,
    #[serde(default)]
    pub policy: Vec<String>,
    pub environment_file: Option<String>,
    #[serde(default = "one")]
    pub instances: u8,
    #[serde(default)]
    pub restart: Restart,
    #[serde(default)]
    pub backoff: Backoff,
    /// Other services by name, or systemd's units.
    #[serde(default)]
    pub needs: Vec<String>,
    pub health: Option<Health>,
}

fn one() -> u8 {
    1
}

#[derive(Clone, Copy, Default, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Restart {
    Always,
    #[default]
    OnFailure,
    Never,
}

impl Restart {
    pub fn as_systemd(self) -> &'static str {
        match self {
            Restart::Always => "always",
            Restart::OnFailure => "on-failure",
            Restart::Never => "no",
        }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Backoff {
    pub first: Seconds,
    pub max: Seconds,
}

impl Default for Backoff {
    fn default() -> Backoff {
        Backoff { first: Seconds(1), max: Seconds(300) }
    }
}

#[derive(Deserialize)]
#[serde(default, deny_unknown_fields)]
pub struct Health {
    pub command: String,
    pub every: Seconds,
    pub timeout: Seconds,
    pub failures: NonZeroU8,
}

impl Default for Health {
    fn default() -> Health {
        let failures = NonZeroU8::MIN.saturating_add(2);
        Health { command: String::new(), every: Seconds(30), timeout: Seconds(10), failures }
    }
}

#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "String")]
pub struct Seconds(pub u32);

impl TryFrom<String> for Seconds {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Seconds, Self::Error> {
        let seconds =
            agent_run_policy::quota::duration(&text).and_then(|it| it.as_secs().try_into().ok());
        seconds
            .filter(|it| *it > 0)
            .map(Seconds)
            .ok_or("expected a number of s, m, h or d, such as \"30s\"")
    }
}

fn is_made_of(text: &str, others: &str) -> bool {
    let fits = |c: char| c.is_ascii_alphanumeric() || others.contains(c);
    (1..=100).contains(&text.len()) && !text.starts_with('-') && text.chars().all(fits)
}

pub fn check_name(name: &str) -> Result<()> {
    ensure!(
        is_made_of(name, "-_"),
        "a service's name is letters, digits, - and _, unlike `{name}`"
    );
    Ok(())
}

impl Declaration {
    /// Paths in it start at the file's directory, and the name is by default the file's.
    pub fn read(path: &Path) -> Result<Declaration> {
        let read = || {
            let mut text = String::new();
            let len = std::fs::File::open(path)?.take(MAX_BYTES).read_to_string(&mut text)?;
            ensure!((len as u64) < MAX_BYTES, "it is larger than {} MiB", MAX_BYTES >> 20);
            let parsed = toml::from_str::<Declaration>(&text).map_err(|error| {
                let before = &text.as_bytes()[..error.span().map_or(0, |span| span.start)];
                anyhow::anyhow!(
                    "line {}: {}",
                    before.split(|byte| *byte == b'\n').count(),
                    error.message()
                )
            });
            parsed?.complete(&std::path::absolute(path)?)
        };
        read().with_context(|| format!("cannot use the service file {}", path.display()))
    }

    fn complete(mut self, path: &Path) -> Result<Declaration> {
        ensure!(self.version == 1, "`version` must be 1");
        let stem =
            path.file_name().and_then(|name| name.to_str()?.split('.').next()).unwrap_or_default();
        self.name = if self.name.is_empty() { stem } else { self.name.trim() }.into();
        self.user = self.user.trim().into();
        check_name(&self.name)?;
        ensure!(is_made_of(&self.user, "-_."), "`{}` is no user's name", self.user);
        ensure!(self.instances > 0, "`instances` must be from 1 to 255");
        ensure!(
            self.backoff.first.0 <= self.backoff.max.0,
            "`backoff.first` is longer than `backoff.max`"
        );
        ensure!(
            self.command.first().is_some_and(|it| !it.is_empty()),
            "`command` is a list that begins with a program"
        );
        ensure!(
            self.health.as_ref().is_none_or(|it| !it.command.trim().is_empty()),
            "[health] needs a `command`"
        );
        let lines =
            self.command.iter().chain(&self.policy).chain(self.health.iter().map(|it| &it.command));
        ensure!(lines.into_iter().all(|it| !it.contains('\0')), "no command or name can hold NUL");
        for needed in &mut self.needs {
            *needed = needed.trim().into();
            ensure!(*needed != self.name, "a service cannot need itself");
            ensure!(
                is_made_of(needed, "-_.@:"),
                "`{needed}` is the name of neither a service nor a unit"
            );
        }
        let beside = |name: &str| {
            path.with_file_name(name.trim())
                .components()
                .collect::<std::path::PathBuf>()
                .to_string_lossy()
                .into_owned()
        };
        for place in [&mut self.workspace].into_iter().chain(&mut self.environment_file) {
            *place = beside(place);
            ensure!(
                !place.contains(|c: char| c.is_control() || c == '\\'),
                "systemd cannot be given the path {place}"
            );
        }
        for policy in &mut self.policy {
            *policy = Some(beside(policy))
                .filter(|it| Path::new(it).is_file())
                .unwrap_or(policy.trim().into());
        }
        Ok(self)
    }
}
