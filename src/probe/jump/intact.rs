//! Finding the intact entries in a log that the guest may have written over.
//!
//! An entry's second word is its tag, which tells its kind and so its size. Damage can begin and end between two tags, so
//! an entry counts only if the tags on both sides of it are in order too.

use std::ops::Range;

pub(super) type Word = [u8; 8];

/// Tags count up from here, far from small numbers and from the usual addresses. A stub stores one in 32 bits.
const FIRST_TAG: u64 = 0x5b4d_9e37;
/// How many entries go to the recorder together.
const LONGEST_RUN: usize = 1024;

/// The tag of the kind with this number.
pub(super) fn tag(kind: usize) -> u64 {
    FIRST_TAG + kind as u64
}

/// Entries of one kind, one after another.
#[derive(Debug, PartialEq, Eq)]
pub(super) struct Run {
    pub kind: usize,
    pub words: Range<usize>,
}

/// Fills `runs` with the intact entries, which in an undamaged log are all of `words`.
///
/// `size_of` gives the words in an entry of a kind, if there is such a kind.
pub(super) fn find_runs(words: &[Word], mut size_of: impl FnMut(usize) -> Option<usize>, runs: &mut Vec<Run>) {
    let mut entry_at = |at: usize| {
        let kind = u32::try_from(u64::from_le_bytes(*words.get(at + 1)?).wrapping_sub(FIRST_TAG)).ok()? as usize;
        size_of(kind).filter(|size| at + size <= words.len()).map(|size| (kind, size))
    };
    runs.clear();
    let (mut at, mut follows_damage) = (0, false);
    while at < words.len() {
        let Some((kind, size)) = entry_at(at) else {
            (at, follows_damage) = (at + 1, true);
            continue;
        };
        let entries = words[at..].chunks_exact(size).take(LONGEST_RUN);
        let end = at + size * entries.take_while(|entry| entry[1] == words[at + 1]).count();
        let precedes_damage = end < words.len() && entry_at(end).is_none();
        let intact = at + size * usize::from(follows_damage)..end - size * usize::from(precedes_damage);
        if !intact.is_empty() {
            runs.push(Run { kind, words: intact });
        }
        (at, follows_damage) = (end, false);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SIZES: [usize; 3] = [2, 3, 5];

    /// Where each entry is that `find_runs` takes for intact.
    fn found(words: &[Word]) -> Vec<Range<usize>> {
        let mut runs = Vec::new();
        find_runs(words, |kind| SIZES.get(kind).copied(), &mut runs);
        let split = |Run { kind, words }| words.step_by(SIZES[kind]).map(move |at| at..at + SIZES[kind]);
        runs.into_iter().flat_map(split).collect()
    }

    #[test]
    fn damage_over_a_tag_costs_its_neighbours_and_invents_nothing() {
        let (mut log, mut entries) = (Vec::new(), Vec::new());
        for kind in [0, 1, 1, 1, 2, 0, 0, 2, 2, 1] {
            entries.push(log.len()..log.len() + SIZES[kind]);
            log.extend([1000, tag(kind), 1, 2, 3].map(u64::to_le_bytes).into_iter().take(SIZES[kind]));
        }
        assert_eq!(found(&log), entries);
        for damage in (0..log.len()).flat_map(|start| (start + 1..=log.len()).map(move |end| start..end)) {
            let hits_tag = |index: usize| entries.get(index).is_some_and(|entry| damage.contains(&(entry.start + 1)));
            let is_spared = |index: &usize| !(index.saturating_sub(1)..=index + 1).any(hits_tag);
            let spared = Vec::from_iter((0..entries.len()).filter(is_spared).map(|index| entries[index].clone()));
            for fill in [0, 0x41, 0xff] {
                let mut log = log.clone();
                log[damage.clone()].fill([fill; 8]);
                assert_eq!(found(&log), spared, "{fill:#x} over {damage:?}");
            }
        }
    }

    #[test]
    fn a_long_run_is_cut_without_loss() {
        assert_eq!(found(&[7, tag(0)].map(u64::to_le_bytes).repeat(3000)).len(), 3000);
    }
}
