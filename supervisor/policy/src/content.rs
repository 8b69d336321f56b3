//! `[content]`: patterns that must not leave, found in a stream however it is cut up.

use regex_automata::hybrid::LazyStateID;
use regex_automata::hybrid::dfa::{Cache, DFA};
use regex_automata::nfa::thompson;
use regex_automata::util::{start, syntax};

use crate::document::Document;
use crate::net::{Destination, Pattern};
use crate::{Error, Judgement, Key, Origin};

/// Formats that their issuers have made recognisable.
pub const KNOWN_KEYS: [(&str, &str); 10] = [
    ("a private key", "-----BEGIN[ +A-Z]{0,20}PRIVATE[ +]KEY"),
    ("an AWS access key", r"(\b|\\[nrt]|%[0-9A-Fa-f]{2})(AKIA|ASIA)[A-Z2-7]{16}\b"),
    ("a GitHub token", "gh[pousr]_[A-Za-z0-9]{36}|github_pat_[A-Za-z0-9_]{60}"),
    ("a GitLab token", "glpat-[A-Za-z0-9_-]{20}"),
    ("an Anthropic key", "sk-ant-[A-Za-z0-9_-]{32}"),
    (
        "an OpenAI key",
        r"sk-(proj|svcacct|admin)-[A-Za-z0-9_-]{32}|(\b|\\[nrt]|%[0-9A-Fa-f]{2})sk-[A-Za-z0-9]{48}",
    ),
    ("a Google API key", "AIza[A-Za-z0-9_-]{35}"),
    ("a Slack token", "xox[abprs]-[0-9]{8}[A-Za-z0-9-]{8}"),
    ("a Stripe key", "[sr]k_live_[A-Za-z0-9]{24}"),
    ("an npm or PyPI token", "npm_[A-Za-z0-9]{36}|pypi-AgE[A-Za-z0-9_-]{32}"),
];

const MAX_NFA_BYTES: usize = 256 << 10;

#[derive(Debug)]
pub struct ContentRules {
    dfa: DFA,
    /// By pattern.
    denials: Vec<Judgement>,
    /// Empty for every destination.
    hosts: Vec<Pattern>,
    pub responses: bool,
}

impl ContentRules {
    /// `None` if there is no pattern.
    pub(crate) fn compile(documents: [&Document; 2]) -> Result<Option<ContentRules>, Error> {
        let (mut patterns, mut hosts, mut everywhere) = (Vec::new(), Vec::new(), false);
        for document in documents {
            let mut own: Vec<(&str, &Origin, String)> = Vec::new();
            for rule in document.list(Key::ContentDeny) {
                own.retain(|(text, ..)| *text != rule.text);
                own.extend((!rule.negated).then(|| {
                    (rule.text.as_str(), &rule.origin, "it holds what content.deny names".into())
                }));
            }
            if let Some((true, origin)) = &document.known_keys {
                own.extend(KNOWN_KEYS.map(|(what, pattern)| {
                    (pattern, origin, format!("it holds what looks like {what}"))
                }));
            }
            for rule in document.list(Key::ContentHosts) {
                let negated = rule.negated.then(|| {
                    Error::new("`content.hosts` takes no `!`").help("list the hosts to look into")
                });
                hosts.push(
                    negated
                        .map_or_else(|| Pattern::parse(&rule.text), Err)
                        .map_err(|error| error.at(&rule.origin))?,
                );
            }
            everywhere |= !own.is_empty() && document.list(Key::ContentHosts).next().is_none();
            patterns.extend(own);
        }
        let Some((_, last, _)) = patterns.last() else { return Ok(None) };
        for (text, origin, _) in &patterns {
            let dfa = build(&[text]).map_err(|error| error.at(origin))?;
            if dfa.get_nfa().has_empty() {
                return Err(Error::new("this pattern matches empty text, and so everything")
                    .help("use `+` for `*`")
                    .at(origin));
            }
        }
        Ok(Some(ContentRules {
            dfa: build(&patterns.iter().map(|it| it.0).collect::<Vec<_>>())
                .map_err(|error| error.at(last))?,
            // Not the pattern itself, which may be the very secret, and is shown to the agent.
            denials: patterns
                .into_iter()
                .map(|(_, origin, why)| Judgement {
                    firm: origin.is_hosts(),
                    ..Judgement::firmly(origin, why)
                })
                .collect(),
            hosts: if everywhere { Vec::new() } else { hosts },
            responses: documents.iter().any(|it| it.scan_responses == Some(true)),
        }))
    }

    pub fn apply_to(&self, destination: &Destination) -> bool {
        self.hosts.is_empty() || self.hosts.iter().any(|it| it.matches(destination, true))
    }

    pub fn scan(&self) -> Scan {
        let mut cache = self.dfa.create_cache();
        // A state is known for a quiet one only if it was first made as a start state.
        let mut start = |behind| {
            self.dfa.start_state(&mut cache, &start::Config::new().look_behind(behind)).ok()
        };
        let state = [Some(b'a'), Some(b' '), Some(b'\n'), None].map(&mut start)[3];
        Scan { cache, state, unsettled: 0 }
    }

    /// Makes `scan` ready for another text.
    pub fn restart(&self, scan: &mut Scan) {
        (scan.state, scan.unsettled) =
            (self.dfa.start_state(&mut scan.cache, &start::Config::new()).ok(), 0);
    }

    /// Feeds `bytes` to `scan`, and then its end if they are the `last`.
    pub fn feed(&self, scan: &mut Scan, bytes: &[u8], last: bool) -> Result<(), Judgement> {
        let Scan { cache, state, unsettled } = scan;
        for byte in bytes.iter().map(Some).chain(last.then_some(None)) {
            *state = state.and_then(|state| match byte {
                Some(byte) => self.dfa.next_state(cache, state, *byte).ok(),
                None => self.dfa.next_eoi_state(cache, state).ok(),
            });
            let now = state.ok_or_else(|| Judgement::wall("it cannot be scanned"))?;
            if now.is_match() {
                return Err(self.denials[self.dfa.match_pattern(cache, now, 0).as_usize()].clone());
            }
            *unsettled = if now.is_start() || now.is_dead() { 0 } else { *unsettled + 1 };
        }
        Ok(())
    }
}

/// The progress of one stream.
pub struct Scan {
    cache: Cache,
    state: Option<LazyStateID>,
    /// How many of the latest bytes may yet turn out to begin a match.
    pub unsettled: usize,
}

fn build(patterns: &[&str]) -> Result<DFA, Error> {
    let built = DFA::builder()
        .syntax(syntax::Config::new().unicode(false).utf8(false))
        .thompson(thompson::Config::new().nfa_size_limit(Some(MAX_NFA_BYTES)))
        .configure(DFA::config().specialize_start_states(true))
        .build_many(patterns);
    built.map_err(|error| {
        let causes =
            std::iter::successors(Some(&error as &dyn std::error::Error), |it| it.source());
        let cause = causes.last().map(ToString::to_string).unwrap_or_default();
        Error::new(format!(
            "this is not a usable regular expression: {}",
            cause.lines().last().unwrap_or_default().trim_start_matches("error: ")
        ))
        .help("in single quotes, a backslash needs no doubling: '\\d+'")
    })
}
