//! Seeded properties of the index, the folder, the redactor and exports.

use agent_run_policy::Judgement;
use agent_run_recorder::*;
use jiff::Timestamp;
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::RngSeed;

fn seeded(cases: u32) -> ProptestConfig {
    ProptestConfig {
        cases,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    }
}

fn start(number: usize) -> Start {
    Start {
        id: format!("{number:012}"),
        name: (number > 0).then(|| format!("name{}", number % 2)),
        started: Timestamp::UNIX_EPOCH,
        uid: number as u32 / 2,
        command: Vec::new(),
        workspace: String::new(),
        policy: Vec::new(),
        policy_digest: Some(PolicyText::default().digest()),
        mode: None,
        level: None,
        decider: String::new(),
        enforcers: Vec::new(),
    }
}

fn second(number: i64) -> Timestamp {
    Timestamp::from_second(number).unwrap()
}

fn event() -> impl Strategy<Value = Event> {
    let action = select(&[Action::Read, Action::Write, Action::Exec][..]);
    (0..100_i64, action, select(&Verdict::ALL[..]), "[a-f]", "(/[a-d]{1,2}){1,3}").prop_map(
        |(time, action, verdict, program, target)| Event {
            time: second(time),
            verdict,
            program,
            ..Event::new(action, target, Judgement::unruled("why"))
        },
    )
}

fn filter() -> impl Strategy<Value = Filter> {
    fn rarely<T: std::fmt::Debug>(
        value: impl Strategy<Value = T>,
    ) -> impl Strategy<Value = Option<T>> {
        proptest::option::weighted(0.25, value)
    }
    let runs = (
        rarely(0..4_usize),
        rarely("name[01]"),
        rarely(0..2_u32),
        rarely(0..100_i64),
        rarely(0..100_i64),
    );
    let events = (
        rarely(select(&Verdict::ALL[..])),
        rarely(select(Action::ALL)),
        rarely("[a-g]"),
        rarely("(/[a-d]{1,2}){1,3}/?"),
        rarely(0..900_i64),
    );
    (runs, events).prop_map(
        |((run, name, uid, since, until), (verdict, action, program, subject, after))| Filter {
            run: run.map(|it| start(it).id),
            since: since.map(second),
            until: until.map(second),
            after: after.unwrap_or(0),
            name,
            uid,
            verdict,
            action,
            program,
            subject,
            ..Filter::default()
        },
    )
}

fn matches(filter: &Filter, seq: i64, start: &Start, event: &Event) -> bool {
    filter.run.as_ref().is_none_or(|it| *it == start.id)
        && (filter.name.is_none() || filter.name == start.name)
        && filter.uid.is_none_or(|it| it == start.uid)
        && filter.since.is_none_or(|it| event.time >= it)
        && filter.until.is_none_or(|it| event.time < it)
        && filter.verdict.is_none_or(|it| it == event.verdict)
        && filter.action.is_none_or(|it| it == event.action)
        && filter.program.as_ref().is_none_or(|it| *it == event.program)
        && filter
            .subject
            .as_ref()
            .is_none_or(|it| std::path::Path::new(&event.target).starts_with(it))
        && seq > filter.after
}

/// Each batch with the number of its run.
fn written(batches: &[(usize, Vec<Event>)]) -> (tempfile::TempDir, Record) {
    let directory = tempfile::tempdir().unwrap();
    let record = Record::open(directory.path()).unwrap();
    let mut chains =
        [0, 1, 2, 3].map(|it| record.begin(&start(it), &PolicyText::default()).unwrap());
    batches.iter().for_each(|(run, events)| record.append(&mut chains[*run], events).unwrap());
    (directory, record)
}

