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
            compile(rules::exemptions(passing), UNDECIDED, &path)?,
            compile(rules::by_argument(), UNDECIDED, &path)?,
            // What is not listed is new or obscure, and libraries cope with an old kernel's answer.
            compile(rules::by_number(), ScmpAction::Errno(libc::ENOSYS), &path)?,
        ];
        fs::write(path, stages.concat().concat())?;
    }
    println!("cargo::rustc-env=STAND_IN_FD={}", rules::STAND_IN_FD);
    println!("cargo::rerun-if-changed=build");
    Ok(())
}

/// One stage's instructions, in which an undecided call jumps to whatever follows them.
fn compile(
    rules: Vec<Rule>,
    default: ScmpAction,
    scratch: &Path,
) -> Result<Vec<[u8; 8]>, Box<dyn Error>> {
    let mut filter = ScmpFilterContext::new(default)?;
    // The 32-bit and x32 ABIs number their calls differently, and would walk past every rule.
    filter.set_act_badarch(ScmpAction::Errno(libc::ENOSYS))?;
    filter.set_ctl_optimize(2)?;
    for Rule { action, name, conditions } in rules {
        let call = ScmpSyscall::from_name(name).map_err(|error| format!("{name}: {error}"))?;
        filter.add_rule_conditional(action, call, &conditions)?;
    }
    filter.export_bpf(File::create(scratch)?)?;

    let instruction = |code: u32, k: u32| (u64::from(k) << 32 | u64::from(code)).to_le_bytes();
    let mut program = fs::read(scratch)?.as_chunks::<8>().0.to_vec();
    for (remaining, it) in program.iter_mut().rev().enumerate() {
        if *it == instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_TRACE) {
            *it = instruction(libc::BPF_JMP | libc::BPF_JA, remaining as u32);
        }
    }
    Ok(program)
}
