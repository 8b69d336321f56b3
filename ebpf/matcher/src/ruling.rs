//! From a path's matches to its verdict.

use crate::{Entry, List, Walk};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    /// Changing, creating or deleting.
    Write,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Ruling {
    pub allowed: bool,
    /// Set on a denial that audit mode does not let through.
    pub firm: bool,
    /// Set on a denial that a person may lift for one operation.
    pub asks: bool,
    /// The deciding entry; none when the denial is only that nothing grants the path.
    pub entry: Entry,
}

impl Ruling {
    #[inline(always)]
    const fn allow(entry: Entry) -> Ruling {
        Ruling { allowed: true, firm: false, asks: false, entry }
    }

    #[inline(always)]
    pub const fn deny(entry: Entry, firm: bool) -> Ruling {
        Ruling { allowed: false, firm, asks: false, entry }
    }

    /// Whether the operation can happen, unasked or with a person's leave.
    #[inline(always)]
    pub const fn is_possible(self) -> bool {
        self.allowed || self.asks
    }

    /// Whether the operation fails.
    #[inline(always)]
    pub const fn blocks(self, audit: bool) -> bool {
        !self.allowed && (self.firm || !audit)
    }
}

impl Walk {
    /// Whether the finished walk's path is the run's own, and not the host's.
    #[inline(always)]
    pub fn in_scratch(&self) -> bool {
        self.matches[List::Scratch].holds()
    }

    /// The verdict on a finished walk. `program` says that the file is regular and executable: a
    /// denied program can be neither read nor changed, so it cannot be copied, loaded or disguised.
    #[inline(always)]
    pub fn ruling(&self, access: Access, program: bool) -> Ruling {
        let found = &self.matches;
        let write = access == Access::Write;
        let scratch = self.in_scratch();
        let binds = |list| found[list].holds() && !(scratch && found[list].spares_scratch());
        let given = scratch || (!write && found[List::Given].holds());
        let grant = |read, write_list| {
            if write || found[write_list].holds() { found[write_list] } else { found[read] }
        };

        if binds(List::CeilingDeny) {
            return Ruling::deny(found[List::CeilingDeny], true);
        }
        if write && binds(List::CeilingReadonly) {
            return Ruling::deny(found[List::CeilingReadonly], true);
        }
        let ceiling = grant(List::CeilingRead, List::CeilingWrite);
        if !given && !ceiling.holds() {
            return Ruling::deny(ceiling, true);
        }
        // Audit mode must not let through what the host wants asked.
        let firm = binds(List::CeilingAsk);
        if program && let Some(denial) = self.program_denial() {
            return Ruling::deny(denial.entry, denial.firm || firm);
        }
        if binds(List::Deny) {
            return Ruling::deny(found[List::Deny], firm);
        }
        let granted = grant(List::Read, List::Write);
        if !given && !granted.holds() && !binds(List::Ask) {
            return Ruling::deny(granted, firm);
        }
        if write && binds(List::Readonly) {
            return Ruling::deny(found[List::Readonly], firm);
        }
        if firm || binds(List::Ask) {
            let entry = if firm { found[List::CeilingAsk] } else { found[List::Ask] };
            return Ruling { allowed: false, firm, asks: true, entry };
        }
        Ruling::allow(match (scratch, granted.holds()) {
            (true, _) => found[List::Scratch],
            (false, true) => granted,
            (false, false) => found[List::Given],
        })
    }

    /// The denial of the finished walk's path as a program, whatever its arguments.
    #[inline(always)]
    pub fn program_denial(&self) -> Option<Ruling> {
        let found = &self.matches;
        let ceiling = found[List::CeilingProgram].max(found[List::CeilingProgramName]);
        if ceiling.holds() {
            return Some(Ruling::deny(ceiling, true));
        }
        let own = found[List::Program].max(found[List::ProgramName]);
        own.holds().then_some(Ruling::deny(own, false))
    }
}
