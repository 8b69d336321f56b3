//! A program with its arguments, and the programs that it goes on to run with no further exec.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

/// How much of a file the kernel reads to find a `#!` line.
pub const HEAD_LEN: usize = 256;

/// One program with its arguments.
#[derive(Clone, Debug)]
pub struct Invocation {
    /// The symlinks that the program was called through, then the file itself.
    pub paths: Vec<PathBuf>,
    /// Without `argv[0]`, which the caller is free to make up.
    pub args: Vec<OsString>,
}

impl Invocation {
    pub fn file(&self) -> &Path {
        self.paths.last().map_or(Path::new("/"), PathBuf::as_path)
    }

    /// The command as the record shows it.
    pub fn line(&self) -> Vec<u8> {
        let words = self
            .paths
            .first()
            .map(|path| path.as_os_str())
            .into_iter()
            .chain(self.args.iter().map(OsString::as_os_str));
        let plain = |byte: &u8| {
            byte.is_ascii_alphanumeric() || b"@%+=:,./-_".contains(byte) || !byte.is_ascii()
        };
        let quoted = words.map(OsStr::as_bytes).map(|word| {
            match !word.is_empty() && word.iter().all(plain) {
                true => word.to_vec(),
                false => shlex::bytes::try_quote(word).map_or_else(|_| word.to_vec(), Vec::from),
            }
        });
        quoted.collect::<Vec<_>>().join(&b' ')
    }
}

/// How one program comes to run another.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Handover {
    /// The kernel starts the interpreter that a `#!` line names.
    Interpreter,
    /// The dynamic loader maps the program that it is given.
    Loader,
    /// An interpreter reads the script that it is given.
    Script,
}

const INTERPRETERS: [&str; 9] =
    ["sh", "bash", "dash", "zsh", "python", "node", "perl", "ruby", "php"];
const LOADER_OPTIONS_WITH_VALUES: [&str; 7] = [
    "--library-path",
    "--preload",
    "--audit",
    "--argv0",
    "--inhibit-rpath",
    "--glibc-hwcaps-mask",
    "--glibc-hwcaps-prepend",
];

impl Invocation {
    /// `head` is the file's beginning, and `called` its path as the caller spelled it.
    pub(super) fn next(
        &self,
        head: &[u8],
        called: &OsStr,
    ) -> Option<(Handover, OsString, Vec<OsString>)> {
        if let Some(line) = head.strip_prefix(b"#!") {
            let (interpreter, option) = split_interpreter_line(line)?;
            let args = option
                .into_iter()
                .chain([called])
                .map(OsString::from)
                .chain(self.args.iter().cloned());
            return Some((Handover::Interpreter, interpreter.into(), args.collect()));
        }
        let name = self.file().file_name()?.to_str()?;
        let handover = if name.starts_with("ld-") && name.contains(".so") {
            Handover::Loader
        } else if INTERPRETERS
            .contains(&name.trim_end_matches(|c: char| c.is_ascii_digit() || c == '.'))
        {
            Handover::Script
        } else {
            return None;
        };
        let mut args = self.args.iter();
        loop {
            match args.next()? {
                option if option == "-c" || option == "-m" => return None,
                option if LOADER_OPTIONS_WITH_VALUES.iter().any(|it| option == it) => {
                    _ = args.next()
                }
                option if option.as_bytes().starts_with(b"-") => {}
                program => return Some((handover, program.clone(), args.cloned().collect())),
            }
        }
    }
}

/// The kernel takes the first word as the interpreter, and all the rest as one argument.
fn split_interpreter_line(line: &[u8]) -> Option<(&OsStr, Option<&OsStr>)> {
    let blank = |byte: &u8| matches!(byte, b' ' | b'\t');
    let line = line.split(|byte| matches!(byte, b'\n' | 0)).next()?;
    let line = &line[line.iter().position(|byte| !blank(byte))?
        ..=line.iter().rposition(|byte| !blank(byte))?];
    let (interpreter, rest) = line.split_at(line.iter().position(blank).unwrap_or(line.len()));
    let option =
        rest.iter().position(|byte| !blank(byte)).map(|start| OsStr::from_bytes(&rest[start..]));
    Some((OsStr::from_bytes(interpreter), option))
}
