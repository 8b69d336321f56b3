//! One run as JSON Lines, with all that it takes to verify it elsewhere.

use std::cell::Cell;
use std::collections::HashSet;
use std::io::{BufRead, Read};

use serde::{Deserialize, Serialize};

use crate::check::Checker;
use crate::model::Mark;
use crate::{
    Action, Error, Filter, Findings, PolicyText, PublicKey, Record, Recorded, Result, Run,
};

const FORMAT: u32 = 1;
const MAX_LINE: u64 = 32 << 20;

/// The run comes first, and each policy before whatever names it.
#[derive(Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Line {
    Export { format: u32, key: PublicKey, run: Box<Run>, anchor: Option<Mark> },
    Policy(PolicyText),
    Event(Box<Recorded>),
}

impl Record {
    pub fn export<E: From<Error>>(
        &self,
        id: &str,
        mut write: impl FnMut(Line) -> Result<(), E>,
    ) -> Result<(), E> {
        let key = self.public_key()?;
        let mut snapshot = self.snapshot(&key)?;
        let (run, anchor, last) = (self.run(id)?, snapshot.anchors.remove(id), self.last_seq()?);
        drop(snapshot);
        let policy = |digest: Option<_>| digest.map_or(Ok(None), |digest| self.policy(&digest));
        let first = policy(run.start.policy_digest)?;
        write(Line::Export { format: FORMAT, key, run: run.into(), anchor })?;
        first.into_iter().try_for_each(|text| write(Line::Policy(text)))?;
        let filter = Filter { run: Some(id.into()), ..Filter::default() };
        self.events(&filter, |recorded| {
            if recorded.seq > last {
                return Ok(());
            }
            let reloaded =
                (recorded.event.action == Action::Reload).then_some(&recorded.event.target);
            let text = policy(reloaded.and_then(|digest| digest.parse().ok()))?;
            text.into_iter().try_for_each(|text| write(Line::Policy(text)))?;
            write(Line::Event(recorded.into()))
        })
        .map(drop)
    }
}

/// Trusts `key` alone: the one in the export is only a hint at which to ask for.
pub fn verify_export(mut input: impl BufRead, key: PublicKey) -> Result<Findings> {
    let mut line = Vec::new();
    let mut next = || loop {
        line.clear();
        let read = (&mut input).take(MAX_LINE).read_until(b'\n', &mut line);
        match read.map_err(|error| Error::NotAnExport(error.to_string()))? as u64 {
            0 => return Ok(None),
            MAX_LINE => {
                return Err(Error::NotAnExport(format!(
                    "a line has more than {} MiB",
                    MAX_LINE >> 20
                )));
            }
            _ => match line.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&line).trim_ascii() {
                [] => {}
                text => return Ok(Some(serde_json::from_slice::<Line>(text))),
            },
        }
    };
    let mut checker = match next()? {
        Some(Ok(Line::Export { format: FORMAT, run, anchor, .. })) => {
            Checker::new(*run, anchor.as_ref(), key)
        }
        Some(Ok(Line::Export { format, .. })) => {
            return Err(Error::NotAnExport(format!(
                "its format is {format}, which needs a newer agent-run"
            )));
        }
        _ => {
            return Err(Error::NotAnExport(
                "its first line is not from `agent-run log export`".into(),
            ));
        }
    };
    let (mut policies, mut scratch) = (HashSet::new(), Vec::new());
    while let Some(line) = next()? {
        match line {
            Ok(Line::Event(recorded)) => checker.feed(&recorded, &mut scratch),
            Ok(Line::Policy(text)) => _ = policies.insert(text.digest()),
            Ok(Line::Export { .. }) | Err(_) => checker.unreadable(None),
        }
    }
    let mut findings = Findings::new(key);
    let named = Cell::new(0);
    let has = |digest: &_| policies.contains(digest).then(|| named.update(|it| it + 1)).is_some();
    checker.finish(has, &mut findings);
    if findings.faults.is_empty() && named.get() < policies.len() {
        findings.fault(None, None, "a policy was inserted that the run does not name");
    }
    Ok(findings)
}
