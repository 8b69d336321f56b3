//! Compiles the seccomp filters. They depend on nothing that a policy says but whether reads are
//! trapped, and libseccomp takes milliseconds over each, so they are made here and embedded.

mod rules;

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;

use libseccomp::{ScmpAction, ScmpFilterContext, ScmpSyscall};

use rules::Rule;

/// What a stage returns for a call that it has no rule for. No stage uses it otherwise.
const UNDECIDED: ScmpAction = ScmpAction::Trace(0);

fn main() -> Result<(), Box<dyn Error>> {
    let out = std::path::PathBuf::from(std::env::var("OUT_DIR")?);
    // Each with the flags that let an open for reading pass.
    let filters = [
        ("trap-all.bpf", None),
        ("trap-reads.bpf", Some(libc::O_DIRECTORY)),
        ("pass-reads.bpf", Some(0)),
    ];
    for (name, passing) in filters {
        let path = out.join(name);
        // libseccomp has no order among rules, so each rank is a program of its own.
        let stages = [
            compile(rules::exemptions(passing), &path)?,
            compile(rules::by_argument(), &path)?,
            search(rules::by_number())?,
        ];
        fs::write(path, stages.concat().concat())?;
    }
    println!("cargo::rustc-env=STAND_IN_FD={}", rules::STAND_IN_FD);
    println!("cargo::rerun-if-changed=build");
    Ok(())
}

/// One stage's instructions, in which an undecided call jumps to whatever follows them.
fn compile(rules: Vec<Rule>, scratch: &Path) -> Result<Vec<[u8; 8]>, Box<dyn Error>> {
    let mut filter = ScmpFilterContext::new(UNDECIDED)?;
    // The 32-bit and x32 ABIs number their calls differently, and would walk past every rule.
    filter.set_act_badarch(ScmpAction::Errno(libc::ENOSYS))?;
    filter.set_ctl_optimize(2)?;
    for Rule { action, name, conditions } in rules {
        filter.add_rule_conditional(action, call(name)?, &conditions)?;
    }
    filter.export_bpf(File::create(scratch)?)?;

    let mut program = fs::read(scratch)?.as_chunks::<8>().0.to_vec();
    for (remaining, it) in program.iter_mut().rev().enumerate() {
        if *it == instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE) {
            *it = instruction(libc::BPF_JMP | libc::BPF_JA, remaining as u32);
        }
    }
    Ok(program)
}

/// The last stage, for rules with no conditions. The kernel compiles a filter at every launch, so this
/// one compares once for each run of numbers with one action, where libseccomp would for each number.
fn search(rules: Vec<Rule>) -> Result<Vec<[u8; 8]>, Box<dyn Error>> {
    let errno = |errno: i32| libc::SECCOMP_RET_ERRNO | errno as u32;
    // What is not listed is new or obscure, and libraries cope with an old kernel's answer.
    let mut actions = vec![errno(libc::ENOSYS); 1024];
    for Rule { action, name, .. } in rules {
        actions[usize::try_from(i32::from(call(name)?))?] = match action {
            ScmpAction::Allow => libc::SECCOMP_RET_ALLOW,
            ScmpAction::Notify => libc::SECCOMP_RET_USER_NOTIF,
            ScmpAction::Errno(number) => errno(number),
            other => return Err(format!("{name}: {other:?} is not provided for").into()),
        };
    }
    let mut runs: Vec<_> = (0..).zip(actions).collect();
    runs.dedup_by_key(|(_, action)| *action);
    let load_number = instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0);
    Ok([vec![load_number], bisect(&runs)?].concat())
}

/// `runs`: the first number and the action of each.
fn bisect(runs: &[(u32, u32)]) -> Result<Vec<[u8; 8]>, Box<dyn Error>> {
    if let [(_, action)] = runs {
        return Ok(vec![instruction(libc::BPF_RET | libc::BPF_K, *action)]);
    }
    let (low, high) = runs.split_at(runs.len() / 2);
    let below = bisect(low)?;
    let if_true = u32::from(u8::try_from(below.len())?) << 16;
    let test = instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K | if_true, high[0].0);
    Ok([vec![test], below, bisect(high)?].concat())
}

fn call(name: &str) -> Result<ScmpSyscall, String> {
    ScmpSyscall::from_name(name).map_err(|error| format!("{name}: {error}"))
}

fn instruction(code: u32, k: u32) -> [u8; 8] {
    (u64::from(k) << 32 | u64::from(code)).to_le_bytes()
}
