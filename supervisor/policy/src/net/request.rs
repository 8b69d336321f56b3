//! Rules on HTTP requests, and the paths that they are judged by.

use percent_encoding::percent_decode_str;
use serde::{Deserialize, Serialize};

use super::Pattern;
use crate::Error;
use crate::glob::UrlGlob;

/// `GET,HEAD host/path/**`
#[derive(Debug, Serialize, Deserialize)]
pub struct RequestPattern {
    /// `None` for any.
    methods: Option<Vec<String>>,
    pub destination: Pattern,
    path: UrlGlob,
    /// Many servers ignore letter case, so a denial must too.
    folded: UrlGlob,
}

impl RequestPattern {
    pub fn parse(methods: &str, target: &str) -> Result<RequestPattern, Error> {
        // Two host names with a space between them must not pass for a method and a host.
        let is_method = |word: &str| {
            let is_common = ["get", "head", "post", "put", "patch", "delete", "options"]
                .iter()
                .any(|it| it.eq_ignore_ascii_case(word));
            is_common || (!word.is_empty() && word.bytes().all(|byte| byte.is_ascii_uppercase()))
        };
        if methods != "*" && !methods.split(',').all(is_method) {
            return Err(Error::new("expected a method, then a host and path")
                .help("for example: \"GET api.example.com/v1/**\""));
        }
        let (destination, path) = match target.trim().split_once('/') {
            Some((destination, path)) if !destination.ends_with(':') => (destination, path),
            _ => (target.trim(), "**"),
        };
        // An encoded slash is part of a name in one reading of a path, and parts two names in another.
        let path = path.replace("%2F", "{?,/}").replace("%2f", "{?,/}");
        // What is encoded is no wildcard. All of a glob's punctuation is in these rows of ASCII.
        let escape = |path: String, row: &&str| path.replace(row, &format!("\\{row}"));
        let path = ["%2", "%3", "%5", "%7"].iter().fold(path, escape);
        let path = percent_decode_str(&path).decode_utf8_lossy();
        Ok(RequestPattern {
            methods: (methods != "*")
                .then(|| methods.split(',').map(str::to_ascii_uppercase).collect()),
            destination: Pattern::parse(destination)?,
            path: UrlGlob::parse(&path)?,
            folded: UrlGlob::parse(&path.to_ascii_lowercase())?,
        })
    }

    pub fn matches(&self, method: &str, segments: &[Vec<u8>], tightens: bool) -> bool {
        let folded = || segments.iter().map(|it| it.to_ascii_lowercase()).collect::<Vec<_>>();
        let is_method = |it: &String| it == method || (tightens && it.eq_ignore_ascii_case(method));
        self.methods.as_ref().is_none_or(|methods| methods.iter().any(is_method))
            && (self.path.matches(segments) || (tightens && self.folded.matches(&folded())))
    }
}

/// A request's path, without its query.
#[derive(Clone, Debug)]
pub struct UrlPath {
    /// With no `.`, `..` or empty segment. This is what the server is sent.
    pub normal: String,
    /// Its decoded segments, in each of the ways that servers read them. All must be allowed.
    pub(super) readings: Vec<Vec<Vec<u8>>>,
}

impl UrlPath {
    /// `None` if it is not absolute, or holds a control character.
    pub fn parse(path: &str) -> Option<UrlPath> {
        let decode = |text: &[u8]| percent_encoding::percent_decode(text).collect::<Vec<_>>();
        let raw = resolve_dots(path.strip_prefix('/')?.split('/'), |it| decode(it.as_bytes()));
        let last = decode(path.rsplit('/').next()?.as_bytes());
        let slash =
            if !raw.is_empty() && matches!(&last[..], b"" | b"." | b"..") { "/" } else { "" };
        let normal = format!("/{}{slash}", raw.join("/"));

        let mut readings = vec![raw.iter().map(|it| decode(it.as_bytes())).collect::<Vec<_>>()];
        // Some decode before they split, or twice, take `\` for `/`, or drop `;parameters`.
        let once = decode(normal.as_bytes());
        for text in [decode(&once), once] {
            if text.iter().any(u8::is_ascii_control) {
                return None;
            }
            let split = || text.split(|byte| matches!(byte, b'/' | b'\\'));
            let bare = split().map(|it| it.split(|byte| *byte == b';').next().unwrap_or_default());
            for segments in
                [resolve_dots(split(), |it| it.to_vec()), resolve_dots(bare, |it| it.to_vec())]
            {
                let reading = segments.into_iter().map(Vec::from).collect();
                if !readings.contains(&reading) {
                    readings.push(reading);
                }
            }
        }
        Some(UrlPath { normal, readings })
    }
}

fn resolve_dots<T>(segments: impl Iterator<Item = T>, text: impl Fn(&T) -> Vec<u8>) -> Vec<T> {
    let mut kept = Vec::new();
    for segment in segments {
        match &text(&segment)[..] {
            b"" | b"." => {}
            b".." => _ = kept.pop(),
            _ => kept.push(segment),
        }
    }
    kept
}
