//! Running a test in namespaces of its own.

use std::process::Command;

use super::{Ran, is_root};

const MARK: &str = "AGENT_RUN_TEST_ISOLATED";

/// A private `/etc` with the little that programs need, and a network of only loopback.
const SET_UP: &str = r#"
    etc=$(mktemp -d -p /dev/shm) && chmod 755 "$etc"
    for name in passwd group ld.so.cache alternatives ssl fonts chromium.d; do cp -RP /etc/$name "$etc" 2>/dev/null; done
    echo '127.0.0.1 localhost' >"$etc/hosts" && echo 'nameserver 127.0.0.1' >"$etc/resolv.conf"
    mount -t tmpfs -o mode=755 etc /etc && cp -RP "$etc"/. /etc && rm -r "$etc" && busybox ip link set lo up && exec "$@"
"#;

/// Runs `test` in a copy of this process that may change `/etc` and mounts, and has no way out.
pub fn isolated(test: impl FnOnce()) {
    if std::env::var_os(MARK).is_some() {
        return test();
    }
    let mut copy = Command::new("unshare");
    copy.args((!is_root()).then_some("--map-root-user"))
        .args(["--mount", "--net", "sh", "-c", SET_UP, "sh"]);
    copy.arg(std::env::current_exe().unwrap()).args([
        "--include-ignored",
        "--exact",
        std::thread::current().name().unwrap(),
    ]);
    Ran::of(copy.env(MARK, "1")).exits(0).says(&["1 passed"]);
}
