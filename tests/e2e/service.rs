//! Service files, as far as they can be tried with no systemd.

use crate::support::Lab;

const LEAST: &str = "version = 1\ncommand = ['true']\nuser = 'agent'\nworkspace = 'work'\n";

#[test]
fn the_manuals_service_becomes_units_however_it_was_saved() {
    let lab = Lab::new();
    let page = include_str!("../../docs/host.md");
    let example = page.split("```toml").nth(1).unwrap().split("```").next().unwrap();
    let units = |text: String| {
        lab.write("triage.toml", text);
        lab.cli(&["service", "units", "triage.toml"]).exits(0)
    };
    let clean = units(example.into()).says(&[
        "Wants=agent-run-triage@1.service agent-run-triage@2.service",
        "Requires=agent-run.socket agent-run-queue.target postgresql.service",
        "localhost:800$$AGENT_RUN_INSTANCE/health",
    ]);
    assert_eq!(units(format!("\u{feff}{}", example.replace('\n', " \r\n"))).stdout, clean.stdout);
}

#[test]
fn no_value_can_add_a_line_to_a_unit_and_a_bad_one_is_named() {
    let lab = Lab::new();
    let units = |text: &str| {
        lab.write("it.toml", text);
        lab.cli(&["service", "units", "it.toml"])
    };
    let hostile = LEAST.replace("'true'", r#"'echo', "%h $HOME \" ;\nUser=root""#);
    units(&hostile).exits(0).says(&[r#"-- "echo" "%%h $$HOME \" ;\x0aUser=root""#]);
    for (text, error) in [
        (LEAST.replace("'agent'", "\"a\\nUser=root\""), "no user's name"),
        (LEAST.replace("'work'", "\"a\\nUser=root\""), "cannot be given the path"),
        (LEAST.replace("'true'", ""), "begins with a program"),
        (format!("{LEAST}instances = 0"), "from 1 to 255"),
        (format!("{LEAST}name = '../x'"), "a service's name"),
        (format!("{LEAST}restarts = 'always'"), "line 5: unknown field `restarts`"),
        (format!("{LEAST}backoff.first = 'soon'"), "line 5: expected a number of s"),
        (format!("{LEAST}#{}", " ".repeat(1 << 20)), "larger than 1 MiB"),
    ] {
        units(&text).exits(125).says(&["it.toml", error]);
    }
}
