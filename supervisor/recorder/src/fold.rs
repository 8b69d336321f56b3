//! Folding repeats into counts. The record is append-only, so the first of its kind is written at
//! once, and those that follow it within a second are written as one.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::hash::{BuildHasher, RandomState};
use std::time::{Duration, Instant};

use crate::{Action, Event};

const WINDOW: Duration = Duration::from_secs(1);

/// Past this many kinds, a window closes early.
const MAX_KINDS: usize = 16_384;

#[derive(Default)]
pub struct Folder {
    hasher: RandomState,
    /// The kinds of event in this window, each with the place that counts its repeats.
    seen: HashMap<u64, Place>,
    opened: Option<Instant>,
    ready: Vec<Event>,
    held: Vec<Event>,
    batches: u64,
}

#[derive(Clone, Copy)]
enum Place {
    Ready { batch: u64, index: usize },
    Held(usize),
}

fn kind(event: &Event) -> impl std::hash::Hash + Eq {
    let Event { pid, program, action, target, verdict, enforced, rule, reason, detail, .. } = event;
    (pid, program, action, target, verdict, enforced, rule, reason, detail)
}

/// Whether the order of such events matters little. That a file was made, deleted and made again
/// must not read as if it were gone.
fn may_fold(event: &Event) -> bool {
    use crate::Change::{Metadata, Modify};
    match event.action {
        Action::Pause | Action::Resume | Action::Reload => false,
        _ => event.detail.change.is_none_or(|change| matches!(change, Modify | Metadata)),
    }
}

impl Folder {
    pub fn push(&mut self, event: Event) {
        if !may_fold(&event) {
            return self.ready.push(event);
        }
        if self.seen.len() == MAX_KINDS || self.opened.is_some_and(|at| at.elapsed() > WINDOW) {
            self.close_window();
        }
        self.opened.get_or_insert_with(Instant::now);
        let mut place = match self.seen.entry(self.hasher.hash_one(kind(&event))) {
            Entry::Occupied(place) => place,
            Entry::Vacant(vacant) => {
                vacant.insert(Place::Ready { batch: self.batches, index: self.ready.len() });
                return self.ready.push(event);
            }
        };
        let earlier = match *place.get() {
            Place::Ready { batch, index } => {
                self.ready.get_mut(index).filter(|_| batch == self.batches)
            }
            Place::Held(index) => self.held.get_mut(index),
        };
        match earlier.filter(|earlier| kind(earlier) == kind(&event)) {
            Some(earlier) => earlier.count = earlier.count.saturating_add(event.count),
            None => {
                place.insert(Place::Held(self.held.len()));
                self.held.push(event);
            }
        }
    }

    pub fn waiting(&self) -> usize {
        self.ready.len()
    }

    /// When the repeats that are held are to be written.
    pub fn due(&self) -> Option<Instant> {
        self.opened.filter(|_| !self.held.is_empty()).map(|opened| opened + WINDOW)
    }

    /// The events to write now: with `all`, the repeats that are not due yet as well.
    pub fn take(&mut self, all: bool) -> Vec<Event> {
        if all || self.due().is_some_and(|due| due <= Instant::now()) {
            self.close_window();
        }
        self.batches += 1;
        std::mem::take(&mut self.ready)
    }

    fn close_window(&mut self) {
        self.ready.append(&mut self.held);
        self.seen.clear();
        self.opened = None;
    }
}
