//! Random policies and random operations, judged by a simple model, by `why`, and by the decider.
//!
//! The model shares no code with the product: it matches globs by recursion, and applies the
//! manual's order of verdicts.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};

use fastrand::Rng;
use libc::*;

use crate::call;
use crate::support::{Lab, Probe, scale};

const NAMES: [&str; 5] = ["a", "b", "ab", ".k", "b.k"];
const PATTERNS: [&str; 12] =
    ["a", "b", "ab", ".k", "*", "?", "a*", "*.k", "[ab]", "[!a]*", "{a,.k}", "**"];
const LISTS: [&str; 4] = ["read", "write", "readonly", "deny"];
const OPERATIONS_PER_POLICY: usize = 500;

struct Entry {
    list: &'static str,
    negated: bool,
    pattern: Vec<&'static str>,
    line: usize,
}

struct Model {
    entries: Vec<Entry>,
    /// The lines on which `read` and `write` open.
    opened: BTreeMap<&'static str, usize>,
    text: String,
}

fn name_matches(pattern: &str, name: &str) -> bool {
    let first = name.chars().next();
    match pattern.as_bytes() {
        [] => name.is_empty(),
        [b'*', ..] => (0..=name.len()).any(|skip| name_matches(&pattern[1..], &name[skip..])),
        [b'{', ..] => {
            pattern[1..pattern.len() - 1].split(',').any(|choice| name_matches(choice, name))
        }
        [b'[', ..] => {
            let (set, rest) = pattern[1..].split_once(']').unwrap();
            first.is_some_and(|it| set.contains(it) != set.starts_with('!'))
                && name_matches(rest, &name[1..])
        }
        [wanted, ..] => {
            first.is_some_and(|it| *wanted == b'?' || it == char::from(*wanted))
                && name_matches(&pattern[1..], &name[1..])
        }
    }
}

fn covers(pattern: &[&str], names: &[&str]) -> bool {
    match (pattern, names) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=names.len()).any(|skip| covers(rest, &names[skip..])),
        ([first, rest @ ..], [name, names @ ..]) => {
            name_matches(first, name) && covers(rest, names)
        }
        (_, []) => false,
    }
}

impl Model {
    fn random(rng: &mut Rng) -> Model {
        let text = "extends = []\nexec.allow = ['*']\nenv.pass = ['PATH']\n[files]\n".into();
        let mut model = Model { entries: Vec::new(), opened: BTreeMap::new(), text };
        for list in LISTS {
            model.opened.insert(list, model.text.lines().count() + 2);
            model.text += &format!("{list} = [\n");
            // The first grant makes the workspace one writable mount, so that the decider has the say.
            let opening = (list == "write")
                .then(|| (false, vec![*rng.choice(&["*", "**", "?", "[ab]"]).unwrap()]));
            let random: Vec<_> = (0..rng.usize(0..4))
                .map(|_| {
                    (
                        rng.u8(0..4) == 0,
                        (0..rng.usize(1..4)).map(|_| *rng.choice(&PATTERNS).unwrap()).collect(),
                    )
                })
                .collect();
            for (negated, pattern) in opening.into_iter().chain(random) {
                if list == "write" && negated && pattern.iter().all(|it| *it == "**") {
                    continue;
                }
                model.text +=
                    &format!("'{}{}',\n", if negated { "!" } else { "" }, pattern.join("/"));
                model.entries.push(Entry {
                    list,
                    negated,
                    pattern,
                    line: model.text.lines().count() + 1,
                });
            }
            model.text += "]\n";
        }
        model
    }

    /// Whether it is allowed, and the deciding line.
    fn verdict(&self, write: bool, path: &Path) -> (bool, usize) {
        let names: Vec<_> = path.iter().map(|name| name.to_str().unwrap()).collect();
        let last =
            |list| self.entries.iter().rfind(|it| it.list == list && covers(&it.pattern, &names));
        let holds = |list| last(list).filter(|it| !it.negated);
        let list = if write || holds("write").is_some() { "write" } else { "read" };
        match (holds("deny"), holds(list), holds("readonly").filter(|_| write)) {
            (Some(denial), ..) | (None, Some(_), Some(denial)) => (false, denial.line),
            (None, Some(grant), None) => (true, grant.line),
            (None, None, _) => (false, last(list).map_or(self.opened[list], |it| it.line)),
        }
    }
}

