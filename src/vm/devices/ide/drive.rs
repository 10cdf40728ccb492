//! A drive's registers, and what a command can ask to have transferred.

use std::ops::Range;
use std::sync::Arc;

use crate::vm::devices::storage::Storage;

/// The registers that hold a command's arguments, by their offsets.
pub(super) const FEATURES: usize = 1;
pub(super) const COUNT: usize = 2;
pub(super) const LOW: usize = 3;
pub(super) const MIDDLE: usize = 4;
pub(super) const HIGH: usize = 5;

/// Bits of the status.
pub(super) const FAILED: u8 = 1;
pub(super) const WANTS_DATA: u8 = 8;
pub(super) const READY: u8 = 0x50;
/// Bits of the error register.
pub(super) const ABORTED: u8 = 4;
pub(super) const NOT_FOUND: u8 = 0x10;

#[derive(Clone, Copy, PartialEq, Eq)]
pub(in crate::vm) enum Kind {
    Disk,
    Cd,
}

pub(super) struct Drive {
    pub kind: Kind,
    pub storage: Arc<Storage>,
    /// The last byte written to each, and above it the one before.
    pub registers: [u16; 6],
    pub status: u8,
    pub error: u8,
    /// A disk's sectors per block of the "multiple" commands.
    pub multiple: u8,
    /// Why a CD's last command failed: the key, and the additional code.
    pub sense: [u8; 2],
}

pub(super) enum Data {
    Bytes(Vec<u8>),
    /// These bytes of the storage.
    Read(Range<u64>),
    Write(Range<u64>),
    /// The drive waits for a SCSI command.
    Packet,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Mode {
    /// Through the data port, with an interrupt for each block of this size.
    Pio(usize),
    Dma,
}

/// What a command comes to: a transfer, none, or the bits of an error.
pub(super) type Reply = Result<Option<(Data, Mode)>, u8>;

impl Drive {
    pub fn new(kind: Kind, storage: Storage) -> Self {
        let (registers, status, error, sense) = Default::default();
        let mut drive = Self { kind, storage: storage.into(), registers, status, error, multiple: 16, sense };
        drive.reset();
        drive
    }

    /// Leaves the signature by which guests tell the kinds apart.
    pub fn reset(&mut self) {
        const PASSED_TEST: u8 = 1;
        (self.registers, self.status) = match self.kind {
            Kind::Disk => ([0, 0, 1, 1, 0, 0], READY),
            Kind::Cd => ([0, 0, 1, 1, 0x14, 0xeb], 0),
        };
        self.error = PASSED_TEST;
    }

    pub fn byte(&self, register: usize) -> u8 {
        self.registers[register] as u8
    }

    /// The answer to IDENTIFY: what all drives say, and `own` words by their numbers.
    pub fn identify(&self, model: &str, own: &[(usize, u16)]) -> Reply {
        // It has LBA and DMA, with every mode of PIO and of DMA up to UDMA 5, the last selected, on an 80-wire cable.
        const COMMON: [(usize, u16); 7] =
            [(49, 0xb00), (53, 7), (63, 7), (64, 3), (80, 0xf0), (88, 0x203f), (93, 0x6001)];
        let mut words = [0; 256];
        for (range, text) in [(10..20, "1"), (23..27, "1"), (27..47, model)] {
            let padded = format!("{text:40}");
            let pairs = padded.as_bytes().as_chunks().0.iter().map(|pair| u16::from_be_bytes(*pair));
            words[range].iter_mut().zip(pairs).for_each(|(word, pair)| *word = pair);
        }
        COMMON.iter().chain(own).for_each(|(number, value)| words[*number] = *value);
        Ok(Some((Data::Bytes(words.map(u16::to_le_bytes).concat()), Mode::Pio(512))))
    }
}
