use agent_run_policy::Policy;
use agent_run_policy::net::{Client, HostName, Pattern, is_public};

use crate::compile;

fn allows(policy: &Policy, destination: &str) -> bool {
    policy
        .net
        .judge(&Pattern::parse(destination).unwrap().destination().unwrap(), &Client::default())
        .allowed
}

#[test]
fn rules_match_hosts_and_ports_as_the_manual_says() {
    for (rules, allowed, denied) in [
        ("allow = ['a.test']", "A.Test.:80", "a.test:22"),
        ("allow = ['*.a.test']", "x.y.a.test:443", "xa.test:443"),
        ("allow = ['*.a.test']", "x.a.test:443", "a.test:443"),
        ("allow = ['a.test:8000-8100']", "a.test:8100", "a.test:443"),
        ("allow = ['*:*']\ndeny = ['B.test.']", "a.test:22", "b.TEST:22"),
        ("allow = ['*:*', '!b.test']", "a.test:22", "b.test:22"),
        ("allow = ['*:*']", "8.8.8.8:22", "10.0.0.1:22"),
        ("allow = ['*:*']", "a.test:1", "localhost:1"),
        ("allow = ['10.1.0.0/16:5432']", "[::ffff:10.1.2.3]:5432", "10.2.0.1:5432"),
        ("allow = ['[fd00::/8]:22']", "[fd00::1]:22", "[fe80::1]:22"),
        ("allow = ['localhost:6379']", "[::1]:6379", "127.0.0.2:6379"),
    ] {
        let policy = compile(&format!("[net]\n{rules}")).unwrap();
        assert!(allows(&policy, allowed) && !allows(&policy, denied), "{rules}");
    }
}

#[test]
fn what_a_resolver_would_misread_is_no_host_name() {
    for text in [
        "",
        "a..test",
        "a\0.test",
        "a\n.test",
        "a test",
        "0x7f.1",
        "2130706433",
        "127.1",
        "bücher.test",
        "*a.test",
    ] {
        assert!(text.parse::<HostName>().is_err(), "{text:?}");
    }
    assert!("_srv.xn--bcher-kva.test".parse::<HostName>().is_ok());
}

#[test]
fn private_addresses_are_known_in_all_their_spellings() {
    let private = "0.0.0.0 127.9.9.9 10.0.0.1 172.31.0.1 192.168.0.1 169.254.169.254 100.64.0.1 198.18.1.0 224.0.0.1 255.255.255.255 \
        :: ::1 ::127.0.0.1 ::ffff:10.0.0.1 64:ff9b::a9fe:a9fe 2002:7f00:1:: fd00:ec2::254 fe80::1 ff02::1";
    assert_eq!(private.split(' ').find(|it| is_public(it.parse().unwrap())), None);
    let public = "8.8.8.8 172.32.0.1 100.128.0.1 ::ffff:8.8.8.8 64:ff9b::808:808 2606:4700::1";
    assert_eq!(public.split(' ').find(|it| !is_public(it.parse().unwrap())), None);
}

#[test]
fn a_name_that_resolves_to_a_private_address_needs_that_address_granted() {
    let rules = "[net]\nallow = ['*.test', '10.0.0.5']\ndeny = ['8.8.4.0/24']\nhosts = { 'db.test' = '10.0.0.9' }";
    let policy = compile(rules).unwrap();
    let reaches = |name: &str, address: &str| {
        policy
            .net
            .address_denial(&name.parse().unwrap(), address.parse().unwrap(), &Client::default())
            .is_none()
    };
    assert!(
        reaches("a.test", "8.8.8.8:443")
            && reaches("a.test", "10.0.0.5:443")
            && reaches("db.test", "10.0.0.9:443")
    );
    for address in [
        "10.0.0.9:443",
        "10.0.0.5:22",
        "169.254.169.254:80",
        "0.0.0.0:80",
        "[::ffff:127.0.0.1]:80",
        "8.8.4.4:443",
    ] {
        assert!(!reaches("a.test", address), "{address}");
    }
}
