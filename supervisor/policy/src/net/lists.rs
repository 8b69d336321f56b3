//! One layer's `allow`, `ask` and `deny`, and their verdict.

use std::collections::HashMap;
use std::net::IpAddr;

use serde::{Deserialize, Serialize};

use super::entry::{Entry, Target};
use super::{Destination, HostName};
use crate::document::Document;
use crate::{Error, Judgement, Key, Rule};

/// Who is connecting, as the numbers of the entries' programs that it is.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Client(pub(super) Vec<usize>);

#[derive(Debug, Serialize, Deserialize)]
pub(crate) struct Lists {
    /// `None` where the host's policy, or an `[[after]]` block, has no such list.
    pub(super) allow: Option<Vec<Entry>>,
    pub(super) ask: Vec<Entry>,
    pub(super) deny: Vec<Entry>,
    pub(super) pins: HashMap<HostName, IpAddr>,
    pub(super) cited: String,
    pub(super) firm: bool,
}

/// What is being judged.
pub(super) struct Subject<'a> {
    pub(super) client: &'a Client,
    /// The entry that would name it.
    pub(super) spelled: String,
    /// Set if it is a connection, as opposed to a request on one.
    pub(super) connecting: Option<&'a Destination>,
    /// The flag says that a bare host stands for every port, as it does where an entry takes away.
    pub(super) matches: &'a dyn Fn(&Entry, bool) -> bool,
}

impl Client {
    pub(super) fn is_subject_to(&self, entry: &Entry) -> bool {
        entry.program.as_ref().is_none_or(|(number, _)| self.0.contains(number))
    }
}

impl Lists {
    /// `must_allow`: with no `net.allow`, nothing is allowed.
    pub(super) fn compile(
        document: &Document,
        firm: bool,
        must_allow: bool,
        mut parse: impl FnMut(&Rule) -> Result<Entry, Error>,
    ) -> Result<Lists, Error> {
        let mut list = |key| {
            let parsed =
                document.list(key).map(|rule| parse(rule).map_err(|error| error.at(&rule.origin)));
            parsed.collect::<Result<Vec<_>, _>>()
        };
        let binds = must_allow || document.declared(Key::NetAllow).is_some();
        let allow = binds.then(|| list(Key::NetAllow)).transpose()?;
        let pins = document
            .hosts
            .iter()
            .map(|(name, address, origin)| pin(name, address).map_err(|error| error.at(origin)));
        let pins = pins.collect::<Result<_, _>>()?;
        Ok(Lists {
            allow,
            ask: list(Key::NetAsk)?,
            deny: list(Key::NetDeny)?,
            pins,
            cited: document.cite(Key::NetAllow),
            firm,
        })
    }

    pub(super) fn entries(&self) -> impl Iterator<Item = &Entry> {
        self.allow.iter().flatten().chain(&self.ask).chain(&self.deny)
    }

    pub(super) fn denial(&self, subject: &Subject) -> Option<Judgement> {
        let Entry { rule, .. } = self
            .deny
            .iter()
            .rfind(|it| subject.client.is_subject_to(it) && (subject.matches)(it, true))?;
        (!rule.negated).then(|| {
            Judgement::by(rule, false, self.firm)
                .fixed_by(Key::NetDeny.line(&format!("!{}", subject.spelled)))
        })
    }

    pub(super) fn judge(&self, subject: &Subject) -> Option<Judgement> {
        let last = |list: &Vec<Entry>| match list
            .iter()
            .rfind(|it| subject.client.is_subject_to(it) && (subject.matches)(it, it.rule.negated))
        {
            Some(Entry { rule, .. }) => {
                Judgement::by(rule, !rule.negated, self.firm && rule.negated)
            }
            None => Judgement::ungranted(&self.cited, self.firm),
        };
        let grant = self
            .allow
            .as_ref()
            .map(|list| last(list).fixed_by(Key::NetAllow.line(&subject.spelled)));
        if let Some(denial) = self.denial(subject) {
            return Judgement::overrule(Some(denial), grant);
        }
        let entries = || self.ask.iter().filter(|it| subject.client.is_subject_to(it));
        // A connection is let through to the requests on it that are to be asked about.
        let leads_to_question = |it: &&Entry| {
            matches!((&it.target, subject.connecting), (Target::Request(request), Some(to))
                if !it.rule.negated && request.destination.matches(to, true))
        };
        let grant = match entries().rfind(leads_to_question) {
            Some(entry) if grant.as_ref().is_some_and(|it| !it.allowed) => {
                Some(Judgement::by(&entry.rule, true, false))
            }
            _ => grant,
        };
        let matching = entries().filter(|it| (subject.matches)(it, true)).map(|it| &it.rule);
        Judgement::question(matching, self.firm, grant, |_| {
            Key::NetAsk.line(&format!("!{}", subject.spelled))
        })
    }
}

fn pin(name: &str, address: &str) -> Result<(HostName, IpAddr), Error> {
    let address: IpAddr = address.trim().parse().map_err(|_| {
        Error::new(format!("`{address}` is not an IP address"))
            .help("for example: hosts = { \"db.example.com\" = \"10.0.0.5\" }")
    })?;
    Ok((name.trim().parse()?, address.to_canonical()))
}
