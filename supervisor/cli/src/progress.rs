//! A line on the terminal while work takes long.

use std::io::{IsTerminal, Write, stderr};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

const ERASE: &str = "\r\x1b[K";

/// Does `work`, which prints nothing. From its second second on, says what it is `doing`.
pub fn showing<T>(doing: &str, work: impl FnOnce() -> T) -> T {
    if !stderr().is_terminal() {
        return work();
    }
    let (working, done) = channel::<()>();
    std::thread::scope(|scope| {
        scope.spawn(move || {
            let mut seconds = 0;
            while done.recv_timeout(Duration::from_secs(1)) == Err(RecvTimeoutError::Timeout) {
                seconds += 1;
                _ = write!(stderr(), "{ERASE}agent-run: {doing}, {seconds} s so far");
            }
            _ = (seconds > 0).then(|| write!(stderr(), "{ERASE}"));
        });
        let _working = working;
        work()
    })
}
