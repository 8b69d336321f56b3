//! The eBPF programs, and the runs that they confine. All that is known of those is in the maps, so
//! a daemon that starts takes over from the one before.

mod btf;
mod load;
mod offsets;
mod pins;
mod space;
#[allow(unsafe_code)]
mod table;

use std::collections::HashMap;
use std::fs;
use std::mem::offset_of;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;

use agent_run_matcher::event::{Denial, Extent, Rules, Run};
use agent_run_matcher::{Cell, LANES, Matches};
use agent_run_policy::{Lane, Policy};
use anyhow::{Context, Result, ensure};
use aya::maps::{Map, MapData, RingBuf};
use aya_log::EbpfLogger;
use bytemuck::{Zeroable, cast_slice, cast_slice_mut};
use serde::{Deserialize, Serialize};
use sha2::{Digest, Sha256};

use crate::cgroup::Cgroup;
use crate::protocol::Bytes;
pub use load::check_host;
use pins::Pins;
pub use pins::sweep;

const OBJECT: &[u8] = aya::include_bytes_aligned!("../../../../ebpf/agent-run.bpf.o");

/// A state looks this far beyond itself, and must find nothing there of a lane that has gone.
const MARGIN: usize = 256;

type Diagnostics = EbpfLogger<&'static dyn log::Log>;

/// Names the programs that this build has, and so the layout of their tables.
pub fn edition() -> String {
    hex::encode(&Sha256::digest(include_bytes!("../../../../ebpf/agent-run.bpf.sha256"))[..8])
}

/// A policy, as the programs need it.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Tables {
    edition: String,
    /// 0 at launch, and one more at each reload.
    generation: u32,
    audit: bool,
    judges_names: bool,
    lanes: [Bytes; LANES],
}

impl Tables {
    pub fn new(policy: &Policy, generation: u32) -> Tables {
        Tables {
            edition: edition(),
            generation,
            audit: policy.audits(),
            judges_names: !policy.exec.needs_broker(),
            lanes: policy.files.automaton.lanes().map(|lane| Bytes(lane.encode())),
        }
    }
}

#[derive(Clone, Copy)]
struct Capacity {
    runs: u32,
    cells: u32,
    matches: u32,
    /// One owner may use this fraction of each.
    shares: u32,
}

const SHARED: Capacity = Capacity { runs: 4096, cells: 1 << 21, matches: 1 << 16, shares: 3 };

pub struct Kernel {
    pins: Pins,
    capacity: Capacity,
    places: aya::maps::HashMap<MapData, u64, u32>,
    runs: MapData,
    cells: MapData,
    matches: MapData,
    /// By cgroup: each run's place, and what is there.
    enrolled: HashMap<u64, (u32, Run)>,
}

/// What the programs report.
pub struct Reports {
    denials: RingBuf<MapData>,
    diagnostics: Option<Diagnostics>,
}

impl Kernel {
    /// Programs for one run, with room for it to be reloaded.
    pub fn for_one(policy: &Policy) -> Result<(Kernel, Reports)> {
        let tables = &policy.files.automaton;
        let room = |len: usize, spare: u32| 2 * len as u32 + spare;
        let capacity = Capacity {
            runs: 1,
            cells: room(tables.cells.len(), 1 << 16),
            matches: room(tables.matches.len(), 1 << 11),
            shares: 1,
        };
        let name = format!("{}-{}", std::process::id(), jiff::Timestamp::now().as_millisecond());
        let (pins, diagnostics) = load::load(&name, capacity)?;
        Kernel::open(pins, capacity, Some(diagnostics))
    }

    /// The daemon's programs: those that it left attached, or else new ones.
    pub fn shared() -> Result<(Kernel, Reports)> {
        let name = format!("daemon-{}", edition());
        if Pins::exist(&name) {
            let pins = Pins::claim(&name)?;
            if load::MAPS.iter().all(|map| pins.directory.join(map).exists()) {
                return Kernel::open(pins, SHARED, None);
            }
            pins.remove_if_idle();
        }
        check_host()?;
        let (pins, diagnostics) = load::load(&name, SHARED)?;
        Kernel::open(pins, SHARED, Some(diagnostics))
    }

    fn open(
        pins: Pins,
        capacity: Capacity,
        diagnostics: Option<Diagnostics>,
    ) -> Result<(Kernel, Reports)> {
        let [places, runs, cells, matches, denials] =
            load::MAPS.map(|name| MapData::from_pin(pins.directory.join(name)));
        let mut kernel = Kernel {
            places: Map::HashMap(places?).try_into()?,
            runs: runs?,
            cells: cells?,
            matches: matches?,
            enrolled: HashMap::new(),
            pins,
            capacity,
        };
        for entry in kernel.places.iter() {
            let (cgroup, place) = entry?;
            kernel.enrolled.insert(cgroup, (place, kernel.read(place)?));
        }
        Ok((kernel, Reports { denials: Map::RingBuf(denials?).try_into()?, diagnostics }))
    }

    /// Starts confining `cgroup`, all but its process `broker`. `tables` may be anybody's.
    pub fn enrol(
        &mut self,
        cgroup: &Cgroup,
        broker: u32,
        owner: u32,
        tables: &Tables,
    ) -> Result<()> {
        let (id, namespace) = (cgroup.id()?, fs::metadata(format!("/proc/{broker}/ns/pid"))?);
        ensure!(!self.enrolled.contains_key(&id), "the run is enrolled already");
        let taken = self.enrolled.values().map(|(place, _)| [place + 1, place + 2]);
        let [after, _] = space::find(taken, 1, self.capacity.runs + 1).context("too many runs")?;
        let mut run = Run {
            cgroup: id,
            pid_namespace_device: namespace.dev(),
            pid_namespace_inode: namespace.ino(),
            broker,
            owner,
            generation: tables.generation,
            ..Run::zeroed()
        };
        run.rules[tables.generation as usize & 1] = self.place(tables, owner)?;
        let place = after - 1;
        table::write(&self.runs, place as usize * size_of::<Run>(), cast_slice(&[run]))?;
        self.pins.hold(cgroup)?;
        self.places.insert(&id, &place, 0)?;
        self.enrolled.insert(id, (place, run));
        Ok(())
    }

