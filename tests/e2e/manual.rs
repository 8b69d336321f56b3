//! The manual's policies and commands work, and the threat model's tests exist.

use crate::support::{Lab, Ran, isolated};

macro_rules! pages {
    ($($name:literal)*) => {
        [include_str!("../../README.md"), $(include_str!(concat!("../../docs/", $name, ".md"))),*]
    };
}

const PAGES: &[&str] = &pages!("after" "agents" "builtin" "control" "import" "network" "policy" "recipes" "record" "review");

fn blocks(page: &'static str, language: &str) -> Vec<&'static str> {
    page.split("```").filter_map(|block| block.strip_prefix(language)).collect()
}

#[test]
fn each_example_policy_meets_its_own_expectations() {
    let examples: Vec<_> = PAGES.iter().flat_map(|page| blocks(page, "toml")).collect();
    assert!(examples.len() >= 10);
    for example in examples {
        let lab = Lab::new();
        lab.write("example.toml", example);
        assert!(!lab.cli(&["check", "example.toml"]).ok().contains("0 of 0"), "{example}");
    }
}

#[test]
fn each_example_command_works() {
    isolated(|| {
        let mut tried = 0;
        for session in PAGES.iter().flat_map(|page| blocks(page, "console")) {
            let lab = Lab::new();
            lab.host(
                "mkdir docs ~/notes; echo >docs/a; echo >notes.txt; echo >~/notes/plan.md
                echo '{\"network\": {}}' >~/.srt-settings.json
                git init -q; git add docs notes.txt; git commit -qm first; echo >>notes.txt; agent-run --name nightly -- true",
            );
            for line in session.lines().filter_map(|line| line.strip_prefix("$ ")) {
                let ran = Ran::of(lab.command("sh").args(["-ec", line]));
                // An example that ends in a denial fails as its command does.
                assert!(
                    ran.status == 0 || (ran.status != 125 && ran.stderr.contains("denial")),
                    "{line}: {ran:?}"
                );
                tried += 1;
            }
        }
        assert!(tried >= 20);
    });
}

#[test]
fn each_test_that_the_threat_model_names_exists() {
    let listed = crate::support::Ran::of(
        std::process::Command::new(std::env::current_exe().unwrap()).arg("--list"),
    )
    .ok();
    let named: Vec<_> = include_str!("../../docs/threat-model.md")
        .split('`')
        .filter(|it| it.contains("::"))
        .collect();
    assert!(named.len() > 40);
    assert_eq!(named.iter().find(|name| !listed.contains(&format!("{name}: test"))), None);
}

#[test]
fn each_commands_help_begins_with_its_line_in_the_list() {
    let lab = Lab::new();
    let help = lab.cli(&["--help"]).ok();
    let listed = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let listed: Vec<_> = listed.map_while(|line| line.trim().split_once(' ')).collect();
    assert!(listed.len() > 20);
    for (name, summary) in listed.into_iter().filter(|(name, _)| *name != "help") {
        assert_eq!(lab.cli(&[name, "-h"]).ok().lines().next(), Some(summary.trim()));
    }
}