fn random_path(rng: &mut Rng) -> PathBuf {
    (0..rng.usize(1..4)).map(|_| rng.choice(&NAMES).unwrap()).collect()
}

struct Trial<'a> {
    lab: &'a Lab,
    model: Model,
    probe: Probe,
    /// Action, path and line.
    denials: Vec<(bool, PathBuf, usize)>,
    asked: BTreeSet<PathBuf>,
}

impl Trial<'_> {
    /// The path within the workspace, resolved as the kernel would. `None` if it leads nowhere.
    fn resolve(&self, path: &Path, follow: bool) -> Option<PathBuf> {
        let full = self.lab.workspace.join(path);
        let parent = full.parent()?.canonicalize().ok().filter(|it| it.is_dir())?;
        let resolved =
            if follow { full.canonicalize().ok()? } else { parent.join(full.file_name()?) };
        Some(resolved.strip_prefix(&self.lab.workspace).unwrap().into())
    }

    fn kind(&self, path: &Path) -> Option<fs::FileType> {
        self.lab.workspace.join(path).symlink_metadata().ok().map(|it| it.file_type())
    }

    /// One operation, if it has a chance of success. Returns whether it was made.
    fn step(&mut self, rng: &mut Rng) -> Option<()> {
        let (first, second) = (random_path(rng), random_path(rng));
        let (a, b) = (format!("s:{}", first.display()), format!("s:{}", second.display()));
        let file =
            self.resolve(&first, true).filter(|it| self.kind(it).is_some_and(|it| it.is_file()));
        let entry =
            self.resolve(&first, false).filter(|it| self.kind(it).is_some_and(|it| !it.is_dir()));
        let directory =
            self.resolve(&first, false).filter(|it| self.kind(it).is_some_and(|it| it.is_dir()));
        let vacancy = self.resolve(&second, false).filter(|it| self.kind(it).is_none());
        let regular = entry.clone().filter(|it| self.kind(it).is_some_and(|it| it.is_file()));
        let (line, needs) = match rng.u8(0..14) {
            0..4 => (format!("{SYS_open}\t{a}\t{O_RDONLY}"), vec![(false, file?)]),
            4 => (format!("{SYS_open}\t{a}\t{}", O_RDWR | O_TRUNC), vec![(true, file?)]),
            5 => (format!("{SYS_chmod}\t{a}\t0640"), vec![(true, file?)]),
            6 => (format!("{SYS_truncate}\t{a}\t1"), vec![(true, file?)]),
            7 => (format!("{SYS_unlink}\t{a}"), vec![(true, entry?)]),
            8 => (format!("{SYS_creat}\t{b}\t0644"), vec![(true, vacancy?)]),
            9 => (format!("{SYS_mkdir}\t{b}\t0755"), vec![(true, vacancy?)]),
            10 => (format!("{SYS_link}\t{a}\t{b}"), vec![(true, regular?), (true, vacancy?)]),
            11 => (format!("{SYS_rename}\t{a}\t{b}"), vec![(true, regular?), (true, vacancy?)]),
            12 => return self.move_directory(&directory?, &vacancy?),
            _ => {
                // The host changes things too.
                let (place, target) =
                    (self.lab.workspace.join(vacancy?), self.lab.workspace.join(first));
                let made = [fs::create_dir, |path| fs::write(path, "")][rng.usize(0..2)];
                if rng.u8(0..4) == 0 {
                    std::os::unix::fs::symlink(target, place)
                } else {
                    made(place)
                }
                .unwrap();
                return None;
            }
        };
        let denied = self.expect(&needs);
        let result = call!(self.probe, line);
        assert_eq!(
            result.min(0),
            if denied { -EACCES } else { 0 },
            "{line} on {needs:?} under\n{}",
            self.model.text
        );
        if result > 0 {
            call!(self.probe, SYS_close, result);
        }
        Some(())
    }

    /// Whether one of `needs` is denied. The first that is must reach the record.
    fn expect(&mut self, needs: &[(bool, PathBuf)]) -> bool {
        self.asked.extend(needs.iter().map(|(_, path)| path.clone()));
        let verdicts = needs
            .iter()
            .map(|(write, path)| (*write, path.clone(), self.model.verdict(*write, path)));
        let denial = verdicts.into_iter().find(|(.., (allowed, _))| !allowed);
        self.denials.extend(denial.clone().map(|(write, path, (_, line))| (write, path, line)));
        denial.is_some()
    }

    /// A directory may be refused with `EXDEV`. If it moves, no verdict beneath it may have changed.
    fn move_directory(&mut self, from: &Path, to: &Path) -> Option<()> {
        if to.starts_with(from) || to.iter().count() > 4 {
            return None;
        }
        let denied = self.expect(&[(true, from.into()), (true, to.into())]);
        let result = call!(
            self.probe,
            SYS_rename,
            format!("s:{}", from.display()),
            format!("s:{}", to.display())
        );
        assert!(
            if denied { result == -EACCES } else { [0, -EXDEV].contains(&result) },
            "{from:?} to {to:?} gave {result}"
        );
        let beneath = NAMES
            .iter()
            .flat_map(|a| NAMES.iter().flat_map(move |b| [PathBuf::from(a), Path::new(a).join(b)]));
        for (rest, write) in
            beneath.filter(|_| result == 0).flat_map(|rest| [(rest.clone(), false), (rest, true)])
        {
            let allowed = |base: &Path| self.model.verdict(write, &base.join(&rest)).0;
            assert_eq!(
                allowed(from),
                allowed(to),
                "{from:?} moved to {to:?} with {rest:?} under\n{}",
                self.model.text
            );
        }
        Some(())
    }
}

