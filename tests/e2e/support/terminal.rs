//! A real terminal, with a shell that has job control.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use super::{Lab, eventually};

pub struct Session {
    pub master: File,
    pub screen: Arc<Mutex<String>>,
    pub shell: Child,
}

impl Session {
    /// In the shell, `confined` runs a command under agent-run.
    pub fn start(lab: &Lab) -> Session {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = File::from(openpt(flags).unwrap());
        unlockpt(&master).unwrap();
        let slave = || ioctl_tiocgptpeer(&master, flags).unwrap();
        let mut shell = lab.command("setsid");
        shell.args(["--ctty", "bash", "--norc", "--noediting", "-i"]).env("PS1", "prompt> ");
        let shell = shell.stdin(slave()).stdout(slave()).stderr(slave()).spawn().unwrap();

        let screen = Arc::new(Mutex::new(String::new()));
        let (mut reader, shown) = (master.try_clone().unwrap(), screen.clone());
        std::thread::spawn(move || {
            let mut chunk = [0; 4096];
            while let Ok(len @ 1..) = reader.read(&mut chunk) {
                shown.lock().unwrap().push_str(&String::from_utf8_lossy(&chunk[..len]));
            }
        });
        let mut session = Session { master, screen, shell };
        session.resize(24, 80);
        session.expect("prompt> ");
        session.enter(
            &format!("alias confined='agent-run {} --'", lab.options().join(" ")),
            "prompt> ",
        );
        session
    }

    pub fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// Waits for `text`, and returns and forgets what came before it.
    #[track_caller]
    pub fn expect(&self, text: &str) -> String {
        eventually(text, || self.screen.lock().unwrap().contains(text));
        let mut screen = self.screen.lock().unwrap();
        let end = screen.find(text).unwrap() + text.len();
        screen.drain(..end).collect()
    }

    /// Presses `keys`, and waits until a screen of 40 rows and 200 columns has `text` on it.
    #[track_caller]
    pub fn shows(&mut self, keys: &str, text: &str) {
        self.master.write_all(keys.as_bytes()).unwrap();
        eventually(text, || {
            let [rows, columns] = [40, 200].map(|it| std::num::NonZeroU16::new(it).unwrap());
            let mut model = vt100::Parser::new(rows, columns, 0);
            model.process(self.screen.lock().unwrap().as_bytes());
            model.screen().contents().contains(text)
        });
    }

    #[track_caller]
    pub fn press(&mut self, keys: &str, then: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(then)
    }

    #[track_caller]
    pub fn enter(&mut self, line: &str, then: &str) -> String {
        self.press(&format!("{line}\r"), then)
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        println!("left on the screen: {:?}", self.screen.lock());
        _ = rustix::process::kill_process(
            rustix::process::Pid::from_child(&self.shell),
            rustix::process::Signal::HUP,
        );
        _ = self.shell.wait();
    }
}
