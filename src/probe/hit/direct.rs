//! The commonest records need no evaluation: their values are words of a log's entry, as they are or cut short.

use iced_x86::Register as Iced;

use super::logged::Word;
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::expr::{Expr, Int};
use crate::probe::plan::{Captures, Input, Needs, ReadKind};
use crate::recording::{Cells, Detail, PlaceId, Row, SiteId, TableIndex, VcpuRows};
use crate::text;
use crate::value::Value;
use crate::x86::Register;

/// How to make the records of one site on one vCPU.
pub(super) struct DirectRow {
    /// One for each value.
    picks: Vec<Pick>,
    /// The values that are no integers, by their index.
    blocks: Vec<(usize, ReadKind, usize)>,
    /// The words with the addresses that memory was read from.
    pointers: Vec<usize>,
    /// A row with values of the right kinds.
    sample: Row,
    /// Its table for each set of a call's optional details, with the [`Stamped::age`] at which that was found.
    tables: [(u64, TableIndex); 4],
}

/// The bits of a word under `mask`, with the `sign` bit extended unless that is 0.
#[derive(Clone, Copy)]
struct Pick {
    word: usize,
    mask: u64,
    sign: u64,
}

/// The details that all records of a vCPU have between two exits.
#[derive(Default)]
pub(super) struct Stamped {
    details: Vec<Detail>,
    changes: u64,
}

impl Stamped {
    pub fn change(&mut self, details: Vec<Detail>) {
        (self.details, self.changes) = (details, self.changes + 1);
    }

    /// Rises whenever a row may need another table.
    #[inline(always)]
    fn age(&self, rows: &VcpuRows) -> u64 {
        self.changes + rows.blocks_ended()
    }
}

/// The details of a call's entry or return.
#[derive(Clone, Copy)]
pub(super) struct CallDetails {
    pub id: u64,
    pub depth: u32,
    pub caller: (VirtAddr, Option<PlaceId>),
    pub parent: Option<u64>,
}

/// The duration of a call that has returned, and the part of it that stubs took.
#[derive(Clone, Copy)]
pub(super) struct Times {
    pub duration_ns: u64,
    pub overhead_ns: u64,
}

#[inline(always)]
fn for_each_detail(call: Option<&CallDetails>, times: Option<Times>, mut take: impl FnMut(&Detail)) {
    if let Some(call) = call {
        take(&Detail::Id(call.id));
        take(&Detail::Depth(call.depth));
        take(&Detail::Caller(call.caller.0, call.caller.1));
        if let Some(parent) = call.parent {
            take(&Detail::Parent(parent));
        }
    }
    if let Some(times) = times {
        take(&Detail::Overhead(times.overhead_ns));
        take(&Detail::Duration(times.duration_ns));
    }
}

impl DirectRow {
    /// For entries that have what `needs` lists.
    pub fn new(vcpu: u32, site: SiteId, captures: &Captures, needs: &Needs) -> Option<Self> {
        let (mut sample, mut picks, mut blocks) = (Row::new(vcpu, site, VirtAddr(0), None), Vec::new(), Vec::new());
        for capture in &captures.values {
            let expr = Some(&capture.compiled.expr).filter(|_| !capture.is_optional)?;
            let value = if let Some((word, int)) = integer(expr, needs) {
                picks.push(Pick {
                    word,
                    mask: u64::MAX >> (64 - int.bits),
                    sign: u64::from(int.signed) << (int.bits - 1),
                });
                if int.signed { Value::Signed(0) } else { Value::Unsigned(0) }
            } else {
                let (word, read) =
                    needs.word_of(expr).and_then(|(word, read)| Some((word, read.filter(|it| it.size > 0)?)))?;
                blocks.push((picks.len(), read.kind, read.size));
                picks.push(Pick { word, mask: 0, sign: 0 });
                if read.kind == ReadKind::Bytes { Value::Bytes(Vec::new()) } else { "".into() }
            };
            sample.values.push((*capture.field.get()?, value));
        }
        let pointers = needs.placed_reads().map(|(word, _)| word - 1).collect();
        Some(Self { picks, blocks, pointers, sample, tables: Default::default() })
    }

    /// False if a pointer among these `words` is null, so that they need evaluating after all.
    #[inline(always)]
    pub fn suits(&self, words: &[Word]) -> bool {
        self.pointers.iter().all(|word| u64::from_le_bytes(words[*word]) >= PAGE_SIZE)
    }

    /// Adds the record of `words`, which it [suits](Self::suits), at the time that `rows` has reached.
    #[inline(always)]
    pub fn push(
        &mut self,
        rows: &mut VcpuRows,
        words: &[Word],
        call: Option<&CallDetails>,
        times: Option<Times>,
        stamp: &Stamped,
    ) {
        let optional = call.map_or(0, |it| usize::from(it.parent.is_some()) << 1 | usize::from(it.caller.1.is_some()));
        if self.tables[optional].0 != stamp.age(rows) {
            self.tables[optional] = (stamp.age(rows), self.find_table(rows, call.copied(), times, stamp));
        }
        rows.push_cells(
            self.tables[optional].1,
            #[inline(always)]
            |cells| self.fill(words, call, times, stamp, cells),
        );
    }

