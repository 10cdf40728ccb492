//! Finding the intact entries in a log that the guest may have written over.
//!
//! An entry's second word is its tag, which tells its kind and so its size. Damage can begin and end between two tags, so
//! an entry counts only if the tags on both sides of it are in order too.

use std::ops::Range;

use crate::probe::hit::Word;

/// Tags count up from here, far from small numbers and from the usual addresses. A stub stores one in 32 bits.
const FIRST_TAG: u64 = 0x5b4d_9e37;

/// The tag of the kind with this number.
pub(super) fn tag(kind: usize) -> u64 {
    FIRST_TAG + kind as u64
}

/// The number of the kind that an entry's `tag` names, which is a huge one if it is damaged.
#[inline(always)]
fn kind(tag: Word) -> usize {
    u64::from_le_bytes(tag).wrapping_sub(FIRST_TAG) as usize
}

pub(super) enum Found {
    /// With the number of its kind, and its words.
    Entry(usize, Range<usize>),
    /// Some entries may be lost here.
    Gap,
}

/// The intact entries of a log, which in an undamaged one are all of its words.
#[derive(Clone, Copy)]
pub(super) struct Intact<'a> {
    pub words: &'a [Word],
    /// The number of words in an entry of each kind.
    sizes: &'a [u16],
    /// Where the next entry starts, and its kind and size if its tag is in order.
    pub at: usize,
    next: Option<(usize, usize)>,
}

impl<'a> Intact<'a> {
    pub fn new(words: &'a [Word], sizes: &'a [u16]) -> Self {
        let log = Self { words, sizes, at: 0, next: None };
        Self { next: log.entry_at(0), ..log }
    }

    #[inline(always)]
    fn entry_at(&self, at: usize) -> Option<(usize, usize)> {
        let kind = kind(*self.words.get(at + 1)?);
        Some((kind, usize::from(*self.sizes.get(kind)?))).filter(|(_, size)| at + size <= self.words.len())
    }

    /// The entries from here on that are of this `kind` and come before another such, if there are any. At most `most`.
    #[inline(always)]
    pub fn run_of(&self, kind: usize, most: usize) -> Option<impl Iterator<Item = &'a [Word]> + use<'a>> {
        let (_, size) = self.next.filter(|(next, _)| *next == kind)?;
        let entries = self.words[self.at..].chunks_exact(size);
        let pairs = entries.clone().zip(self.words[self.at + size..].chunks_exact(size)).take(most);
        Some(pairs.take_while(|(entry, next)| entry[1] == next[1]).map(|(entry, _)| entry))
    }

    /// The same for entries of two `kinds` in turn, as a function's calls make them.
    #[inline(always)]
    pub fn run_of_pairs(
        &self,
        kinds: [usize; 2],
        most: usize,
    ) -> Option<impl Iterator<Item = [&'a [Word]; 2]> + use<'a>> {
        let (_, size) = self.next.filter(|(next, _)| *next == kinds[0])?;
        let (both, second) = (size + usize::from(self.sizes[kinds[1]]), tag(kinds[1]).to_le_bytes());
        let pairs = self.words[self.at..].chunks_exact(both).zip(self.words.get(self.at + both..)?.chunks_exact(both));
        let intact = pairs.take(most).take_while(move |(pair, next)| pair[size + 1] == second && pair[1] == next[1]);
        Some(intact.map(move |(pair, _)| pair.split_at(size).into()))
    }

    /// Steps over so many turns of a run of these `kinds`.
    #[inline(always)]
    pub fn skip_run<const N: usize>(&mut self, kinds: [usize; N], turns: usize) {
        self.at += turns * kinds.iter().map(|kind| usize::from(self.sizes[*kind])).sum::<usize>();
    }

    /// Where the entry starts that ends the log.
    pub fn last_start(&self) -> Option<usize> {
        (0..self.words.len()).rfind(|at| self.entry_at(*at).is_some_and(|(_, size)| at + size == self.words.len()))
    }

    /// Goes on past the first entry after some damage.
    #[cold]
    fn past_damage(self) -> Self {
        let end = (self.at..self.words.len()).find_map(|at| Some(at + self.entry_at(at)?.1));
        let at = end.unwrap_or(self.words.len());
        Self { at, next: self.entry_at(at), ..self }
    }
}

impl Iterator for Intact<'_> {
    type Item = Found;

    #[inline(always)]
    fn next(&mut self) -> Option<Found> {
        if let Some((kind, size)) = self.next {
            self.at += size;
            self.next = self.entry_at(self.at);
            if self.next.is_some() || self.at == self.words.len() {
                return Some(Found::Entry(kind, self.at - size..self.at));
            }
        } else if self.at == self.words.len() {
            return None;
        }
        *self = self.past_damage();
        Some(Found::Gap)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: [u16; 3] = [2, 3, 5];

    /// Where each entry is that is taken for intact, and whether there is a gap.
    fn found(words: &[Word]) -> (Vec<Range<usize>>, bool) {
        let mut log = Intact::new(words, &SIZES);
        let (mut entries, mut has_gap) = (Vec::new(), false);
        while let Some(found) = log.next() {
            let Found::Entry(kind, words) = found else {
                has_gap = true;
                continue;
            };
            let run = log.run_of(kind, 9).map_or(0, Iterator::count);
            entries.extend((0..=run).map(|index| words.start + index * words.len()..words.end + index * words.len()));
            log.skip_run([kind], run);
            let mut start = log.at;
            let pairs = Vec::from_iter(log.run_of_pairs([2, kind], 9).into_iter().flatten());
            entries.extend(pairs.iter().flatten().map(|entry| {
                start += entry.len();
                start - entry.len()..start
            }));
            log.skip_run([2, kind], pairs.len());
        }
        (entries, has_gap)
    }

    #[test]
    fn damage_over_a_tag_costs_its_neighbours_and_invents_nothing() {
        let (mut log, mut entries) = (Vec::new(), Vec::new());
        for kind in [0, 1, 1, 1, 2, 1, 2, 1, 2, 0, 0, 2, 2, 1] {
            let size = usize::from(SIZES[kind]);
            entries.push(log.len()..log.len() + size);
            log.extend([1000, tag(kind), 1, 2, 3].map(u64::to_le_bytes).into_iter().take(size));
        }
        assert_eq!(found(&log), (entries.clone(), false));
        assert_eq!(Intact::new(&log, &SIZES).last_start(), Some(entries[13].start));
        for damage in (0..log.len()).flat_map(|start| (start + 1..=log.len()).map(move |end| start..end)) {
            let hits_tag = |index: usize| entries.get(index).is_some_and(|entry| damage.contains(&(entry.start + 1)));
            let is_spared = |index: &usize| !(index.saturating_sub(1)..=index + 1).any(hits_tag);
            let spared = Vec::from_iter((0..entries.len()).filter(is_spared).map(|index| entries[index].clone()));
            for fill in [0, 0x41, 0xff] {
                let mut log = log.clone();
                log[damage.clone()].fill([fill; 8]);
                assert_eq!(found(&log), (spared.clone(), spared != entries), "{fill:#x} over {damage:?}");
            }
        }
    }
}
