//! The secrets' real values. They are read here, put into headers here, and taken out of answers.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::Read;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::process::Stdio;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use agent_run_policy::net::Destination;
use agent_run_policy::secret::{Provider, Secret};
use agent_run_policy::{Judgement, Policy};
use anyhow::{Context, Result, ensure};
use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use hyper::HeaderMap;
use hyper::header::{HeaderValue, RANGE};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};

use crate::dial::GIVE_UP;
use crate::lock;
use crate::sieve::{Swap, swap};

const MAX_LEN: u64 = 16 << 10;
/// Earlier values and encodings are still looked for in answers, up to this many for each secret.
const MAX_SWAPS: usize = 64;
/// A value that a server has refused is read again, but not more often than this.
const MIN_AGE: Duration = Duration::from_secs(1);
/// A shorter value could be in a variable by chance.
const MIN_SOUGHT: usize = 8;
const RESERVED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// Servers log these, or show them to others, and none is for credentials.
const PUBLIC_HEADERS: [&str; 8] =
    ["user-agent", "referer", "origin", "from", "host", "accept", "content-", "access-control-"];

pub struct Secrets {
    policy: Arc<Policy>,
    held: Vec<Held>,
}

struct Held {
    secret: Secret,
    placeholder: String,
    value: Mutex<Value>,
    /// Taken while the value is read again, so that one request does it for all.
    renewal: tokio::sync::Mutex<()>,
}

#[derive(Clone)]
struct Value {
    text: String,
    read: Instant,
    refused: bool,
    swaps: Vec<Swap>,
    /// How many swaps there have ever been.
    revision: u64,
}

impl Secrets {
    /// The values from `before` a reload are still taken out of answers and of the record.
    pub(crate) fn read(policy: &Arc<Policy>, before: Option<&Secrets>) -> Result<Secrets> {
        let hold = |secret: &Secret| {
            let (text, placeholder) = (fetch(secret, policy)?, secret.placeholder());
            let earlier =
                before.and_then(|it| it.held.iter().find(|it| it.secret.name == secret.name));
            let mut value = earlier.map(|it| lock(&it.value).clone()).unwrap_or(Value {
                text: String::new(),
                read: Instant::now(),
                refused: false,
                swaps: Vec::new(),
                revision: 0,
            });
            value.set(text, &placeholder);
            Ok(Held {
                secret: secret.clone(),
                placeholder,
                value: Mutex::new(value),
                renewal: tokio::sync::Mutex::new(()),
            })
        };
        Ok(Secrets {
            held: policy.secrets.iter().map(hold).collect::<Result<_>>()?,
            policy: policy.clone(),
        })
    }

    /// What to change in the command's environment: an exposed secret is given in earnest, and any
    /// other is taken out of the variables that happen to hold it.
    pub fn environment(&self) -> Vec<(OsString, OsString)> {
        let (exposed, hidden): (Vec<_>, Vec<_>) =
            self.held.iter().partition(|it| it.secret.exposed);
        let swaps: Vec<_> = hidden
            .iter()
            .flat_map(|it| lock(&it.value).swaps.clone())
            .filter(|it| it.real.len() >= MIN_SOUGHT)
            .collect();
        let cleaned = self.policy.env.iter().filter_map(|(name, value)| {
            Some((name.clone(), OsString::from_vec(swap(&swaps, value.as_bytes()))))
                .filter(|(_, cleaned)| cleaned != value)
        });
        cleaned
            .chain(
                exposed
                    .iter()
                    .map(|it| (it.secret.name.clone().into(), lock(&it.value).text.clone().into())),
            )
            .collect()
    }

    /// `text` with a placeholder for every secret in it.
    pub fn redact(&self, text: &[u8]) -> Vec<u8> {
        self.held.iter().fold(text.into(), |text, held| swap(&lock(&held.value).swaps, &text))
    }

    fn bound_for(&self, destination: &Destination) -> impl Iterator<Item = &Held> {
        self.held.iter().filter(|it| it.secret.goes_to(destination))
    }

    pub(crate) fn any_goes_to(&self, destination: &Destination) -> bool {
        self.bound_for(destination).next().is_some()
    }

    /// Grows whenever there is a new swap for `destination`.
    pub(crate) fn revision(&self, destination: &Destination) -> u64 {
        self.bound_for(destination).map(|it| lock(&it.value).revision).sum()
    }

    /// What to take out of an answer from `destination`.
    pub(crate) fn swaps(&self, destination: &Destination) -> Vec<Swap> {
        self.bound_for(destination).flat_map(|it| lock(&it.value).swaps.clone()).collect()
    }

    /// The server has said that what it was sent is no good, so that may have expired.
    pub(crate) fn refused_by(&self, destination: &Destination) {
        self.bound_for(destination).for_each(|it| lock(&it.value).refused = true);
    }