    /// Adds the records of further `entries`, each with its time, right after one that was no call's. Returns how many.
    #[inline(always)]
    pub fn push_run<'a>(
        &self,
        rows: &mut VcpuRows,
        entries: impl Iterator<Item = (u64, &'a [Word])>,
        stamp: &Stamped,
    ) -> usize {
        let suited = entries.take_while(|(_, words)| self.suits(words));
        rows.push_run(
            self.tables[0].1,
            suited,
            #[inline(always)]
            |words, cells| self.fill(words, None, None, stamp, cells),
        )
    }

    #[inline(always)]
    fn fill(
        &self,
        words: &[Word],
        call: Option<&CallDetails>,
        times: Option<Times>,
        stamp: &Stamped,
        cells: &mut Cells<'_>,
    ) {
        let bits = |it: &Pick| (u64::from_le_bytes(words[it.word]) & it.mask ^ it.sign).wrapping_sub(it.sign);
        cells.numbers(self.picks.iter().map(bits));
        if !self.blocks.is_empty() {
            self.add_blocks(words, cells);
        }
        for_each_detail(
            call,
            times,
            #[inline(always)]
            |detail| cells.detail(detail),
        );
        if !stamp.details.is_empty() {
            stamp.details.iter().for_each(|detail| cells.detail(detail));
        }
    }

    #[inline(never)]
    fn find_table(
        &self,
        rows: &mut VcpuRows,
        call: Option<CallDetails>,
        times: Option<Times>,
        stamp: &Stamped,
    ) -> TableIndex {
        let mut row = self.sample.clone();
        for_each_detail(call.as_ref(), times, |detail| row.details.push(detail.clone()));
        row.details.extend_from_slice(&stamp.details);
        rows.table_for(&row)
    }

    #[inline(never)]
    fn add_blocks(&self, words: &[Word], cells: &mut Cells<'_>) {
        for &(index, kind, size) in &self.blocks {
            let (words, from_end) = (&words[self.picks[index].word..][..size.div_ceil(8)], self.picks.len() - index);
            let bytes = &words.as_flattened()[..size];
            match (kind != ReadKind::Bytes).then(|| plain_length(words)) {
                None => cells.replace(from_end, bytes),
                Some(Some(length)) => cells.replace(from_end, &bytes[..length.min(size)]),
                Some(None) => {
                    let string = bytes.split(|byte| *byte == 0).next().unwrap_or_default();
                    cells.replace(from_end, text::reversible(string).as_bytes());
                }
            }
        }
    }
}

/// The length of the string in `words`, unless it has a byte that may have to be escaped.
fn plain_length(words: &[Word]) -> Option<usize> {
    const ONES: u64 = u64::from_le_bytes([1; 8]);
    // The top bit of the first zero byte, and perhaps of later bytes.
    let zeros = |word: u64| word.wrapping_sub(ONES) & !word & ONES << 7;
    for (index, word) in words.iter().map(|word| u64::from_le_bytes(*word)).enumerate() {
        let (end, unusual) = (zeros(word).trailing_zeros(), word & ONES << 7 | zeros(word ^ (ONES * u64::from(b'\\'))));
        if unusual.trailing_zeros() < end {
            return None;
        } else if end < 64 {
            return Some(8 * index + end as usize / 8);
        }
    }
    Some(size_of_val(words))
}

/// The word that `expr` is, and how much of it counts.
fn integer(expr: &Expr<Input>, needs: &Needs) -> Option<(usize, Int)> {
    match expr {
        Expr::Input(Input::Register(Register::General(register)) | Input::AtEntry(Register::General(register))) => {
            let word = needs.register_word(register.full_register().number());
            (!(Iced::AH..=Iced::BH).contains(register)).then(|| (word, Int::unsigned(register.size() as u64)))
        }
        Expr::Load(size, _) => Some((needs.word_of(expr)?.0, Int::unsigned(*size as u64))),
        Expr::Cast(int, inner) => {
            integer(inner, needs).filter(|(_, of)| int.bits <= of.bits).map(|(word, _)| (word, *int))
        }
        _ => None,
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_string_is_plain_just_if_no_byte_before_its_end_is_unusual() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..20_000 {
            let words =
                [(); 2].map(|()| [(); 8].map(|()| b"\0\x01\\]\x80\xffaaaaaaaaaaaaaaaaaaaa"[random.usize(..26)]));
            let string = words.as_flattened().split(|byte| *byte == 0).next().unwrap();
            assert_eq!(plain_length(&words), (string.is_ascii() && !string.contains(&b'\\')).then_some(string.len()));
        }
    }
}
