//! Coverage-guided fuzzing of the glob, rule and git settings parsers. `docs/testing.md` has the command.

#![no_main]

use agent_run_policy::git::config;
use agent_run_policy::{Context, Key, Layers, Policy, Selection};

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    // What the identity file is written from must read back as it was.
    for setting in config::parse(data)
        .into_iter()
        .flatten()
        .filter(|it| it.value.is_some() && !it.section.is_empty())
    {
        assert_eq!(config::parse(setting.render().as_bytes()), Some(vec![setting]));
    }

    // Each line is an entry, and its first byte chooses the list.
    let entry = |line: &[u8]| {
        let (key, text) = line.split_first()?;
        Some((Key::ALL[usize::from(*key) % Key::ALL.len()], String::from_utf8(text.into()).ok()?))
    };
    let flags = data.split(|byte| *byte == b'\n').filter_map(entry).collect();
    let selection =
        Selection { policies: vec!["credentials".into()], flags, ..Selection::default() };
    let nowhere = |name| format!("/nowhere/{name}").into();
    let context = Context {
        home: nowhere("home"),
        workspace: nowhere("work"),
        cwd: nowhere("work"),
        state_dir: nowhere("state"),
        cache_dir: nowhere("cache"),
        ..Context::default()
    };
    match Layers::load(&selection, &context).and_then(|layers| Policy::compile(&layers, context)) {
        Ok(policy) => {
            policy.warnings().iter().for_each(|warning| drop(warning.render(true, false)));
            policy.expectations.iter().for_each(|test| drop(policy.answer(&test.question)));
        }
        Err(error) => assert!(!error.render(false, false).contains('\u{1b}')),
    }
});