    /// Puts real values in the place of placeholders. `confidential`: nobody can listen in.
    /// Returns the secrets that it has used.
    pub(crate) async fn inject(
        &self,
        destination: &Destination,
        headers: &mut HeaderMap,
        confidential: bool,
    ) -> Result<Vec<&Secret>, Judgement> {
        let mut used = Vec::new();
        if self.any_goes_to(destination) {
            // Two halves of an echo would each get past.
            headers.remove(RANGE);
        }
        for (_, header) in headers
            .iter_mut()
            .filter(|(name, _)| !PUBLIC_HEADERS.iter().any(|it| name.as_str().starts_with(it)))
        {
            let Ok(given) = header.to_str() else { continue };
            let basic = basic_credentials(given);
            let plain = basic.as_ref().map_or(given, |(_, decoded)| decoded);
            let (mut real, mut last) = (plain.to_owned(), None);
            for held in self.bound_for(destination).filter(|it| plain.contains(&it.placeholder)) {
                if !confidential {
                    return Err(held.secret.refusal("is never sent in clear text; use https"));
                }
                let value = self
                    .current(held)
                    .await
                    .map_err(|error| held.secret.refusal(&format!("has expired: {error:#}")))?;
                used.push(&held.secret);
                (real, last) = (real.replace(&held.placeholder, &value), Some(held));
            }
            let Some(held) = last else { continue };
            if let Some((token, _)) = basic {
                real = BASE64_STANDARD.encode(real);
                // To forget one would let the agent have it echoed.
                if !lock(&held.value)
                    .remember(Swap { real: real.clone().into(), shown: token.into() })
                {
                    return Err(held.secret.refusal("has been sent in too many forms"));
                }
                real.insert_str(0, "Basic ");
            }
            *header = HeaderValue::try_from(real)
                .map_err(|_| held.secret.refusal("cannot be put in a header"))?;
            header.set_sensitive(true);
        }
        Ok(used)
    }

    async fn current(&self, held: &Held) -> Result<String> {
        let _turn = held.renewal.lock().await;
        let (age, refused) = {
            let value = lock(&held.value);
            (value.read.elapsed(), value.refused)
        };
        if held.secret.ttl.is_some_and(|ttl| age >= ttl) || (refused && age >= MIN_AGE) {
            let (secret, policy) = (held.secret.clone(), self.policy.clone());
            let fetching = tokio::time::timeout(
                GIVE_UP,
                tokio::task::spawn_blocking(move || fetch(&secret, &policy)),
            );
            let text = fetching.await.context("reading it again takes too long")???;
            lock(&held.value).set(text, &held.placeholder);
        }
        Ok(lock(&held.value).text.clone())
    }
}

impl Value {
    fn set(&mut self, text: String, placeholder: &str) {
        if text != self.text {
            // What is forgotten here is older than the value before this one.
            self.swaps.drain(..self.swaps.len().saturating_sub(MAX_SWAPS / 2));
        }
        let in_json = text.replace('\\', "\\\\").replace('"', "\\\"");
        for real in [
            utf8_percent_encode(&text, RESERVED).to_string(),
            in_json.replace('/', "\\/"),
            in_json,
            text.clone(),
        ] {
            self.remember(Swap { real: real.into(), shown: placeholder.into() });
        }
        (self.text, self.read, self.refused) = (text, Instant::now(), false);
    }

    fn remember(&mut self, swap: Swap) -> bool {
        let known = self.swaps.iter().any(|it| it.real == swap.real);
        if !known && self.swaps.len() < MAX_SWAPS {
            self.swaps.push(swap);
            self.revision += 1;
            return true;
        }
        known
    }
}

/// The token of a `Basic` header, and what it says.
pub fn basic_credentials(header: &str) -> Option<(&str, String)> {
    let (_, token) =
        header.split_once(' ').filter(|(scheme, _)| scheme.eq_ignore_ascii_case("basic"))?;
    Some((token.trim(), String::from_utf8(BASE64_STANDARD.decode(token.trim()).ok()?).ok()?))
}

/// No error holds any of the value.
fn fetch(secret: &Secret, policy: &Policy) -> Result<String> {
    let read = || {
        let mut text = String::new();
        match &secret.from {
            Provider::Variable(name) => {
                text = policy
                    .context
                    .env
                    .get(OsStr::new(name))
                    .and_then(|it| it.to_str())
                    .with_context(|| {
                        format!("{name} is not set; set it, or give the secret `optional = true`")
                    })?
                    .into();
            }
            Provider::File(path) => {
                File::open(path)
                    .and_then(|it| it.take(MAX_LEN).read_to_string(&mut text))
                    .with_context(|| path.display().to_string())?;
            }
            Provider::Command(line) => text = output_of(line, policy)?,
        }
        let text = text.trim_start_matches('\u{feff}').trim();
        ensure!(!text.is_empty(), "it is empty");
        ensure!(text.len() < MAX_LEN as usize - 2, "it is longer than {} KiB", MAX_LEN >> 10);
        ensure!(
            !text.contains(|c: char| c == '\0' || (c.is_control() && !secret.exposed)),
            "it is not one line of text"
        );
        Ok(text.to_owned())
    };
    read().with_context(|| format!("{}: cannot read the secret {}", secret.origin, secret.name))
}

fn output_of(line: &str, policy: &Policy) -> Result<String> {
    let mut child =
        policy.host_command(line).stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut text = String::new();
    let read = child.stdout.take().context("no output")?.take(MAX_LEN).read_to_string(&mut text);
    let status = child.wait()?;
    ensure!(status.success(), "its command ended with {status}");
    Ok(read.map(|_| text)?)
}
