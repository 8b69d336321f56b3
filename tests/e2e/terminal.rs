//! A run on a real terminal, beneath a shell with job control.

use crate::support::{Lab, Session};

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
