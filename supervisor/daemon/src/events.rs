//! What the programs report.

use std::os::fd::{AsRawFd, RawFd};

use agent_run_matcher::event::Denial;
use anyhow::{Context, Result};
use aya::Ebpf;
use aya::maps::{Array, MapData, RingBuf};
use aya_log::EbpfLogger;

pub struct Events {
    denials: RingBuf<MapData>,
    lost: Array<MapData, u64>,
    diagnostics: EbpfLogger<&'static dyn log::Log>,
}

impl Events {
    pub(crate) fn take(ebpf: &mut Ebpf) -> Result<Events> {
        let diagnostics = EbpfLogger::init(ebpf)?;
        let mut take = |name| ebpf.take_map(name).with_context(|| format!("no map {name}"));
        Ok(Events {
            denials: take("DENIALS")?.try_into()?,
            lost: take("LOST")?.try_into()?,
            diagnostics,
        })
    }

    /// The next denial and its target, if one is waiting.
    pub fn pop(&mut self) -> Option<(Denial, Vec<u8>)> {
        self.diagnostics.flush();
        let record = self.denials.next()?;
        let (head, target) = record.split_at_checked(size_of::<Denial>())?;
        Some((bytemuck::pod_read_unaligned(head), target.to_vec()))
    }

    /// How many denials were enforced and could not be reported.
    pub fn lost(&self) -> Result<u64> {
        Ok(self.lost.get(&0, 0)?)
    }
}

/// Readable when a denial is waiting.
impl AsRawFd for Events {
    fn as_raw_fd(&self) -> RawFd {
        self.denials.as_raw_fd()
    }
}
