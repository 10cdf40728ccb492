//! Whether a vCPU runs a given program, and where that lies. A trap in other code would corrupt the guest.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use rustc_hash::FxHashMap;

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::bytes::little_endian;
use crate::image::{KERNEL_MAP, Segment};
use crate::symbols::Program;
use crate::x86::{Cpu, Memory, paging};

/// Outside functions so many bytes may differ, since tools write tables into boot code.
const MAX_DIFFERENCES: usize = 256;

/// Where a program lies. Its addresses are those that it was linked for.
#[derive(Default)]
pub(super) struct Placement {
    /// From its virtual addresses, and from its physical ones if it lies in one piece.
    pub slide: u64,
    pub shift: u64,
    /// Its code, in pieces that each lie on one page of memory.
    pub pieces: Vec<Piece>,
    /// The bytes that differ from the file for no known reason.
    pub differences: BTreeSet<VirtAddr>,
    /// Traps that the guest has copied with the code, and the bytes that belong there.
    pub copied_traps: Vec<(PhysAddr, u8)>,
    /// Some of its code has no memory yet.
    pub is_partly_mapped: bool,
}

pub(super) struct Piece {
    pub code: Range<VirtAddr>,
    pub start: PhysAddr,
    /// Otherwise part of it is still zeros, as when a boot sector has yet to load the rest.
    pub is_whole: bool,
}

pub(super) struct Comparison<'a, M> {
    pub program: &'a Program,
    pub cpu: &'a Cpu,
    pub memory: &'a M,
    /// The byte that may stand in place of any other, in a copy of probed code.
    pub trap: Option<u8>,
}

/// Cuts `range` where pages end once it is moved by `slide`.
fn pieces(range: Range<VirtAddr>, slide: u64) -> impl Iterator<Item = Range<VirtAddr>> {
    let piece = move |start: VirtAddr| {
        let length = (PAGE_SIZE - (start + slide).page_offset()).min(range.end - start);
        (length > 0).then(|| start..start + length)
    };
    std::iter::successors(piece(range.start), move |last| piece(last.end))
}

fn equal_bytes(ours: &[u8], theirs: &[u8]) -> usize {
    if ours == theirs { ours.len() } else { ours.iter().zip(theirs).filter(|(ours, theirs)| ours == theirs).count() }
}

/// Whether the memory at `start` has come to hold something else than the `code` of `program`.
pub(super) fn is_gone(program: &Program, piece: &Piece, memory: &impl Memory) -> bool {
    let expected = program.bytes_in(&piece.code);
    let mut found = vec![0; expected.len()];
    piece.is_whole && memory.read(piece.start, &mut found) && equal_bytes(expected, &found) * 2 < expected.len()
}

