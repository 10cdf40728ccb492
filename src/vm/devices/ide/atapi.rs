//! The commands of a CD drive, most of which come as SCSI packets.

use super::drive::{ABORTED, Data, Drive, FEATURES, HIGH, MIDDLE, Mode, Reply};

pub(super) const PACKET_SIZE: usize = 12;
const SECTOR: u64 = 2048;

const ILLEGAL_REQUEST: u8 = 5;
const UNKNOWN_COMMAND: u8 = 0x20;
const OUT_OF_RANGE: u8 = 0x21;

pub(super) fn execute(drive: &mut Drive, command: u8) -> Reply {
    const REMOVABLE_CD: u16 = 0x85c0;
    match command {
        0xa0 => Ok(Some((Data::Packet, Mode::Pio(PACKET_SIZE)))),
        0xa1 => drive.identify("GUESTFLOW CD-ROM", &[(0, REMOVABLE_CD)]),
        0xe0..=0xe3 | 0xe5 | 0xe7 | 0xef => Ok(None),
        // A disk's IDENTIFY and its READ fail with the signature, which tells a guest what this is.
        0xec | 0x20 => {
            drive.reset();
            Err(ABORTED)
        }
        _ => Err(ABORTED),
    }
}

pub(super) fn execute_packet(drive: &mut Drive, packet: &[u8]) -> Reply {
    let limit = usize::from(u16::from_le_bytes([MIDDLE, HIGH].map(|register| drive.byte(register))) & !1);
    let mode =
        if drive.byte(FEATURES) & 1 == 1 { Mode::Dma } else { Mode::Pio(if limit == 0 { 0xfffe } else { limit }) };
    let data = answer(drive, packet);
    drive.sense = data.as_ref().map_or_else(|code| [ILLEGAL_REQUEST, *code], |_| [0; 2]);
    data.map(|data| data.map(|data| (data, mode))).map_err(|_| ILLEGAL_REQUEST << 4)
}

/// Fails with an additional sense code.
fn answer(drive: &Drive, packet: &[u8]) -> Result<Option<Data>, u8> {
    let field = |at: usize, size: usize| packet[at..at + size].iter().fold(0, |all, byte| all << 8 | u64::from(*byte));
    let sectors = drive.storage.size().div_ceil(SECTOR);
    let (mut bytes, room) = match packet[0] {
        // Whether it is ready, starting, locking and seeking.
        0x00 | 0x1b | 0x1e | 0x2b => return Ok(None),
        0x03 => (
            [&[0x70, 0, drive.sense[0], 0, 0, 0, 0, 10, 0, 0, 0, 0, drive.sense[1]], &[0; 5][..]].concat(),
            field(4, 1),
        ),
        0x12 => ([&[5, 0x80, 0, 0x21, 31, 0, 0, 0], &b"GUESTFLWCD-ROM          1   "[..]].concat(), field(4, 1)),
        0x25 => ([sectors.saturating_sub(1) as u32, SECTOR as u32].map(u32::to_be_bytes).concat(), 8),
        0x43 => (table_of_contents(sectors, packet[1] & 2 != 0, packet[2] & 15 == 1), field(7, 2)),
        0x28 | 0xa8 => {
            let (first, count) = (field(2, 4), if packet[0] == 0x28 { field(7, 2) } else { field(6, 4) });
            let data = Data::Read(first * SECTOR..(first + count) * SECTOR);
            return if first + count <= sectors { Ok(Some(data)) } else { Err(OUT_OF_RANGE) };
        }
        _ => return Err(UNKNOWN_COMMAND),
    };
    bytes.truncate(room as usize);
    Ok(Some(Data::Bytes(bytes)))
}

/// One track of data in one session. `as_time` asks for minutes, seconds and frames in place of sectors.
fn table_of_contents(sectors: u64, as_time: bool, is_of_sessions: bool) -> Vec<u8> {
    const LEAD_OUT: u8 = 0xaa;
    let entry = |track: u8, start: u64| {
        let frames = start + 150;
        let time = [0, frames / (75 * 60), frames / 75 % 60, frames % 75].map(|part| part as u8);
        [[0, 0x14, track, 0], if as_time { time } else { (start as u32).to_be_bytes() }].concat()
    };
    let entries = if is_of_sessions { entry(1, 0) } else { [entry(1, 0), entry(LEAD_OUT, sectors)].concat() };
    [vec![0, 2 + entries.len() as u8, 1, 1], entries].concat()
}