proptest! {
    #![proptest_config(seeded(8))]

    #[test]
    fn a_query_finds_exactly_what_a_scan_would(
        batches in prop::collection::vec((0..4_usize, prop::collection::vec(event(), 1..200)), 1..12),
        filters in prop::collection::vec(filter(), 60),
    ) {
        let (_directory, record) = written(&batches);
        prop_assert_eq!(record.verify(None).unwrap().faults.len(), 0);
        for filter in filters {
            let all = batches.iter().flat_map(|(run, events)| events.iter().map(|event| (start(*run), event)));
            let expected = (1..).zip(all).filter(|(seq, (start, event))| matches(&filter, *seq, start, event));
            let mut found = Vec::new();
            record.events(&filter, |it| {
                found.push(it.seq);
                Ok::<_, Error>(())
            }).unwrap();
            prop_assert_eq!(found, Vec::from_iter(expected.map(|it| it.0)), "{:?}", filter);
        }
    }

    /// This fuzzes the reader of exports too.
    #[test]
    fn no_change_to_an_exported_event_goes_unnoticed(
        events in prop::collection::vec(event(), 3..6),
        changes in prop::collection::vec((any::<prop::sample::Index>(), select(&b"019afx\"{}:,-.\\\xff"[..])), 60),
    ) {
        let (_directory, record) = written(&[(0, events)]);
        let (mut export, key) = (Vec::new(), record.public_key().unwrap());
        record.export(&start(0).id, |line| {
            export.push(serde_json::to_vec(&line).unwrap());
            Ok::<_, Error>(())
        }).unwrap();
        let meaning = |lines: &[Vec<u8>]| {
            let mut events = Vec::from_iter(lines[2..].iter().map(|line| serde_json::from_slice::<Line>(line).ok()));
            // The anchor vouches for the last event as well as its own signature does.
            events.iter_mut().flatten().for_each(|it| if let Line::Event(event) = it { event.signature = None });
            serde_json::to_string(&events).unwrap()
        };
        for (at, byte) in changes {
            let (mut changed, line) = (export.clone(), at.index(997) % export.len());
            *at.get_mut(&mut changed[line]) = byte;
            let is_whole = verify_export(&changed.join(&b'\n')[..], key).is_ok_and(|it| it.faults.is_empty());
            prop_assert!(!is_whole || meaning(&changed) == meaning(&export), "{}", String::from_utf8_lossy(&changed[line]));
        }
        prop_assert!(verify_export(&export.join(&b'\n')[..], key).unwrap().faults.is_empty());
    }
}

proptest! {
    #![proptest_config(seeded(100))]

    #[test]
    fn folding_keeps_every_count(steps in prop::collection::vec(("/[a-c]", any::<bool>()), 0..60)) {
        let (mut folder, mut written) = (Folder::default(), Vec::new());
        for (target, takes) in &steps {
            folder.push(Event::new(Action::Read, target.clone(), Judgement::unruled("why")));
            written.extend(takes.then(|| folder.take(false)).into_iter().flatten());
        }
        written.extend(folder.take(true));
        for target in ["/a", "/b", "/c"] {
            let counts = written.iter().filter(|it| it.target == target).map(|it| it.count as usize);
            prop_assert_eq!(counts.sum::<usize>(), steps.iter().filter(|it| it.0 == target).count());
        }
    }
}

#[test]
fn credentials_go_and_the_rest_stays() {
    let jwt = "eyJhbGciOiJub25lIn0.eyJzdWIiOiJkdW1teSJ9.c2ln";
    let pem = format!(
        "-----BEGIN RSA PRIVATE KEY-----\n{0}\n{0}\nAB==\n-----END RSA PRIVATE KEY-----",
        "Q".repeat(64)
    );
    let shaped =
        [jwt.into(), pem, format!("sk-ant-{}", "x".repeat(80)), format!("AKIA{}", "Q".repeat(16))];
    let in_context = [
        "env GITHUB_TOKEN=@ gh pr list",
        "tool --api-key @ --verbose",
        "tool --client-secret=@ x",
        "tool '--password=@' x",
        "curl -H 'Authorization: @' x",
        "curl -H \"X-Api-Key: @\" x",
        "curl -s -u me:@ x",
        "curl -d '{\"password\": \"@\"}' x",
        "psql postgres://me:@@db/name",
        "git clone https://@@host/repo",
        "curl 'https://h/p?a=1&access_token=@&b=2'",
        "mysql -u root -p@ db",
        "sshpass -p @ ssh host",
        "API_KEY = \"@\"",
        "API_KEY      =\"@\"",
        "sh -c 'TOKEN=@ rm -r x'",
        "true cookie: @ rm -r x",
        "curl 'https://h/?X-Amz-Signature=@'",
    ];
    let cases = in_context
        .map(|line| (line, "dummy-1234".to_owned()))
        .into_iter()
        .chain(
            [
                ("env 'PASSWORD=@' x", "a&b; c"),
                ("x --password '@'", "$ecret"),
                ("x https://u:@@h/", "p/w"),
            ]
            .map(|(line, value)| (line, value.into())),
        )
        .chain(shaped.map(|key| ("echo @ done", key)));
    for (line, value) in cases {
        let redacted = redact::line(line.replacen('@', &value, 1).as_bytes());
        assert_eq!(String::from_utf8(redacted).unwrap(), line.replacen('@', "[redacted]", 1));
    }
    for plain in [
        "git log --author=me --max-tokens=5 -p src/token.rs",
        "ssh git@host -p 22",
        "mkdir -p pass/secret",
        "sort --key=2",
        "curl -H \"Authorization: $TOKEN\" https://h:8443/a@b",
        "A_TOKEN=agent-run-A_TOKEN-placeholder x",
        "PWD=/home/me tokens=3",
        "grep -r password src",
    ] {
        assert_eq!(String::from_utf8(redact::line(plain.as_bytes())).unwrap(), plain);
    }
}
