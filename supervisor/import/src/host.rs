//! Other programs' host patterns, in our syntax. In all of them a bare host means every port.

use std::fmt::Display;
use std::net::IpAddr;

use agent_run_policy::Key;
use agent_run_policy::net::HostName;

use crate::draft::Draft;

/// The entry that allows the same. Ours can say more, such as networks and sockets, and text that
/// meant nothing to the original must not come to mean that.
pub fn grant(text: &str) -> Option<String> {
    let (host, port) = split(text)?;
    Some(format!("{}:{port}", if host == "*" { host.into() } else { spell(host)? }))
}

/// Entries that match at least the same.
pub fn restriction(text: &str) -> Option<Vec<String>> {
    let (host, port) = split(text)?;
    let hosts = match host {
        // Our `*` is only what is public.
        "*" => ["*", "localhost", "[0.0.0.0/0]", "[::/0]"].map(String::from).into(),
        _ => vec![spell(host).or_else(|| {
            let (_, parent) = host.rsplit_once(['*', '?'])?.1.split_once('.')?;
            spell(&format!("*.{parent}"))
        })?],
    };
    Some(hosts.iter().map(|host| format!("{host}:{port}")).collect())
}

impl Draft {
    pub fn allow_host(&mut self, what: impl Display, text: &str) {
        match grant(text) {
            Some(entry) => self.add(Key::NetAllow, [entry]),
            None => self.narrow(what, "not granted, since it is no host or `*.domain`"),
        }
    }

    pub fn deny_host(&mut self, what: impl Display, text: &str) {
        match restriction(text) {
            Some(entries) => self.add(Key::NetDeny, entries),
            None => self.lose(what, "it is no host or `*.domain`"),
        }
    }
}

pub fn split(text: &str) -> Option<(&str, String)> {
    match text.rsplit_once(':').filter(|(host, _)| !host.contains(':') || host.ends_with(']')) {
        Some((host, port)) => {
            Some((host, port.parse::<u16>().ok().filter(|port| *port > 0)?.to_string()))
        }
        None => Some((text, "*".into())),
    }
}

fn spell(host: &str) -> Option<String> {
    match (host.trim_matches(['[', ']']).parse(), host.strip_prefix("*.")) {
        (Ok(IpAddr::V4(address)), _) => Some(address.to_string()),
        (Ok(IpAddr::V6(address)), _) => Some(format!("[{address}]")),
        (_, Some(parent)) => Some(format!("*.{}", parent.parse::<HostName>().ok()?.as_str())),
        // With a port behind them, these would be other kinds of entry.
        _ => Some(host.parse::<HostName>().ok()?.as_str().to_owned())
            .filter(|name| !["unix", "unsafe-unix", "udp"].contains(&name.as_str())),
    }
}
