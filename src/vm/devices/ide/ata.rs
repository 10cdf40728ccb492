//! The commands of a disk.

use super::drive::{ABORTED, COUNT, Data, Drive, HIGH, LOW, MIDDLE, Mode, NOT_FOUND, Reply};
use crate::vm::devices::storage::SECTOR;

const HEADS: u64 = 16;
const SECTORS_PER_TRACK: u64 = 63;
const MAX_MULTIPLE: u8 = 16;

/// `select` is the register that chooses the drive, which has part of the address too.
pub(super) fn execute(drive: &mut Drive, command: u8, select: u8) -> Reply {
    let multiple = Mode::Pio(usize::from(drive.multiple) * SECTOR as usize);
    let mode = match command {
        0x20 | 0x21 | 0x24 | 0x30 | 0x31 | 0x34 => Mode::Pio(SECTOR as usize),
        0xc4 | 0x29 | 0xc5 | 0x39 => multiple,
        0xc8 | 0xc9 | 0x25 | 0xca | 0xcb | 0x35 => Mode::Dma,
        _ => return control(drive, command),
    };
    let has_48_bits = matches!(command, 0x24 | 0x25 | 0x29 | 0x34 | 0x35 | 0x39);
    let (first, count) = sectors(drive, select, has_48_bits).ok_or(NOT_FOUND)?;
    let range = first * SECTOR..(first + count) * SECTOR;
    if range.end > drive.storage.size() {
        return Err(NOT_FOUND);
    }
    let is_write = matches!(command, 0x30..=0x39 | 0xc5 | 0xca | 0xcb);
    Ok(Some((if is_write { Data::Write(range) } else { Data::Read(range) }, mode)))
}

/// The first sector that the registers name, and how many.
fn sectors(drive: &Drive, select: u8, has_48_bits: bool) -> Option<(u64, u64)> {
    const USES_LBA: u8 = 0x40;
    let number = |shift: u32| {
        [HIGH, MIDDLE, LOW].iter().fold(0, |all, it| all << 8 | u64::from(drive.registers[*it] >> shift & 0xff))
    };
    let (low, head) = (number(0), u64::from(select & 15));
    // A count of 0 stands for the largest.
    if has_48_bits {
        return Some((number(8) << 24 | low, u64::from(drive.registers[COUNT].wrapping_sub(1)) + 1));
    }
    let first = match select & USES_LBA {
        0 => ((low >> 8) * HEADS + head) * SECTORS_PER_TRACK + (low & 0xff).checked_sub(1)?,
        _ => head << 24 | low,
    };
    Some((first, u64::from(drive.byte(COUNT).wrapping_sub(1)) + 1))
}

fn control(drive: &mut Drive, command: u8) -> Reply {
    match command {
        0xec => return identify(drive),
        0xc6 if (1..=MAX_MULTIPLE).contains(&drive.byte(COUNT)) => drive.multiple = drive.byte(COUNT),
        0xe7 | 0xea => drive.storage.flush().map_err(|_| ABORTED)?,
        // The power mode is "active".
        0xe5 => drive.registers[COUNT] = 0xff,
        // Recalibrating, verifying, seeking, geometry, power and features change nothing.
        0x10 | 0x40..=0x42 | 0x70 | 0x91 | 0xe0..=0xe3 | 0xef => {}
        _ => return Err(ABORTED),
    }
    Ok(None)
}

fn identify(drive: &Drive) -> Reply {
    // Both kinds of flush, and 48-bit addresses.
    const FEATURES: u16 = 0x7400;
    let sectors = drive.storage.size() / SECTOR;
    let cylinders = (sectors / (HEADS * SECTORS_PER_TRACK)).clamp(2, 16_383);
    let mut words = vec![(0, 0x40), (47, 0x8000 | u16::from(MAX_MULTIPLE)), (59, 0x100 | u16::from(drive.multiple))];
    words.extend([(83, FEATURES), (84, 0x4000), (86, FEATURES), (87, 0x4000)]);
    for (numbers, value) in [([1, 54], cylinders), ([3, 55], HEADS), ([6, 56], SECTORS_PER_TRACK)] {
        words.extend(numbers.map(|number| (number, value as u16)));
    }
    let by_geometry = cylinders * HEADS * SECTORS_PER_TRACK;
    for (numbers, value) in [(57..59, by_geometry), (60..62, sectors.min((1 << 28) - 1)), (100..104, sectors)] {
        words.extend(numbers.zip((0..4).map(|index| (value >> (16 * index)) as u16)));
    }
    drive.identify("GUESTFLOW DISK", &words)
}
