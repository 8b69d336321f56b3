//! Copying an exec's arguments out of its caller.

use std::ffi::OsString;
use std::os::unix::ffi::OsStringExt;

use rustix::io::{Errno, Result};

use super::caller::{Caller, PAGE};

/// The kernel's limits on one argument, and on all of them.
const MAX_ARGUMENT: usize = 128 << 10;
const MAX_ARGUMENTS: usize = 6 << 20;

/// All but the first.
pub fn read(caller: &Caller, argv: u64) -> Result<Vec<OsString>> {
    let [mut pointers, mut strings] =
        [(); 2].map(|()| Window { caller, start: None, page: [0; PAGE] });
    let (mut args, mut size) = (Vec::new(), 0);
    for index in (0..).take_while(|_| argv != 0) {
        let mut pointer = [0; 8];
        for (byte, at) in pointer.iter_mut().zip(8 * index..) {
            *byte = pointers.rest(argv.wrapping_add(at))?[0];
        }
        let arg = match u64::from_ne_bytes(pointer) {
            0 => break,
            address => strings.string(address)?,
        };
        size += arg.len() + 9;
        if size > MAX_ARGUMENTS {
            return Err(Errno::TOOBIG);
        }
        args.extend((index > 0).then_some(arg));
    }
    Ok(args)
}

/// The last page that was read. A compiler has hundreds of arguments, and they lie together.
struct Window<'a> {
    caller: &'a Caller<'a>,
    start: Option<u64>,
    page: [u8; PAGE],
}

impl Window<'_> {
    /// From `address` to the end of its page.
    fn rest(&mut self, address: u64) -> Result<&[u8]> {
        let offset = address % PAGE as u64;
        if self.start.replace(address - offset) != self.start {
            self.caller.read_into(address - offset, &mut self.page)?;
        }
        Ok(&self.page[offset as usize..])
    }

    fn string(&mut self, address: u64) -> Result<OsString> {
        let mut bytes = Vec::new();
        loop {
            let rest = self.rest(address.wrapping_add(bytes.len() as u64))?;
            let end = rest.iter().position(|byte| *byte == 0);
            bytes.extend(&rest[..end.unwrap_or(rest.len())]);
            if bytes.len() >= MAX_ARGUMENT {
                return Err(Errno::TOOBIG);
            } else if end.is_some() {
                return Ok(OsString::from_vec(bytes));
            }
        }
    }
}