fn line(event: &serde_json::Value) -> usize {
    event["rule"].as_str().unwrap().rsplit_once("policy.toml:").unwrap().1.parse().unwrap()
}

#[test]
fn the_model_why_and_the_decider_agree_on_every_verdict_and_rule() {
    let (mut allowed, mut denied) = (0, 0);
    for seed in 0..scale(20_000).div_ceil(OPERATIONS_PER_POLICY) {
        let rng = &mut Rng::with_seed(seed as u64);
        let model = Model::random(rng);
        let lab = Lab::with_policy(&model.text);
        let mut trial = Trial {
            probe: lab.probe(),
            lab: &lab,
            model,
            denials: Vec::new(),
            asked: BTreeSet::new(),
        };
        let mut made = 0;
        while made < OPERATIONS_PER_POLICY {
            made += trial.step(rng).iter().count();
            // A tree that is all files or all directories leaves little to try.
            if rng.u16(0..200) == 0 {
                let name = lab.workspace.join(rng.choice(&NAMES).unwrap());
                _ = (fs::remove_file(&name), fs::remove_dir_all(&name));
            }
        }
        let Trial { probe, model, mut denials, asked, .. } = trial;
        probe.finish();

        let within = |event: &serde_json::Value| {
            Some(Path::new(event["target"].as_str()?).strip_prefix(&lab.workspace).ok()?.to_owned())
        };
        let mut recorded: Vec<_> = lab
            .denials()
            .iter()
            .filter_map(|it| Some((it["action"] == "write", within(it)?, line(it))))
            .collect();
        recorded.sort();
        denials.sort();
        assert_eq!(recorded, denials, "seed {seed}:\n{}", model.text);
        (allowed, denied) = (allowed + made - denials.len(), denied + denials.len());

        // `why` follows symlinks, and by now some of these paths may be ones.
        NAMES
            .iter()
            .map(|name| lab.workspace.join(name))
            .for_each(|name| _ = (fs::remove_file(&name), fs::remove_dir_all(&name)));
        for (action, write) in [("read", false), ("write", true)] {
            let answers =
                crate::support::Ran::of(lab.agent_run(&["--json", "why", action]).args(&asked))
                    .json();
            let answers: Vec<_> =
                answers.iter().map(|it| (it["verdict"] == "allow", line(it))).collect();
            assert_eq!(
                answers,
                asked.iter().map(|path| model.verdict(write, path)).collect::<Vec<_>>(),
                "seed {seed}:\n{}",
                model.text
            );
        }
    }
    println!("{allowed} operations allowed and {denied} denied, all as the model says");
    assert!(allowed > 200 && denied > 200);
}
