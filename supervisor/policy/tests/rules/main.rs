//! The policy crate through its public interface. Random tests are seeded, and so repeatable.

mod git;
mod globs;
mod net;

use agent_run_policy::{Context, Error, Layers, Policy, Selection};
use proptest::test_runner::{Config, RngSeed};

fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}

/// A HOME and a workspace that do not exist.
fn context() -> Context {
    Context {
        home: "/nowhere/home".into(),
        workspace: "/nowhere/work".into(),
        cwd: "/nowhere/work".into(),
        state_dir: "/nowhere/state".into(),
        cache_dir: "/nowhere/cache".into(),
        env: [("SET".into(), "/nowhere/[a]*".into()), ("EMPTY".into(), "".into())].into(),
        stdin: None,
    }
}

fn compile(text: &str) -> Result<Policy, Error> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, format!("version = 1\n{text}")).unwrap();
    let selection =
        Selection { policies: vec![file.path().display().to_string()], ..Selection::default() };
    Policy::compile(&Layers::load(&selection, &context())?, context())
}

proptest::proptest! {
    #![proptest_config(seeded(2000))]

    #[test]
    fn any_entry_is_compiled_or_refused_with_its_line(
        key in proptest::sample::select(&agent_run_policy::Key::ALL[..]),
        entry in r#"(read |exec |connect |unix:|!|~|/)?[a-b/.*?\[\]{},:!~$\\ "0-9é-]{0,12}"#,
    ) {
        match compile(&format!("extends = []\n{} = ['{entry}']", key.name())) {
            Ok(policy) => drop((policy.warnings(), policy.expectations.iter().map(|it| policy.answer(&it.question)).collect::<Vec<_>>())),
            Err(error) => assert!(error.render(false, false).contains(":3"), "{error}"),
        }
    }
}