    /// Puts new tables in force in one step. Those before stay, for decisions that are under way.
    pub fn reload(&mut self, cgroup: u64, tables: &Tables) -> Result<()> {
        let (place, mut run) = *self.enrolled.get(&cgroup).context("the run is not enrolled")?;
        if tables.generation == run.generation {
            return Ok(());
        }
        ensure!(tables.generation == run.generation.wrapping_add(1), "a reload was skipped");
        let half = tables.generation as usize & 1;
        run.rules[half] = Rules::zeroed();
        self.enrolled.insert(cgroup, (place, run));
        (run.rules[half], run.generation) = (self.place(tables, run.owner)?, tables.generation);
        let at = place as usize * size_of::<Run>();
        let rules = at + offset_of!(Run, rules) + half * size_of::<Rules>();
        table::write(&self.runs, rules, cast_slice(&[run.rules[half]]))?;
        table::write(&self.runs, at + offset_of!(Run, generation), &[run.generation])?;
        self.enrolled.insert(cgroup, (place, run));
        Ok(())
    }

    /// How many reports the run has given rise to, if these programs confine it.
    pub fn reports(&self, cgroup: u64) -> Option<u64> {
        self.read(self.enrolled.get(&cgroup)?.0).ok().map(|run| run.reports)
    }

    pub fn enrolled(&self) -> Vec<u64> {
        self.enrolled.keys().copied().collect()
    }

    /// Only for a cgroup that has been removed.
    pub fn release(&mut self, cgroup: u64) {
        if self.enrolled.remove(&cgroup).is_some() {
            _ = self.places.remove(&cgroup);
            self.pins.let_go(cgroup);
        }
    }

    /// Detaches the programs, unless some process is still confined.
    pub fn unload(&self) {
        self.pins.remove_if_idle();
    }

    fn read(&self, place: u32) -> Result<Run> {
        let mut run = [Run::zeroed()];
        table::read(&self.runs, place as usize * size_of::<Run>(), cast_slice_mut(&mut run))?;
        Ok(run[0])
    }

    fn extents(&self, owner: Option<u32>) -> Vec<Extent> {
        let runs = self.enrolled.values().filter(|(_, run)| owner.is_none_or(|it| it == run.owner));
        runs.flat_map(|(_, run)| run.rules).flat_map(|rules| rules.extents).collect()
    }

    /// Writes the lanes that no run has yet.
    fn place(&self, tables: &Tables, owner: u32) -> Result<Rules> {
        ensure!(
            tables.edition == edition(),
            "the daemon is of another version; restart it, and the run"
        );
        let Capacity { cells, matches, shares, .. } = self.capacity;
        let (mut taken, mut owned) = (self.extents(None), self.extents(Some(owner)));
        let (audit, judges_names) = (tables.audit.into(), tables.judges_names.into());
        let mut rules = Rules { audit, judges_names, ..Rules::zeroed() };
        for (number, Bytes(bytes)) in tables.lanes.iter().enumerate() {
            let digest = Sha256::digest(bytes).into();
            let lane = Lane::decode(&bytes[..], bytes.len() as u64).filter(Lane::is_sound);
            let mut lane = lane.context("the tables are malformed")?;
            let known = taken.iter().find(|it| it.digest == digest).copied();
            let extent = known.or_else(|| {
                Some(Extent {
                    digest,
                    cells: space::find(
                        taken.iter().map(|it| it.cells),
                        lane.cells.len() + MARGIN,
                        cells,
                    )?,
                    matches: space::find(
                        taken.iter().map(|it| it.matches),
                        lane.matches.len(),
                        matches,
                    )?,
                })
            });
            let extent = extent.context("there is no room left for the policy in the eBPF maps")?;
            taken.push(extent);
            owned.push(extent);
            let used = space::used(owned.clone());
            let is_fair = used[0] <= cells / shares && used[1] <= matches / shares;
            ensure!(is_fair, "this user's policies have used up their share of the eBPF maps");

            lane.shift(extent.cells[0], extent.matches[0]);
            (rules.start[number], rules.extents[number]) = (lane.start, extent);
            if known.is_none() {
                lane.cells.extend([Cell::VACANT; MARGIN]);
                let [cells, matches] = [extent.cells[0], extent.matches[0]].map(|it| it as usize);
                table::write(&self.cells, cells * size_of::<Cell>(), cast_slice(&lane.cells))?;
                table::write(
                    &self.matches,
                    matches * size_of::<Matches>(),
                    cast_slice(&lane.matches),
                )?;
            }
        }
        Ok(rules)
    }
}

impl Reports {
    /// The next denial and its target, if one is waiting.
    pub fn pop(&mut self) -> Option<(Denial, Vec<u8>)> {
        self.diagnostics.iter_mut().for_each(EbpfLogger::flush);
        let record = self.denials.next()?;
        let (head, target) = record.split_at_checked(size_of::<Denial>())?;
        Some((bytemuck::pod_read_unaligned(head), target.to_vec()))
    }
}

/// Readable when a denial is waiting.
impl AsFd for Reports {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.denials.as_fd()
    }
}
