//! Taking credentials out of command lines, URLs and policies, by what they look like or stand after.

use std::borrow::Cow;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use agent_run_policy::content::KNOWN_KEYS;
use regex::bytes::{Captures, NoExpand, Regex, RegexBuilder, Replacer};

pub(crate) const MARK: &str = "[redacted]";

/// The end of a name that is given a credential: `GITHUB_TOKEN`, `--api-key`, `X-Amz-Signature`.
const NAME: &str = "(?i:token|secret|pass(?:word|wd|phrase)|[_-](?:pass|pwd|pat)|credentials?|signature\
    |\\b(?:sig|auth|pass)|(?:api|access|secret|private|account|auth|license|signing)[_-]?key)";

/// Up to its closing quote, or else a space or the next field of a query. Not a variable's name, nor
/// the placeholder of a secret.
const VALUE: &str = r#"(?:\\?"([^"\n$][^"\n]*?)\\?"|'((?:[^'\n$]|\$[^A-Z_{('\n])[^'\n]*)'|([^\s"'&;$\[{][^\s"'&;]*))"#;

/// In each pattern, what is in a group is the credential. One with no group is passed over.
fn in_context() -> [String; 11] {
    [
        // A script is no single word, although it is quoted as one.
        r" -\w*c '".into(),
        format!(r"'[\w-]*?{NAME}=((?:[^'\n$]|\$[^A-Z_{{('\n])[^'\n]*)'"),
        format!(r#"{NAME}\\?["']?(?:=|[ \t]+=[ \t]*|: ?){VALUE}"#),
        format!(r"--[\w-]*?{NAME} {VALUE}"),
        format!(r"[?&](?:key|code)={VALUE}"),
        // To the end of a header that is quoted, and else only a word.
        r#"["'][\w-]*?(?i:authorization|cookie)\\?["']?: ?\\?["']?([^\s"'\\$][^"'\n\\$]*[^\s"'\\$])"#.into(),
        r#"(?i:authorization|cookie): ?\\?["']?((?i:basic |bearer |token )?[^\s"'\\$]+)"#.into(),
        r#"(?i:\bbearer) ([\w.~+/=-]{8,})"#.into(),
        r#"://[^\s/@:'"]*:([^\s/'"]+)@|https?://([^\s/@:'"]+)@|://[\w.-]+:([^\s\d/'"][^\s'"@]*)@"#.into(),
        r#"\bcurl\b[^|;\n]*? (?:-u ?|--user[ =]|--proxy-user[ =])["']?[^\s:'"]*:([^\s'"]+)"#.into(),
        format!(
            r"(?:\b(?:mysql|mariadb)\w* (?:[^|;\n]*? )?-p|\b(?:sshpass|docker login)\b[^|;\n]*? -p ?){VALUE}"
        ),
    ]
}

const BY_SHAPE: [&str; 4] = [
    r"-----BEGIN[ A-Z]{0,20}PRIVATE KEY-*(?:(?:\s|\\n)+[\w+/=]{16,})*(?:(?:\s|\\n)+[\w+/=]*(?:\s|\\n)*-----END[ A-Z]*-----)?",
    r"eyJ[\w-]{8,}\.eyJ[\w-]{8,}\.[\w-]*",
    r"/services/T[A-Z0-9]+/B[A-Z0-9]+/\w+",
    r"/bot\d{6,}:[\w-]{20,}|/api/webhooks/\d+/[\w-]{20,}",
];

fn by_shape() -> Vec<String> {
    // Those patterns stop as soon as they are sure, and the rest of the key has to go too.
    let keys = KNOWN_KEYS.iter().map(|(_, pattern)| format!(r"(?:{pattern})[\w-]*"));
    BY_SHAPE.map(String::from).into_iter().chain(keys).collect()
}

/// Patterns that are compiled only once a text might match. That takes longer than building the walls.
struct Search {
    patterns: fn() -> Vec<String>,
    /// Whatever holds a credential holds one of these, in some letter case.
    clues: &'static str,
    looks: AtomicUsize,
    compiled: OnceLock<Regex>,
}

/// Once compiled, the patterns are quicker than their clues.
const MAX_LOOKS: usize = 2000;

static SHAPES: Search = Search {
    patterns: by_shape,
    clues: "-----begin .eyj /services/t /bot /api/webhooks/ akia asia ghp_ gho_ ghu_ ghs_ ghr_ \
        github_pat_ glpat- sk- aiza xox k_live_ npm_ pypi-age",
    looks: AtomicUsize::new(0),
    compiled: OnceLock::new(),
};

static CONTEXTS: Search = Search {
    patterns: || in_context().into(),
    clues: "token secret pass pwd -pat _pat credential sig auth key code= cookie bearer @ curl \
        mysql mariadb login",
    looks: AtomicUsize::new(0),
    compiled: OnceLock::new(),
};

impl Search {
    fn has_clue(&self, text: &[u8]) -> bool {
        let text = String::from_utf8_lossy(text).to_ascii_lowercase();
        self.clues.split(' ').any(|clue| text.contains(clue))
    }

    fn replace<'a>(&self, text: &'a [u8], with: impl Replacer) -> Cow<'a, [u8]> {
        let is_early = || self.looks.fetch_add(1, Relaxed) < MAX_LOOKS;
        if self.compiled.get().is_none() && is_early() && !self.has_clue(text) {
            return text.into();
        }
        let compile = || RegexBuilder::new(&(self.patterns)().join("|")).unicode(false).build();
        let regex = self.compiled.get_or_init(|| compile().expect("the patterns are constant"));
        regex.replace_all(text, with)
    }
}

/// For a path or a host, where only what looks like a key is one.
pub fn name(text: &[u8]) -> Cow<'_, [u8]> {
    SHAPES.replace(text, NoExpand(MARK.as_bytes()))
}

/// For a command line or other free text.
pub fn line(text: &[u8]) -> Vec<u8> {
    let hide = |found: &Captures| {
        let (whole, mut groups) = (found.get_match(), found.iter().skip(1).flatten());
        let Some(value) = groups.next().filter(|it| !it.as_bytes().ends_with(b"-placeholder"))
        else {
            return whole.as_bytes().to_vec();
        };
        let (from, to) = (value.start() - whole.start(), value.end() - whole.start());
        [&whole.as_bytes()[..from], MARK.as_bytes(), &whole.as_bytes()[to..]].concat()
    };
    CONTEXTS.replace(&name(text), hide).into_owned()
}

#[cfg(test)]
mod tests {
    use proptest::strategy::{Strategy, ValueTree};
    use proptest::test_runner::TestRunner;

    use super::*;

    #[test]
    fn whatever_a_pattern_matches_has_a_clue() {
        let mut runner = TestRunner::deterministic();
        // The first in context has no group, and hides nothing.
        for (search, passed_over) in [(&SHAPES, 0), (&CONTEXTS, 1)] {
            for pattern in &(search.patterns)()[passed_over..] {
                let wider = format!("(?-u){}", pattern.replace(r"\b", ""));
                let matches = proptest::string::bytes_regex(&wider).unwrap();
                for _ in 0..120 {
                    let text = matches.new_tree(&mut runner).unwrap().current();
                    assert!(search.has_clue(&text), "{}", text.escape_ascii());
                }
            }
            assert!(!search.has_clue(b"/usr/bin/cc -c src/main.c"));
        }
    }
}
