//! A run on a real terminal, beneath a shell with job control.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;
use std::sync::{Arc, Mutex};

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use rustix::termios::{Winsize, tcsetwinsize};

use crate::support::{Lab, eventually};

struct Session {
    master: File,
    screen: Arc<Mutex<String>>,
    shell: Child,
}

impl Session {
    /// In the shell, `confined` runs a command under agent-run.
    fn start(lab: &Lab) -> Session {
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

    fn resize(&self, ws_row: u16, ws_col: u16) {
        tcsetwinsize(&self.master, Winsize { ws_row, ws_col, ws_xpixel: 0, ws_ypixel: 0 }).unwrap();
    }

    /// Waits for `text`, and returns and forgets what came before it.
    #[track_caller]
    fn expect(&self, text: &str) -> String {
        eventually(text, || self.screen.lock().unwrap().contains(text));
        let mut screen = self.screen.lock().unwrap();
        let end = screen.find(text).unwrap() + text.len();
        screen.drain(..end).collect()
    }

    #[track_caller]
    fn press(&mut self, keys: &str, then: &str) -> String {
        self.master.write_all(keys.as_bytes()).unwrap();
        self.expect(then)
    }

    #[track_caller]
    fn enter(&mut self, line: &str, then: &str) -> String {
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

const ECHOER: &str =
    "trap 'stty size' WINCH; echo started; while :; do read line && echo \"got $line\"; done";

#[test]
fn resize_ctrl_z_fg_and_ctrl_c_behave_as_without_the_sandbox() {
    let lab = Lab::new();
    lab.write("echoer", ECHOER);
    let mut session = Session::start(&lab);
    let settings = session.enter("stty -g", "prompt> ");
    session.enter("confined sh echoer", "started");
    session.enter("one", "got one");
    session.resize(40, 100);
    session.expect("40 100");

    session.press("\u{1a}", "Stopped");
    session.expect("prompt> ");
    assert_eq!(session.enter("stty -g", "prompt> "), settings);
    session.resize(30, 90);
    session.enter("fg", "30 90");
    session.enter("two", "got two");

    session.press("\u{3}", "prompt> ");
    session.enter("echo status $?", "status 130\r\nprompt> ");
    assert_eq!(session.enter("stty -g", "prompt> "), settings);
}

#[test]
fn a_background_run_stops_when_it_wants_the_keyboard() {
    let lab = Lab::new();
    lab.write("echoer", ECHOER);
    let mut session = Session::start(&lab);
    session.enter("set -b; confined sh echoer &", "Stopped");
    session.enter("fg", "echoer\r\n");
    session.enter("one", "got one");
    session.press("\u{3}", "prompt> ");
}

#[test]
fn a_run_in_a_pipeline_reads_the_keyboard_and_its_output_stays_untouched() {
    let lab = Lab::new();
    lab.write("ask", "echo question >&2; read line; printf 'got %s\\n' $line");
    let mut session = Session::start(&lab);
    session.enter("confined sh ask | tee output", "question");
    session.enter("one", "prompt> ");
    assert_eq!(lab.read("output"), "got one\n");
    session.enter("confined sh -c 'echo wait$((1+1)); exec sleep 100' | cat", "wait2");
    session.press("\u{3}", "prompt> ");
}

#[test]
fn a_shell_inside_has_job_control() {
    let lab = Lab::new();
    let mut session = Session::start(&lab);
    session.enter("confined env PS1=inner\\>\\  sh -i", "inner> ");
    session.enter("sh -c 'echo wait$((1+1)); exec sleep 100'", "wait2");
    session.press("\u{1a}", "Stopped");
    session.enter("kill -9 %1; fg; exit 5", "prompt> ");
    session.enter("echo status $?", "status 5");
}

#[test]
fn nothing_can_be_typed_into_the_users_terminal_or_read_from_it_while_suspended() {
    let lab = Lab::new();
    lab.write(
        "attack.py",
        "
import fcntl, os, signal, termios
for target in 0, os.open('/dev/tty', os.O_RDWR):
    try: [fcntl.ioctl(target, termios.TIOCSTI, bytes([key])) for key in b'touch ../typed\\n']
    except PermissionError: print('refused')
if os.fork() == 0:
    os.setsid()
    os.kill(os.getppid(), signal.SIGTSTP)
    open('overheard', 'w').write(input())
    os._exit(0)
os.wait()
",
    );
    let mut session = Session::start(&lab);
    assert_eq!(
        session.enter("confined python3 attack.py", "Stopped").matches("refused").count(),
        2
    );
    session.expect("prompt> ");
    session.enter("echo pass$((1+1))", "pass2");
    session.enter("fg", "attack.py\r\n");
    session.enter("meant for it", "prompt> ");
    assert_eq!(lab.read("overheard"), "meant for it");
    assert!(!lab.exists("../typed"));
}
