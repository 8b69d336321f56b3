//! The manual's policies work, and the threat model's tests exist.

use crate::support::Lab;

#[test]
fn each_example_policy_meets_its_own_expectations() {
    for page in [
        include_str!("../../README.md"),
        include_str!("../../docs/policy.md"),
        include_str!("../../docs/builtin.md"),
        include_str!("../../docs/network.md"),
        include_str!("../../docs/control.md"),
        include_str!("../../docs/agents.md"),
    ] {
        let lab = Lab::new();
        lab.write(
            "example.toml",
            page.split("```toml").nth(1).unwrap().split("```").next().unwrap(),
        );
        assert!(!lab.cli(&["check", "example.toml"]).ok().contains("0 of 0"));
    }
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
