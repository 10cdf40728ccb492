//! Bytes by which a program is recognised wherever a loader has put it.

use memchr::memmem;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::bytes::little_endian;
use crate::symbols::Program;
use crate::x86::Memory;

pub(super) const LONGEST: usize = 32;
/// How far past its place a needle may start.
const REACH: u64 = 256;

pub(super) struct Needle {
    /// Where it was linked, in physical memory.
    pub linked: PhysAddr,
    pub bytes: memmem::Finder<'static>,
}

impl Needle {
    /// The first is at the program's start. Linux's entry point may be the last thing that it unpacks, and so too late
    /// to be noticed, so it has another.
    pub fn all_of(program: &Program) -> Vec<Self> {
        let first = program.text().first().map(|text| text.start).filter(|_| program.is_linux());
        [start(program), first].into_iter().map_while(|addr| Self::near(program, addr?)).collect()
    }

    fn near(program: &Program, addr: VirtAddr) -> Option<Self> {
        let code = program.code(addr);
        let on_page = (PAGE_SIZE - addr.page_offset()).max(LONGEST as u64);
        let code = &code[..code.len().min(on_page.min(REACH) as usize)];
        let image = program.image.describe();
        let may_be_address =
            |word: &[u8]| u64::from((little_endian(word) as u32).wrapping_sub(image.base.0 as u32)) <= image.size;
        let may_be_relocated =
            |offset: usize| code[offset.saturating_sub(7)..code.len().min(offset + 4)].windows(4).any(may_be_address);
        let is_varied = |bytes: &[u8]| bytes.iter().filter(|byte| **byte != bytes[0]).count() * 2 >= bytes.len();
        let choices = || {
            let of_length = |length: usize| (0..(code.len() + 1).saturating_sub(length)).map(move |at| at..at + length);
            [LONGEST, 24, 16, 12].into_iter().flat_map(of_length).filter(|range| is_varied(&code[range.clone()]))
        };
        let chosen = choices().find(|range| !range.clone().any(may_be_relocated)).or_else(|| choices().next())?;
        let linked = program.physical(addr)? + chosen.start as u64;
        Some(Self { linked, bytes: memmem::Finder::new(&code[chosen]).into_owned() })
    }

    pub fn is_at(&self, memory: &impl Memory, addr: PhysAddr) -> bool {
        let (wanted, mut found) = (self.bytes.needle(), [0; LONGEST]);
        memory.read(addr, &mut found[..wanted.len()]) && found.starts_with(wanted)
    }
}

/// The program's entry point, or where it has none, its first code.
pub(super) fn start(program: &Program) -> Option<VirtAddr> {
    Some(program.entry()).filter(|entry| program.is_text(*entry)).or(program.text().first().map(|text| text.start))
}
