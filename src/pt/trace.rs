//! The branch trace of a recording.

use std::io::Write;

use super::cursor::Cursor;
use super::decoder::{Decoder, Step};
use super::input::Input;
use super::item::{Block, Instruction};
use super::sideband::{Sideband, SidebandLog, Spaces};
use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::branches::{SidebandEvent, StreamInfo};
use crate::recording::{Change, Recording, Task, Transition};

/// The streams of a recording, with the code that they decode against.
pub struct BranchTrace<'r> {
    pub(crate) recording: &'r Recording,
    pub(crate) spaces: Spaces,
}

/// The packets of one vCPU, or of one CPU or thread of an imported trace.
#[derive(Clone, Copy)]
pub struct Stream<'t> {
    trace: &'t BranchTrace<'t>,
    id: u32,
    info: &'t StreamInfo,
}

/// How many items of each kind a stream has.
#[derive(Debug, Clone, Copy, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Counts {
    /// Instructions.
    pub instructions: u64,
    /// Events.
    pub events: u64,
    /// Errors.
    pub errors: u64,
}

impl Recording {
    /// Whether it has a [branch trace](Self::branch_trace).
    pub fn has_branch_trace(&self) -> bool {
        !self.catalog.branches.streams.is_empty()
    }

    /// Its branch trace. It is an error if it has none.
    pub fn branch_trace(&self) -> Result<BranchTrace<'_>> {
        if !self.has_branch_trace() {
            bail!("{} has no branch trace; `guestflow run --flow GLOB` records one", self.name);
        }
        let branches = &self.catalog.branches;
        let mut log = SidebandLog { sections: branches.sections.clone(), records: branches.sideband.clone() };
        for &Transition { time_ns, vcpu, ref change } in self.timeline() {
            if let Change::Switch { task: Some(Task { pid, tid, .. }), .. } = *change {
                log.push(time_ns, SidebandEvent::Switch { vcpu, pid, tid });
            }
        }
        Ok(BranchTrace { recording: self, spaces: Spaces::new(log) })
    }
}

impl BranchTrace<'_> {
    /// Adds what `source` knows to the recording's own sideband. The file stays as it is.
    pub fn add_sideband(&mut self, source: &mut dyn Sideband) -> Result<()> {
        let mut log = self.spaces.log.clone();
        source.read(&mut log)?;
        self.spaces = Spaces::new(log);
        Ok(())
    }

    /// Its streams.
    pub fn streams(&self) -> impl Iterator<Item = Stream<'_>> {
        self.recording.catalog.branches.streams.iter().map(|(id, info)| Stream { trace: self, id: *id, info })
    }

    /// The stream of `vcpu`.
    pub fn stream(&self, vcpu: u32) -> Option<Stream<'_>> {
        self.streams().find(|stream| stream.vcpu() == vcpu)
    }

    /// The address of `instruction` as `f` or `f+0x12`.
    pub fn symbol(&self, instruction: &Instruction) -> Option<String> {
        self.spaces.mapping(instruction.mapping)?.label(instruction.addr)
    }

    /// The file and line that `instruction` comes from, and the text of that line.
    pub fn source(&self, instruction: &Instruction) -> Option<(&str, u32, Option<&str>)> {
        let line = self.spaces.mapping(instruction.mapping)?.line(instruction.addr)?;
        line.position.as_ref().map(|(file, number)| (file.as_str(), *number, line.source.as_deref()))
    }
}

impl<'t> Stream<'t> {
    /// The vCPU of its items.
    pub fn vcpu(&self) -> u32 {
        self.info.vcpu
    }

    /// What made it: `hardware`, `software`, or the kind of file that it was imported from.
    pub fn source(&self) -> &'t str {
        &self.info.source
    }

    /// How many bytes of packets it has.
    pub fn size(&self) -> u64 {
        let (start, chunks) = self.trace.recording.chunks(self.id);
        chunks.iter().map(|chunk| chunk.end() - chunk.head.offset.max(start)).sum()
    }

    /// How many older bytes `keep` has evicted.
    pub fn evicted(&self) -> u64 {
        self.trace.recording.chunks(self.id).0
    }

    /// Writes its packets, for any other decoder. Nothing marks a gap in them.
    pub fn write_packets(&self, out: &mut dyn Write) -> Result<()> {
        let (start, chunks) = self.trace.recording.chunks(self.id);
        chunks.iter().try_for_each(|chunk| {
            let bytes = self.trace.recording.read_chunk(chunk)?;
            Ok(out.write_all(&bytes[start.saturating_sub(chunk.head.offset) as usize..])?)
        })
    }

    /// A cursor before its first item.
    pub fn cursor(&self) -> Cursor<'t> {
        Cursor::new(self.decoder(), &self.trace.spaces, self.vcpu())
    }

    /// Its instructions alone, a block at a time. This is far faster than a cursor.
    pub fn blocks(&self) -> impl Iterator<Item = Block> + use<'t> {
        let mut decoder = self.decoder();
        std::iter::from_fn(move || {
            loop {
                if let Step::Ran(run, _) = decoder.next()? {
                    let (start, last) = (VirtAddr(run.start), VirtAddr(run.last));
                    return Some(Block { start, last, instructions: run.count });
                }
            }
        })
    }

    /// Decodes all of it to count its items.
    pub fn counts(&self) -> Counts {
        let (mut decoder, mut counts) = (self.decoder(), Counts::default());
        while let Some(step) = decoder.next() {
            match step {
                Step::Ran(run, _) => counts.instructions += u64::from(run.count),
                Step::Event(..) => counts.events += 1,
                Step::Error(..) => counts.errors += 1,
            }
        }
        counts
    }

    pub(crate) fn packets(&self) -> Input<'t> {
        Input::new(self.trace.recording, self.id)
    }

    pub(crate) fn decoder(&self) -> Decoder<'t> {
        Decoder::new(self.trace.recording, self.id, self.info, &self.trace.spaces)
    }
}
