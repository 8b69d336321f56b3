//! `report`. `installed::readers` shows the page in a browser.

use crate::requests::site;
use crate::support::Lab;

pub const HOSTILE: &str =
    "<img src=x onerror=document.title=1><script>document.title=2<\u{202e}script>&amp;\"\u{1b}[2J";

/// A run that changes, runs, contacts and is denied things.
pub fn eventful() -> Lab {
    let (lab, _site) = site("net.allow = ['GET api.test:PORT/**', 'other.test:PORT']");
    lab.write("old", "");
    lab.write("README.md", "");
    lab.write("name", HOSTILE);
    lab.works(
        "echo hi >>README.md; rm old; : >scratch; rm scratch; mkdir \"$(cat name)\"; no cat .env; no touch \"$(cat name)/.env\"
        curl -s https://$API/v1/models https://$OTHER/ >/dev/null; no curl -s https://unknown.test",
    );
    lab
}

#[test]
fn it_opens_with_what_was_not_recorded_and_then_says_what_happened() {
    let lab = eventful();
    let report = &lab.cli(&["report", "--json"]).exits(0).json()[0];
    let blind = report["not_recorded"].to_string();
    assert!(
        blind.contains("\"Reads\"")
            && blind.contains("for other.test")
            && !blind.contains("api.test"),
        "{blind}"
    );
    let fate = |name: &str| report["changed"][lab.path(name).to_str().unwrap()]["fate"].clone();
    assert_eq!(
        ["README.md", "old", "scratch", HOSTILE].map(fate),
        ["modified", "deleted", "temporary", "added"]
    );
    assert!(report["contacted"].to_string().contains("\"GET /v1/models\":1"));
    assert!(report["denials"].to_string().contains(r#"net.allow = [\"unknown.test\"]"#));

    let path = lab.cli(&["report"]).ok();
    let page = lab.read(path.trim().strip_prefix("wrote ").unwrap());
    let at = |heading: &str| page.find(&format!("<h2>{heading}")).unwrap();
    assert!(
        ["What was not recorded", "Denied", "Changed", "Ran", "Contacted", "Timeline"]
            .map(at)
            .is_sorted()
    );
    assert!(
        !page.contains("<img")
            && !page.contains("<script")
            && !page.contains(['\u{1b}', '\u{202e}'])
    );
}

#[test]
fn it_covers_several_runs_and_owns_up_to_a_crash_and_to_pruning() {
    let lab = Lab::with_policy("record.level = 'all'");
    lab.works("true");
    lab.cli(&["log", "prune", "--max-age", "0s"]).exits(0);
    lab.works(": >first");
    assert!(!lab.cli(&["report", "-o", "-"]).ok().contains("Reads."));
    let mut probe = lab.probe();
    probe.child.kill().unwrap();
    probe.finish();
    lab.cli(&["report", "--on", "today", "-o", "-"]).exits(0).says(&[
        "2 runs",
        "first",
        "No end",
        "was pruned on",
    ]);
}

#[test]
fn it_is_not_written_through_a_symlink_that_a_run_has_left() {
    let lab = Lab::new();
    lab.works("ln -s ~/.gitconfig report.html");
    lab.cli(&["report", "-o", "report.html"]).exits(125).says(&["cannot write"]);
    assert!(lab.read("../.gitconfig").starts_with("[user]"));
    lab.cli(&["report", "-o", "other.html"]).exits(0);
}
