//! Lists whose entries are globs for a name: of a model, or of a tool.

use serde_json::Value;

use crate::document::Document;
use crate::glob::{Word, escape};
use crate::{Error, Judgement, Key, Rule};

/// The user's lists and the host's.
#[derive(Debug, Default)]
pub(crate) struct Names(Vec<Lists>);

#[derive(Debug)]
pub(crate) struct Lists {
    entries: Vec<(Word, Rule)>,
    allow: Key,
    /// The `ask` and `deny` lists, if the section has those.
    others: Option<[Key; 2]>,
    /// Where `allow` is written. Without that list, what no other list decides is allowed.
    cited: Option<String>,
    firm: bool,
}

impl Names {
    pub fn compile(
        [own, ceiling]: [&Document; 2],
        allow: Key,
        others: Option<[Key; 2]>,
    ) -> Result<Names, Error> {
        let lists = |(document, firm)| Lists::compile(document, firm, allow, others);
        [(own, false), (ceiling, true)].into_iter().map(lists).collect::<Result<_, _>>().map(Names)
    }

    pub fn bind(&self) -> bool {
        self.0.iter().any(|it| it.cited.is_some() || !it.entries.is_empty())
    }

    /// With no `arguments`, the mildest verdict that any could get.
    pub fn judge(&self, name: &str, arguments: Option<&Value>) -> Judgement {
        let judge = |at| self.0.get(at).and_then(|it: &Lists| it.judge(name, arguments));
        match (judge(0), judge(1)) {
            (Some(own), hosts) => Judgement::stricter(hosts, own),
            (None, hosts) => hosts.unwrap_or_else(|| Judgement::unruled("no rule restricts it")),
        }
    }
}

impl Lists {
    pub fn compile(
        document: &Document,
        firm: bool,
        allow: Key,
        others: Option<[Key; 2]>,
    ) -> Result<Lists, Error> {
        let is_ours =
            |it: &&Rule| it.key == allow || others.is_some_and(|keys| keys.contains(&it.key));
        let entries = document.rules.iter().filter(is_ours).map(|rule| {
            Ok((Word::parse(&rule.text).map_err(|error| error.at(&rule.origin))?, rule.clone()))
        });
        let cited = document.declared(allow).map(ToString::to_string);
        Ok(Lists { entries: entries.collect::<Result<_, Error>>()?, allow, others, cited, firm })
    }

    pub fn judge(&self, name: &str, arguments: Option<&Value>) -> Option<Judgement> {
        let applies = |rule: &Rule| match (&rule.when, arguments) {
            (None, _) => true,
            (Some(when), Some(arguments)) => when.hold(arguments, !rule.loosens()),
            (Some(_), None) => rule.loosens(),
        };
        let matching = |key| {
            let named = self.entries.iter().filter(move |(glob, rule)| {
                rule.key == key && glob.matches(name.as_bytes()) && applies(rule)
            });
            named.map(|(_, rule)| rule)
        };
        let grant = self.cited.as_ref().map(|cited| match matching(self.allow).next_back() {
            Some(rule) if !rule.negated => Judgement::by(rule, true, false),
            lifted => lifted
                .map_or(Judgement::ungranted(cited, self.firm), |it| {
                    Judgement::by(it, false, self.firm)
                })
                .fixed_by(self.allow.line(&escape(name.as_bytes()))),
        });
        let Some([ask, deny]) = self.others else { return grant };
        let lift = |rule: &Rule| rule.key.line(&format!("!{}", escape(name.as_bytes())));
        match matching(deny).next_back().filter(|rule| !rule.negated) {
            Some(rule) => {
                let denial = Judgement::by(rule, false, self.firm).fixed_by(lift(rule));
                Judgement::overrule(Some(denial), grant)
            }
            None => Judgement::question(matching(ask), self.firm, grant, lift),
        }
    }
}
