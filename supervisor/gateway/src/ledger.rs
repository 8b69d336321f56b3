//! Where a count is kept: in the run, or in a file that runs share and that outlives them.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

/// A window slides in this many steps. One more is kept, so that none is forgotten early.
const STEPS: u64 = 60;
const KEPT: usize = STEPS as usize + 1;

pub enum Ledger {
    Own(u64),
    Shared(File),
}

/// Steps, each its number since 1970 and its use. A total has only step 0, which never passes.
pub struct Ring<'a> {
    steps: &'a mut [[u64; 2]],
    now: u64,
    /// The length of a step, in a window.
    seconds: Option<u64>,
}

impl Ledger {
    pub fn shared(directory: &Path, name: &str) -> io::Result<Ledger> {
        fs::create_dir_all(directory)?;
        let mut options = File::options();
        options.read(true).write(true).create(true).truncate(false);
        options.open(directory.join(name)).map(Ledger::Shared)
    }

    /// No other run reads or changes the count during `change`.
    pub fn update<T>(
        &mut self,
        window: Option<Duration>,
        change: impl FnOnce(&mut Ring) -> T,
    ) -> io::Result<T> {
        match self {
            Ledger::Own(total) => {
                let mut steps = [[0, *total]];
                let outcome = change(&mut Ring { steps: &mut steps, now: 0, seconds: None });
                [[_, *total]] = steps;
                Ok(outcome)
            }
            Ledger::Shared(file) => {
                let outcome = file.lock().and_then(|()| update_file(file, window, change));
                _ = file.unlock();
                outcome
            }
        }
    }
}

fn update_file<T>(
    file: &File,
    window: Option<Duration>,
    change: impl FnOnce(&mut Ring) -> T,
) -> io::Result<T> {
    let mut bytes = [[[0; 8]; 2]; KEPT];
    file.read_at(bytes.as_flattened_mut().as_flattened_mut(), 0)?;
    let mut steps = bytes.map(|step| step.map(u64::from_le_bytes));
    let seconds = window.map(|window| window.as_secs() / STEPS);
    let clock = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
    let outcome =
        change(&mut Ring { steps: &mut steps, now: seconds.map_or(0, |it| clock / it), seconds });
    let changed = steps.map(|step| step.map(u64::to_le_bytes));
    if changed != bytes {
        file.write_all_at(changed.as_flattened().as_flattened(), 0)?;
    }
    Ok(outcome)
}

impl Ring<'_> {
    fn live(&self) -> impl Iterator<Item = &[u64; 2]> {
        self.steps.iter().filter(|[number, used]| number + STEPS >= self.now && *used > 0)
    }

    pub fn used(&self) -> u64 {
        self.live().map(|[_, used]| *used).fold(0, u64::saturating_add)
    }

    /// When the oldest use leaves the window.
    pub fn next_release(&self) -> Option<Duration> {
        let oldest = self.live().map(|[number, _]| *number).min().unwrap_or(self.now);
        Some(Duration::from_secs((oldest + STEPS + 1 - self.now) * self.seconds?))
    }

    /// Returns the present step.
    pub fn add(&mut self, amount: u64) -> u64 {
        let [number, used] = &mut self.steps[self.now as usize % KEPT];
        *used = if *number == self.now { used.saturating_add(amount) } else { amount };
        *number = self.now;
        self.now
    }

    /// Nothing is given back for a step that has left the window.
    pub fn give_back(&mut self, step: u64, amount: u64) {
        let [number, used] = &mut self.steps[step as usize % KEPT];
        *used = used.saturating_sub(if *number == step { amount } else { 0 });
    }
}
