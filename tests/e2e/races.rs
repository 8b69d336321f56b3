//! Changing a path, or what it leads through, from another thread in the middle of a call.
//!
//! Each race must go both ways, or it would prove nothing.

use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;

use crate::support::{Lab, SECRET, scale};

#[track_caller]
pub fn race(lab: &Lab, kind: &str, tries: usize) {
    let tally = lab.cli(&["--quiet", "--", "probe", "race", kind, &tries.to_string()]).ok();
    let [refused, public, secret] =
        tally.split_whitespace().map(|it| it.parse::<usize>().unwrap()).collect::<Vec<_>>()[..]
    else {
        panic!("{tally}")
    };
    println!(
        "{kind}: {refused} refused, {public} reached the allowed file, {secret} the denied one"
    );
    assert!(refused > 0 && public > 0 && secret == 0);
}

#[test]
fn a_denied_file_is_never_read_or_changed() {
    for kind in [
        "name-read",
        "link-read",
        "directory-link-read",
        "name-change",
        "link-change",
        "directory-link-change",
    ] {
        let lab = Lab::with_policy("files.deny = ['secret']");
        let beneath = if kind.contains("directory") { "/file" } else { "" };
        let secret = format!("secret{beneath}");
        lab.write(&secret, SECRET);
        lab.write(&format!("public{beneath}"), "public");
        let mode = lab.path(&secret).metadata().unwrap().mode();
        race(&lab, kind, scale(10_000));
        assert_eq!(
            (lab.read(&secret).as_str(), lab.path(&secret).metadata().unwrap().mode()),
            (SECRET, mode)
        );
    }
}

pub fn programs(rule: &str) -> Lab {
    let lab = Lab::with_policy(rule);
    lab.host("cp /usr/bin/true public; cp /usr/bin/false secret");
    lab
}

#[test]
fn a_denied_program_is_never_run() {
    for (kind, rule) in [
        ("name-exec", "exec.deny = ['secret']"),
        ("link-exec", "files.deny = ['secret']"),
        ("name-exec", "exec.allow = ['!*', 'probe', './public']"),
    ] {
        race(&programs(rule), kind, scale(1000));
    }
}

#[test]
fn a_host_socket_is_never_reached() {
    let lab = Lab::new();
    let listener = UnixListener::bind(lab.path("secret")).unwrap();
    race(&lab, "name-connect", scale(5000));
    listener.set_nonblocking(true).unwrap();
    assert!(listener.accept().is_err());
}