impl<M: Memory> Comparison<'_, M> {
    /// The placement under which the vCPU stands at `addr`, or else the first address at which the code differs.
    pub fn place(&self, addr: VirtAddr) -> Result<Placement, VirtAddr> {
        let (program, pc) = (self.program, self.cpu.pc());
        let (linked, running) = program.physical(addr).zip(paging::translate(self.cpu, self.memory, pc)).ok_or(addr)?;
        let shift = running - linked;
        let starts_unmapped = program.image.segments.iter().any(|segment| segment.virt.0 != segment.phys.0);
        let slide = match pc - addr {
            _ if program.is_linux() => self.slide_of_kernel(shift),
            _ if starts_unmapped && pc.0 == running.0 => 0,
            slide => slide,
        };
        let mut placement = Placement { slide, shift, ..Placement::default() };
        for text in program.text() {
            self.compare(text.start..text.start + program.bytes_in(text).len() as u64, &mut placement)?;
        }
        Ok(placement)
    }

    /// KASLR moves the kernel's virtual addresses apart from its physical ones, and by then has adjusted its pointers.
    fn slide_of_kernel(&self, shift: u64) -> u64 {
        const ENOUGH: usize = 4096;
        let words = self.program.image.segments.iter().rev().flat_map(|segment| {
            let words = segment.bytes.as_chunks::<8>().0.iter().enumerate();
            words.map(|(index, word)| (u64::from_le_bytes(*word), segment.phys + 8 * index as u64))
        });
        let mut votes = FxHashMap::<u64, usize>::default();
        let is_pointer = |word: u64| word >= KERNEL_MAP.0 && self.program.is_text(VirtAddr(word));
        for (word, addr) in words.filter(|(word, _)| is_pointer(*word)).take(ENOUGH) {
            let mut found = [0; 8];
            self.memory.read(addr + shift, &mut found);
            *votes.entry(u64::from_le_bytes(found).wrapping_sub(word)).or_default() += 1;
        }
        votes.into_iter().max_by_key(|(_, votes)| *votes).map_or(0, |(slide, _)| slide)
    }

    /// The memory that most resembles `expected`, which was linked at `addr` and lies within one page.
    fn read(&self, addr: VirtAddr, expected: &[u8], placement: &Placement) -> Option<(PhysAddr, Vec<u8>)> {
        let mapped = paging::translate(self.cpu, self.memory, addr + placement.slide);
        // A kernel's code may not be mapped yet. A user program's lies wherever there was room.
        let in_one_piece = self.program.physical(addr).map(|it| it + placement.shift).filter(|_| self.cpu.ring() != 3);
        let read = |start: PhysAddr| {
            let mut found = vec![0; expected.len()];
            self.memory.read(start, &mut found).then_some((start, found))
        };
        let places = [in_one_piece.filter(|it| Some(*it) != mapped), mapped].into_iter().flatten();
        places.filter_map(read).max_by_key(|(_, found)| equal_bytes(expected, found))
    }

    fn compare(&self, text: Range<VirtAddr>, placement: &mut Placement) -> Result<(), VirtAddr> {
        let (expected, mut found, mut starts) = (self.program.bytes_in(&text), Vec::new(), BTreeMap::new());
        for code in pieces(text.clone(), placement.slide) {
            let own = self.program.bytes_in(&code);
            let Some((start, bytes)) = self.read(code.start, own, placement) else {
                placement.is_partly_mapped = true;
                found.extend(own);
                continue;
            };
            starts.insert(code.start, placement.pieces.len());
            found.extend(bytes);
            placement.pieces.push(Piece { code, start, is_whole: true });
        }
        let mut offset = 0;
        while let Some(equal) = expected.iter().zip(&found).skip(offset).position(|(ours, theirs)| ours != theirs) {
            offset += equal;
            if let Some(end) = relocation_around(expected, &found, offset, placement.slide) {
                offset = end;
                continue;
            }
            let addr = text.start + offset as u64;
            let piece = &mut placement.pieces[*starts.range(..=addr).next_back().ok_or(addr)?.1];
            match found[offset] {
                byte if Some(byte) == self.trap => {
                    placement.copied_traps.push((piece.start + (addr - piece.code.start), expected[offset]));
                }
                0 if is_in_zeros(&found, offset) => piece.is_whole = false,
                _ if self.program.sized_function(addr).is_some() => return Err(addr),
                _ if placement.differences.len() >= MAX_DIFFERENCES.min(expected.len() / 3) => {
                    return Err(placement.differences.first().copied().unwrap_or(addr));
                }
                _ => _ = placement.differences.insert(addr),
            }
            offset += 1;
        }
        Ok(())
    }

    /// Gives `segment` the bytes that the loader has relocated, where it has loaded them.
    pub fn fetch(&self, segment: &mut Segment, placement: &Placement) {
        for piece in pieces(segment.virt..segment.virt + segment.bytes.len() as u64, placement.slide) {
            let own = &mut segment.bytes[(piece.start - segment.virt) as usize..][..(piece.end - piece.start) as usize];
            let is_loaded =
                |(_, found): &(_, Vec<u8>)| equal_bytes(own, found) * 4 >= own.len() && found.iter().any(|it| *it != 0);
            if let Some((_, found)) = self.read(piece.start, own, placement).filter(is_loaded) {
                own.copy_from_slice(&found);
            }
        }
    }
}

/// The end of an address around `offset` that differs by `slide`. Linux also has distances to what does not move.
fn relocation_around(expected: &[u8], found: &[u8], offset: usize, slide: u64) -> Option<usize> {
    let fields =
        [8, 4].into_iter().flat_map(|size| (0..size).filter_map(move |back| Some((offset.checked_sub(back)?, size))));
    let is_relocated = |&(start, size): &(usize, usize)| {
        let [ours, theirs] = [expected, found].map(|bytes| bytes.get(start..start + size).map(little_endian));
        let Some(change) = theirs.zip(ours).map(|(theirs, ours)| theirs.wrapping_sub(ours)) else { return false };
        [change, change.wrapping_neg()].into_iter().any(|change| (change ^ slide) << (64 - 8 * size) == 0)
    };
    fields.into_iter().find(is_relocated).map(|(start, size)| start + size)
}

/// Whether `offset` lies in more zeros than an instruction has.
fn is_in_zeros(bytes: &[u8], offset: usize) -> bool {
    const ENOUGH: usize = 16;
    let is_zero = |byte: &&u8| **byte == 0;
    let before = bytes[..offset].iter().rev().take(ENOUGH).take_while(is_zero).count();
    before + bytes[offset..].iter().take(ENOUGH).take_while(is_zero).count() >= ENOUGH
}
