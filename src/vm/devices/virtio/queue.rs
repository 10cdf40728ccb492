//! A split virtqueue. All of it lies in the guest's memory, so none of it is trusted.

use std::ops::Range;
use std::sync::atomic::{Ordering::SeqCst, fence};

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::bytes::little_endian;
use crate::x86::Memory;

pub(super) const MAX_SIZE: u16 = 128;

const HAS_NEXT: u64 = 1;
const IS_WRITABLE: u64 = 2;
const DESCRIPTOR_SIZE: usize = 16;
/// In both rings: after the flags comes the index, then the entries.
const INDEX: u64 = 2;
const ENTRIES: u64 = 4;

/// The guest has broken the queue's rules.
#[derive(Debug)]
pub(super) struct Broken;

pub(super) struct Queue {
    pub is_ready: bool,
    pub size: u32,
    /// The descriptors, the ring of available chains, and the ring of used ones.
    pub parts: [PhysAddr; 3],
    taken: u16,
    used: u16,
}

/// One request: what the device may read, and what it may write.
#[derive(Default)]
pub(in crate::vm) struct Chain {
    head: u16,
    pub readable: Buffers,
    pub writable: Buffers,
}

/// Stretches of memory, by start and length, that count as one.
#[derive(Default)]
pub(in crate::vm) struct Buffers(Vec<(PhysAddr, usize)>);

impl Buffers {
    pub fn len(&self) -> usize {
        self.0.iter().map(|(_, length)| length).sum()
    }

    /// Calls `access` for each piece, within one page, of the `length` bytes from `start`, until it fails.
    fn each_piece(&self, start: usize, length: usize, mut access: impl FnMut(PhysAddr, Range<usize>) -> bool) -> bool {
        let (mut skip, mut done) = (start, 0);
        for &(base, size) in &self.0 {
            let mut offset = skip.min(size);
            skip -= offset;
            while offset < size && done < length {
                let addr = base + offset as u64;
                let piece = (size - offset).min(length - done).min((PAGE_SIZE - addr.page_offset()) as usize);
                if !access(addr, done..done + piece) {
                    return false;
                }
                (offset, done) = (offset + piece, done + piece);
            }
        }
        done == length
    }

    pub fn read(&self, start: usize, bytes: &mut [u8], memory: &impl Memory) -> bool {
        self.each_piece(start, bytes.len(), |addr, piece| memory.read(addr, &mut bytes[piece]))
    }

    pub fn write(&self, start: usize, bytes: &[u8], store: impl Fn(PhysAddr, &[u8]) -> bool) -> bool {
        self.each_piece(start, bytes.len(), |addr, piece| store(addr, &bytes[piece]))
    }
}

fn read<const N: usize>(memory: &impl Memory, addr: PhysAddr) -> Result<[u8; N], Broken> {
    let mut bytes = [0; N];
    Buffers(vec![(addr, N)]).read(0, &mut bytes, memory).then_some(bytes).ok_or(Broken)
}

fn write(memory: &impl Memory, addr: PhysAddr, bytes: &[u8]) -> Result<(), Broken> {
    let store = |addr, piece: &[u8]| memory.write(addr, piece);
    Buffers(vec![(addr, bytes.len())]).write(0, bytes, store).then_some(()).ok_or(Broken)
}

impl Queue {
    pub fn new() -> Self {
        Self { is_ready: false, size: MAX_SIZE.into(), parts: Default::default(), taken: 0, used: 0 }
    }

    /// With its parts one after another from `start`, which is 0 to switch it off.
    pub fn legacy(start: PhysAddr) -> Self {
        let available = start + u64::from(MAX_SIZE) * DESCRIPTOR_SIZE as u64;
        let used = PhysAddr((available + ENTRIES + 2 * u64::from(MAX_SIZE) + 2).0.next_multiple_of(PAGE_SIZE));
        Self { is_ready: start.0 != 0, parts: [start, available, used], ..Self::new() }
    }

    fn size(&self) -> Result<u16, Broken> {
        u16::try_from(self.size).ok().filter(|size| size.is_power_of_two() && *size <= MAX_SIZE).ok_or(Broken)
    }

    /// The next request, if one waits.
    pub fn take(&mut self, memory: &impl Memory) -> Result<Option<Chain>, Broken> {
        let (size, [descriptors, available, _]) = (self.size()?, self.parts);
        match u16::from_le_bytes(read(memory, available + INDEX)?).wrapping_sub(self.taken) {
            0 => return Ok(None),
            waiting if waiting > size => return Err(Broken),
            // The guest wrote the entry before the index.
            _ => fence(SeqCst),
        }
        let head = u16::from_le_bytes(read(memory, available + ENTRIES + 2 * u64::from(self.taken % size))?);
        self.taken = self.taken.wrapping_add(1);
        let (mut chain, mut index) = (Chain { head, ..Chain::default() }, u64::from(head));
        // A longer chain has a loop.
        for _ in 0..size {
            if index >= size.into() {
                break;
            }
            let descriptor = read::<DESCRIPTOR_SIZE>(memory, descriptors + index * DESCRIPTOR_SIZE as u64)?;
            let [addr, length, flags, next] =
                [0..8, 8..12, 12..14, 14..16].map(|field| little_endian(&descriptor[field]));
            let buffers = if flags & IS_WRITABLE == 0 { &mut chain.readable } else { &mut chain.writable };
            buffers.0.push((PhysAddr(addr), length as usize));
            if flags & HAS_NEXT == 0 {
                return Ok(Some(chain));
            }
            index = next;
        }
        Err(Broken)
    }

    /// Tells the guest that `chain` is done, with `written` bytes in it.
    pub fn give_back(&mut self, chain: &Chain, written: u32, memory: &impl Memory) -> Result<(), Broken> {
        let (slot, [.., used]) = (u64::from(self.used % self.size()?), self.parts);
        write(memory, used + ENTRIES + 8 * slot, [chain.head.into(), written].map(u32::to_le_bytes).as_flattened())?;
        self.used = self.used.wrapping_add(1);
        // The guest reads the entry once it sees the index.
        fence(SeqCst);
        write(memory, used + INDEX, &self.used.to_le_bytes())
    }
}
