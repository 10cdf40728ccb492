//! Columns of numbers as bytes. They are cut into groups of rows, in which each column has its own width.
//!
//! A group's column is its first number, and then the steps to the others: each a multiple of one unit, in zigzag, and all
//! of one width. Width 0 says that every step is the unit itself, so a constant or a counter takes no room.

use super::codec::{put_number, take_number, unzigzag, zigzag};

/// How many rows a group has, unless it is the last.
pub(crate) const GROUP: usize = 128;

/// One column of a group.
pub(crate) type Numbers = [u64; GROUP];

/// Calls `$function::<WIDTH>`, so that its loop moves a known number of bytes.
macro_rules! with_width {
    ($width:expr, $function:ident $arguments:tt) => {
        match $width {
            1 => $function::<1> $arguments,
            2 => $function::<2> $arguments,
            3 => $function::<3> $arguments,
            4 => $function::<4> $arguments,
            5 => $function::<5> $arguments,
            6 => $function::<6> $arguments,
            7 => $function::<7> $arguments,
            _ => $function::<8> $arguments,
        }
    };
}

/// Rows of equal length on their way into groups.
#[derive(Default)]
pub(super) struct ColumnWriter {
    pub rows: usize,
    /// The rows of the open group, one after another.
    pub numbers: Vec<u64>,
    packed: Vec<u8>,
}

impl ColumnWriter {
    /// The last row is whole in `numbers`.
    #[inline]
    pub fn end_row(&mut self) {
        self.rows += 1;
        if self.rows.is_multiple_of(GROUP) {
            self.pack(GROUP);
        }
    }

    /// About how many bytes it holds.
    pub fn size(&self) -> usize {
        self.packed.len() + size_of_val(&self.numbers[..])
    }

    /// Appends the size of the groups and their bytes, and starts again.
    pub fn finish(&mut self, out: &mut Vec<u8>) {
        if !self.rows.is_multiple_of(GROUP) {
            self.pack(self.rows % GROUP);
        }
        put_number(out, self.packed.len() as u64);
        out.append(&mut self.packed);
        self.rows = 0;
    }

    #[inline(never)]
    fn pack(&mut self, rows: usize) {
        let (columns, mut steps) = (self.numbers.len() / rows, [0; GROUP]);
        let steps = &mut steps[..rows - 1];
        for column in 0..columns {
            let (mut last, later) = (self.numbers[column], self.numbers[columns..].chunks_exact(columns));
            put_number(&mut self.packed, zigzag(last));
            for (step, row) in steps.iter_mut().zip(later) {
                *step = row[column].wrapping_sub(std::mem::replace(&mut last, row[column]));
            }
            pack_steps(steps, &mut self.packed);
        }
        self.numbers.clear();
    }
}

fn pack_steps(steps: &mut [u64], out: &mut Vec<u8>) {
    fn put<const WIDTH: usize>(steps: &[u64], out: &mut Vec<u8>) {
        let start = out.len();
        out.resize(start + WIDTH * steps.len(), 0);
        for (bytes, step) in out[start..].as_chunks_mut::<WIDTH>().0.iter_mut().zip(steps) {
            bytes.copy_from_slice(&step.to_le_bytes()[..WIDTH]);
        }
    }
    let Some(&first) = steps.first() else { return };
    let differences = steps.iter().fold(0, |bits, step| bits | step ^ first);
    if differences == 0 {
        out.push(0);
        return put_number(out, zigzag(first));
    }
    // Pointers share their low zeros.
    let (shift, mut all_bits) = ((differences | first).trailing_zeros(), 0);
    for step in steps.iter_mut() {
        *step = zigzag(*step) >> shift;
        all_bits |= *step;
    }
    let width = all_bits.ilog2() as u8 / 8 + 1;
    out.push(width);
    put_number(out, zigzag(1 << shift));
    with_width!(width, put(steps, out));
}

/// One column of a group, still packed.
#[derive(Clone, Copy)]
pub(super) struct Packed<'a> {
    first: u64,
    width: u8,
    unit: u64,
    steps: &'a [u8],
}

impl<'a> Packed<'a> {
    /// The next column in `input`, of a group with so many `rows`.
    pub fn take(input: &mut &'a [u8], rows: usize) -> Option<Self> {
        let first = unzigzag(take_number(input)?);
        if rows == 1 {
            return Some(Self { first, width: 0, unit: 0, steps: &[] });
        }
        let (width, unit) = (*input.split_off_first().filter(|width| **width <= 8)?, unzigzag(take_number(input)?));
        Some(Self { first, width, unit, steps: input.split_off(..usize::from(width) * (rows - 1))? })
    }

    /// Writes the group's numbers to the start of `out`.
    pub fn unpack(self, out: &mut Numbers) {
        fn take<const WIDTH: usize>(packed: Packed<'_>, out: &mut [u64]) {
            let mut last = packed.first;
            for (number, bytes) in out.iter_mut().zip(packed.steps.as_chunks::<WIDTH>().0) {
                let mut step = [0; 8];
                step[..WIDTH].copy_from_slice(bytes);
                last = last.wrapping_add(unzigzag(u64::from_le_bytes(step)).wrapping_mul(packed.unit));
                *number = last;
            }
        }
        if self.width == 0 {
            (0..).zip(out).for_each(|(row, number)| *number = self.first.wrapping_add(self.unit.wrapping_mul(row)));
        } else {
            out[0] = self.first;
            with_width!(self.width, take(self, &mut out[1..]));
        }
    }
}

/// The number of rows in each group of so many `rows`.
pub(super) fn group_sizes(rows: usize) -> impl Iterator<Item = usize> {
    (0..rows).step_by(GROUP).map(move |start| GROUP.min(rows - start))
}

/// All `rows` of so many `columns`, one after another.
pub(super) fn unpack_rows(mut input: &[u8], rows: usize, columns: usize) -> Option<Vec<u64>> {
    let (mut all, mut numbers) = (vec![0; rows * columns], [0; GROUP]);
    for (size, group) in group_sizes(rows).zip(all.chunks_mut((GROUP * columns).max(1))) {
        for column in 0..columns {
            Packed::take(&mut input, size)?.unpack(&mut numbers);
            group.chunks_exact_mut(columns).zip(numbers).for_each(|(row, number)| row[column] = number);
        }
    }
    Some(all)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::recording::format::codec::take_sized;

    fn packed(numbers: &[u64], columns: usize) -> Vec<u8> {
        let (mut writer, mut bytes) = (ColumnWriter::default(), Vec::new());
        for row in numbers.chunks(columns) {
            writer.numbers.extend(row);
            writer.end_row();
        }
        writer.finish(&mut bytes);
        take_sized(&mut &bytes[..]).unwrap().into()
    }

    #[test]
    fn a_group_has_the_bytes_that_the_format_describes() {
        // A counter from 5, and pointers that go up by 16 and down by 8.
        assert_eq!(packed(&[5, 32, 6, 48, 7, 40], 2), [10, 0, 2, 64, 1, 16, 4, 1]);
    }

    #[test]
    fn any_numbers_come_back() {
        let mut random = fastrand::Rng::with_seed(1);
        for _ in 0..2000 {
            let (rows, columns) = (random.usize(1..2 * GROUP + 3), random.usize(1..4));
            let (base, dropped, shift) = (random.u64(..), random.u32(..=64), random.u32(..64));
            let number = |_| base.wrapping_add(random.u64(..).unbounded_shr(dropped) << shift);
            let numbers = Vec::from_iter((0..rows * columns).map(number));
            assert_eq!(unpack_rows(&packed(&numbers, columns), rows, columns), Some(numbers));
        }
    }
}
