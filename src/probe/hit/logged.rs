//! What a jump probe has kept of a hit.

use crate::addr::{PhysAddr, VirtAddr};
use crate::probe::plan::{Needs, ReadKind};
use crate::recording::Task;
use crate::x86::paging::entry::FRAME;

pub(crate) type Word = [u8; 8];

pub(crate) struct Logged<'a> {
    pub time_ns: u64,
    /// What `needs` lists.
    pub words: &'a [Word],
    pub needs: &'a Needs,
    pub task: Option<&'a Task>,
}

/// The root of the page tables, if `words` have it.
#[inline(always)]
pub(super) fn space(needs: &Needs, words: &[Word]) -> Option<PhysAddr> {
    needs.space.then(|| PhysAddr(u64::from_le_bytes(words[needs.space_word()]) & FRAME)).filter(|root| root.0 != 0)
}

impl Logged<'_> {
    pub fn top_of_stack(&self) -> Option<u64> {
        self.needs.top_of_stack.then(|| u64::from_le_bytes(self.words[self.needs.top_of_stack_word()]))
    }

    /// The word of this `size` that lay at `addr` in the stack, if that was logged.
    pub(super) fn stack_word(&self, addr: VirtAddr, size: usize) -> Option<u64> {
        let [first, count, pairs @ ..] = self.words.get(self.needs.first_stack_word()..)? else { return None };
        let mut frame_pointer = VirtAddr(u64::from_le_bytes(*first));
        for pair in pairs.as_chunks::<2>().0.iter().take(u64::from_le_bytes(*count) as usize) {
            let [saved, return_address] = pair.map(u64::from_le_bytes);
            match addr - frame_pointer {
                0 => return Some(saved),
                offset if offset == size as u64 => return Some(return_address),
                _ => frame_pointer = VirtAddr(saved),
            }
        }
        let mut bytes = [0; 8];
        self.read(addr, &mut bytes[..size]).then(|| u64::from_le_bytes(bytes))
    }

    /// Fills `bytes` with what lay at `addr`. False if that was not logged.
    pub(super) fn read(&self, addr: VirtAddr, bytes: &mut [u8]) -> bool {
        let logged = |word: usize, size: usize| &self.words[word..].as_flattened()[..size];
        let loads = self.needs.placed_loads().map(|(word, load)| (load.addr, logged(word, load.size), false));
        let reads = self.needs.placed_reads().map(|(word, read)| {
            let is_string = matches!(read.kind, ReadKind::String { .. });
            (VirtAddr(u64::from_le_bytes(self.words[word - 1])), logged(word, read.size), is_string)
        });
        // Another vCPU may have written between two reads of the same bytes, so the read that was made for these wins.
        let candidates = loads.chain(reads).filter_map(|(start, all, is_string)| {
            let rest = all.get(usize::try_from(addr - start).ok()?..)?;
            // A string is asked for in pieces, which may go on past its end.
            let is_enough = rest.len() >= bytes.len() || is_string && !rest.is_empty();
            is_enough.then_some((start == addr && all.len() == bytes.len(), rest))
        });
        let Some((_, found)) = candidates.max_by_key(|(is_exact, rest)| (*is_exact, rest.len())) else {
            return bytes.is_empty();
        };
        let (known, past_end) = bytes.split_at_mut(found.len().min(bytes.len()));
        known.copy_from_slice(&found[..known.len()]);
        past_end.fill(0);
        true
    }
}
