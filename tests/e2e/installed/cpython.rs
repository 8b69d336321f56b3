//! CPython's own tests of the operating system give the same results inside as outside.

use std::collections::BTreeMap;

use crate::support::{Lab, Ran};

/// What a run takes away, by the tests that need it. `docs/compatibility.md` lists these kinds.
const NEEDS_PRIVILEGE: &[&str] = &[];

/// Each test's name and outcome.
fn outcomes(ran: &Ran) -> BTreeMap<&str, &str> {
    ran.stdout.lines().filter_map(|line| line.strip_prefix("outcome ")?.rsplit_once(' ')).collect()
}

fn compare(module: &str) {
    let (outside, inside) = (Lab::new(), Lab::new());
    for lab in [&outside, &inside] {
        lab.write("outcomes.py", include_str!("../../fixtures/outcomes.py"));
    }
    let (mut bare, mut confined) =
        (outside.command("python3"), inside.agent_run(&["--", "python3"]));
    let [bare, confined] = std::thread::scope(|scope| {
        [&mut bare, &mut confined]
            .map(|command| scope.spawn(|| Ran::of(command.args(["outcomes.py", module]))))
            .map(|it| it.join().unwrap())
    });
    let (expected, got) = (outcomes(&bare), outcomes(&confined));
    assert!(expected.values().filter(|outcome| **outcome == "ok").count() > 30, "{bare:?}");
    let excused = |name: &str| NEEDS_PRIVILEGE.iter().any(|it| name.ends_with(it));
    let differing: Vec<_> = expected
        .iter()
        .filter(|(name, outcome)| got.get(*name) != Some(outcome) && !excused(name))
        .collect();
    println!(
        "{module}: {} tests, {} with the same outcome",
        expected.len(),
        expected.iter().filter(|(name, it)| got.get(*name) == Some(it)).count()
    );
    assert!(differing.is_empty(), "{differing:#?}\n{}", confined.stderr);
}

macro_rules! modules {
    ($($module:ident)*) => {$(
        #[test]
        fn $module() {
            compare(stringify!($module));
        }
    )*};
}

modules!(test_os test_posix test_shutil test_tempfile test_subprocess test_signal);
