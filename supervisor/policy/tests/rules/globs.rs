use agent_run_policy::Access;
use agent_run_policy::glob::{PathGlob, escape};
use proptest::collection::vec;

use crate::{compile, context, seeded};

fn covers(pattern: &str, path: &str) -> bool {
    PathGlob::parse(pattern, &context())
        .unwrap()
        .iter()
        .any(|glob| glob.covers(&context().workspace.join(path)))
}

#[test]
fn globs_mean_what_the_manual_says() {
    for (pattern, matched, unmatched) in [
        ("src", "src/a/b", "src2"),
        ("*.pem", ".hidden.pem", "a/b.pem"),
        ("**/x", "x", "/elsewhere/x"),
        ("a/**/b", "a/1/2/b/c", "a/1/bb"),
        ("a/**", "a", "b"),
        ("?", "é", "ab"),
        ("[!a-c]", "é", "b"),
        ("{a,b/{c,d}}", "b/d", "b/e"),
        (r"\[id\]", "[id]", "i"),
        ("~/x", "/nowhere/home/x", "x"),
        ("$SET/x", "/nowhere/[a]*/x", "/nowhere/a/x"),
        ("${EMPTY:-~/y}", "/nowhere/home/y", "/"),
    ] {
        assert!(covers(pattern, matched) && !covers(pattern, unmatched), "{pattern}");
    }
    for malformed in ["", "$EMPTY/x", "~user", "[", "[]", "[z-a]", "{a", "a}", "a\\", "*/.."] {
        assert!(PathGlob::parse(malformed, &context()).is_err(), "{malformed}");
    }
}

proptest::proptest! {
    #![proptest_config(seeded(500))]

    #[test]
    fn the_dfa_agrees_with_direct_matching(
        patterns in vec(vec(r"\*\*|([abé*?]|\[ab\]|\[!a\]|\{a,bé\}){1,3}", 1..4), 1..6),
        paths in vec(vec("[abéü]{1,3}", 1..5), 40),
    ) {
        let patterns: Vec<_> = patterns.iter().map(|parts| parts.join("/")).collect();
        let lines: String = patterns.iter().map(|pattern| format!("'{pattern}',\n")).collect();
        let policy = compile(&format!("extends = []\nfiles.deny = [\n{lines}]")).unwrap();
        for path in paths.iter().map(|names| names.join("/")) {
            let ruling = policy.files.ruling(&context().workspace.join(&path), Access::Read, false);
            let line = policy.files.rule(ruling.entry).map(|rule| rule.origin.to_string().rsplit(':').next().unwrap().parse().unwrap());
            assert_eq!(line, patterns.iter().rposition(|pattern| covers(pattern, &path)).map(|at| at + 4), "{path}");
        }
    }

    #[test]
    fn an_escaped_name_matches_itself_alone(name in r"[a!~$*?\[\]{},\\é]{1,8}") {
        let globs = PathGlob::parse(&escape(name.as_bytes()), &context()).unwrap();
        assert_eq!(globs, [PathGlob::exactly(context().workspace.join(name))]);
    }
}

#[test]
fn many_words_between_stars_stay_small() {
    let rules: String = (0..100).map(|n| format!("'**/*word{n}x*',")).collect();
    let policy = compile(&format!("files.deny = [{rules} '!**/*word7x*']")).unwrap();
    let allows =
        |name| policy.files.ruling(&context().workspace.join(name), Access::Read, false).allowed;
    assert!(!allows("word3x-word99x") && allows("word3x-word7x-word99x") && allows("word"));
}
