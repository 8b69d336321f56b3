//! CPython's own tests of the operating system give the same results inside as outside.

use std::collections::BTreeMap;

use crate::support::{Lab, Ran, is_root};

/// The tests that use a privilege of root's which a run takes away. `docs/compatibility.md` lists
/// these kinds. For any other user there is no exception.
const NEEDS_PRIVILEGE: [&[&str]; 4] = [
    // Giving a file away.
    &["test_chown", "test_fchown", "test_lchown", "test_chown_with_root"],
    // Changing groups.
    &["test_initgroups", "test_setgroups"],
    // Setting `trusted.*` attributes, without which these skip themselves.
    &["test_copy2_xattr", "test_copyxattr", "test_copyxattr_symlinks"],
    // Overriding permissions, with which these skip themselves.
    &["test_on_error", "test_non_matching_mode", "test_read_only_directory"],
];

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
    let excused =
        |name: &str| is_root() && NEEDS_PRIVILEGE.concat().iter().any(|it| name.ends_with(it));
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
