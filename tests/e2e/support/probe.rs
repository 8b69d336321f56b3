//! Driving `probe`, one raw system call at a time.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

pub struct Probe {
    pub child: Child,
    answers: BufReader<ChildStdout>,
}

/// `call!(probe, SYS_open, "s:name", O_RDONLY)` gives the result, or minus the errno.
#[macro_export]
macro_rules! call {
    ($probe:expr, $($word:expr),+) => {{
        let line = [$($word.to_string()),+].join("\t");
        $probe.ask(&line).parse::<i32>().unwrap()
    }};
}

impl Probe {
    pub fn start(mut command: Command) -> Probe {
        let mut child = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::null())
            .spawn()
            .unwrap();
        let mut probe = Probe { answers: BufReader::new(child.stdout.take().unwrap()), child };
        assert!(call!(probe, libc::SYS_getpid) > 0);
        probe
    }

    pub fn tell(&mut self, line: &str) {
        self.child.stdin.as_ref().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    /// Empty if the probe is gone.
    pub fn answer(&mut self) -> String {
        let mut answer = String::new();
        self.answers.read_line(&mut answer).unwrap();
        answer.trim_end().into()
    }

    pub fn ask(&mut self, line: &str) -> String {
        self.tell(line);
        self.answer()
    }

    pub fn open(&mut self, path: &str, flags: i32) -> i32 {
        call!(self, libc::SYS_open, format!("s:{path}"), flags, 0o644)
    }

    /// The first line of a file, or the errno.
    pub fn read(&mut self, path: &str) -> Result<String, i32> {
        let fd = self.open(path, libc::O_RDONLY);
        if fd < 0 {
            return Err(-fd);
        }
        call!(self, libc::SYS_read, fd, "b:", 100);
        call!(self, libc::SYS_close, fd);
        Ok(self.ask("buffer"))
    }

    /// Ends the run, so that its record is complete.
    pub fn finish(mut self) -> Option<i32> {
        self.child.wait().unwrap().code()
    }
}

impl Drop for Probe {
    fn drop(&mut self) {
        _ = self.child.kill();
        _ = self.child.wait();
    }
}
