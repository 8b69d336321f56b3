//! `[secrets]`: where each comes from, and where it may go. Reading one is the gateway's job.

use std::path::PathBuf;
use std::time::Duration;

use crate::document::WrittenSecret;
use crate::glob::expand_literal;
use crate::net::{Destination, Pattern};
use crate::{Context, Error, Judgement, Origin};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Provider {
    Variable(String),
    File(PathBuf),
    Command(String),
}

#[derive(Clone, Debug)]
pub struct Secret {
    /// The variable that the command finds it in.
    pub name: String,
    pub from: Provider,
    /// Whether the command gets the value itself, and not a placeholder.
    pub exposed: bool,
    /// How long a value is used before it is read again.
    pub ttl: Option<Duration>,
    pub origin: Origin,
    hosts: Vec<Pattern>,
}

impl Secret {
    /// `None` for an optional secret that is not there.
    pub(crate) fn compile(
        written: &WrittenSecret,
        context: &Context,
    ) -> Result<Option<Secret>, Error> {
        let WrittenSecret { name, origin, from, hosts, expose, ttl, optional } = written;
        let missing = || {
            Error::new("a secret needs `from`")
                .help(format!("for example: from = \"env:{name}\""))
                .at(origin)
        };
        let (from, at) = from.as_ref().ok_or_else(missing)?;
        let from = match from
            .split_once(':')
            .map(|(kind, rest)| (kind.trim(), rest.trim()))
            .filter(|(_, rest)| !rest.is_empty())
        {
            Some(("env", variable)) => Provider::Variable(variable.into()),
            Some(("file", path)) => Provider::File(
                context
                    .workspace
                    .join(expand_literal(path, context).map_err(|error| error.at(at))?),
            ),
            Some(("command", line)) => Provider::Command(line.into()),
            // Not quoted: it may be the secret itself.
            _ => {
                return Err(Error::new(format!(
                    "{at}: `from` must begin with env:, file: or command:"
                ))
                .help("a policy never holds the value"));
            }
        };
        let exposed = *expose == Some(true);
        if hosts.is_empty() && !exposed {
            let error = Error::new("a secret needs the `hosts` that it may be sent to");
            return Err(error
                .help("or `expose = true`, to give the command the value itself")
                .at(origin));
        }
        let hosts = hosts
            .iter()
            .map(|(host, origin)| Pattern::parse(host.trim()).map_err(|error| error.at(origin)));
        let is_absent = *optional == Some(true)
            && match &from {
                Provider::Variable(variable) => context.var(variable).is_none(),
                Provider::File(path) => matches!(path.try_exists(), Ok(false)),
                Provider::Command(_) => false,
            };
        let secret = Secret {
            name: name.clone(),
            from,
            exposed,
            ttl: *ttl,
            origin: origin.clone(),
            hosts: hosts.collect::<Result<_, _>>()?,
        };
        Ok((!is_absent).then_some(secret))
    }

    /// The same in every run, so that a tool may save it.
    pub fn placeholder(&self) -> String {
        format!("agent-run-{}-placeholder", self.name)
    }

    pub fn goes_to(&self, destination: &Destination) -> bool {
        !self.exposed && self.hosts.iter().any(|it| it.matches(destination, true))
    }

    pub fn grant(&self) -> Judgement {
        let reason = format!("secrets.{}", self.name);
        Judgement { rule: self.origin.to_string(), ..Judgement::unruled(&reason) }
    }

    pub fn refusal(&self, why: &str) -> Judgement {
        Judgement::firmly(&self.origin, format!("the secret {} {why}", self.name))
    }
}
