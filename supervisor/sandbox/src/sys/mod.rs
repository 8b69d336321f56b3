//! The system calls that no safe wrapper covers. All of the crate's `unsafe` is here.

pub mod file;
pub mod process;
pub mod seccomp;

use rustix::io::{Errno, Result};

fn check<T: Into<i64> + Copy>(returned: T) -> Result<T> {
    if returned.into() < 0 {
        Err(Errno::from_raw_os_error(nix::errno::Errno::last_raw()))
    } else {
        Ok(returned)
    }
}

pub fn from_nix(errno: nix::errno::Errno) -> Errno {
    Errno::from_raw_os_error(errno as i32)
}
