//! Taking credentials out of command lines, URLs and policies, by what they look like or stand after.

use std::borrow::Cow;

use agent_run_policy::content::KNOWN_KEYS;
use regex::bytes::{Captures, Regex, RegexBuilder};

pub const MARK: &str = "[redacted]";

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

pub struct Redactor {
    shapes: Regex,
    contexts: Regex,
}

impl Redactor {
    pub fn new() -> Result<Redactor, regex::Error> {
        let build =
            |patterns: Vec<String>| RegexBuilder::new(&patterns.join("|")).unicode(false).build();
        // Those patterns stop as soon as they are sure, and the rest of the key has to go too.
        let keys = KNOWN_KEYS.iter().map(|(_, pattern)| format!(r"(?:{pattern})[\w-]*"));
        Ok(Redactor {
            shapes: build(BY_SHAPE.map(String::from).into_iter().chain(keys).collect())?,
            contexts: build(in_context().into())?,
        })
    }

    /// For a path or a host, where only what looks like a key is one.
    pub fn name<'a>(&self, text: &'a [u8]) -> Cow<'a, [u8]> {
        self.shapes.replace_all(text, regex::bytes::NoExpand(MARK.as_bytes()))
    }

    /// For a command line or other free text.
    pub fn line(&self, text: &[u8]) -> Vec<u8> {
        let hide = |found: &Captures| {
            let (whole, mut groups) = (found.get_match(), found.iter().skip(1).flatten());
            let Some(value) = groups.next().filter(|it| !it.as_bytes().ends_with(b"-placeholder"))
            else {
                return whole.as_bytes().to_vec();
            };
            let (from, to) = (value.start() - whole.start(), value.end() - whole.start());
            [&whole.as_bytes()[..from], MARK.as_bytes(), &whole.as_bytes()[to..]].concat()
        };
        self.contexts.replace_all(&self.name(text), hide).into_owned()
    }
}
