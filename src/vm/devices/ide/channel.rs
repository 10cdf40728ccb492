//! A channel's ports, and the transfers between its drives and the guest.

use std::sync::{Arc, Mutex};

use super::drive::*;
use super::{ata, atapi};
use crate::addr::PhysAddr;
use crate::bytes::little_endian;
use crate::error::Result;
use crate::sync::lock;
use crate::vm::bus::{Device, Dma, Irq, Response};
use crate::vm::devices::storage::Storage;

const DATA: u64 = 0;
const ERROR: u64 = 1;
const SELECT: u64 = 6;
const COMMAND: u64 = 7;
/// The offsets at which the channel's two other ranges of ports start.
pub(in crate::vm) const CONTROL: u64 = 0x10;
pub(in crate::vm) const BUS_MASTER: u64 = 0x20;

/// Bits of the control register.
const MASKS_INTERRUPTS: u8 = 2;
const RESETS: u8 = 4;
const READS_EARLIER_BYTE: u8 = 0x80;

/// The bus master's command and status, and their bits.
const DMA_COMMAND: usize = 0;
const DMA_STATUS: usize = 2;
const DMA_ACTIVE: u8 = 1;
const DMA_FAILED: u8 = 2;
const DMA_INTERRUPT: u8 = 4;
/// A table of memory regions has at most 64 KiB.
const MAX_REGIONS: u64 = 8192;

/// What a CD drive's count register says about the bytes that it wants to transfer.
const IS_PACKET: u16 = 1;
const IS_FOR_GUEST: u16 = 2;

pub(in crate::vm) struct Channel(Mutex<State>);

struct State {
    drives: [Option<Drive>; 2],
    irq: Irq,
    select: u8,
    control: u8,
    /// Of the selected drive.
    transfer: Option<Transfer>,
    bus_master: [u8; 8],
}

struct Transfer {
    /// What is left after the block.
    data: Data,
    mode: Mode,
    storage: Arc<Storage>,
    is_for_packet: bool,
    block: Vec<u8>,
    /// How much of the block has gone through the data port.
    done: usize,
}

impl Transfer {
    fn is_for_guest(&self) -> bool {
        matches!(self.data, Data::Bytes(_) | Data::Read(_))
    }

    /// Starts the next block, of at most `limit` bytes. It is empty at the end.
    fn next_block(&mut self, limit: usize) -> std::io::Result<()> {
        self.done = 0;
        self.block = match &mut self.data {
            Data::Bytes(bytes) => bytes.drain(..limit.min(bytes.len())).collect(),
            Data::Read(range) | Data::Write(range) => vec![0; (range.end - range.start).min(limit as u64) as usize],
            Data::Packet => vec![0; limit],
        };
        let Data::Read(range) = &mut self.data else { return Ok(()) };
        range.start += self.block.len() as u64;
        self.storage.read(range.start - self.block.len() as u64, &mut self.block)
    }

    /// Keeps the block that the guest has filled.
    fn commit(&mut self) -> std::io::Result<()> {
        let Data::Write(range) = &mut self.data else { return Ok(()) };
        range.start += self.block.len() as u64;
        self.storage.write(range.start - self.block.len() as u64, &self.block)
    }

    /// Goes through the table of memory regions at `table`. False if anything fails, or is left over.
    fn run(&mut self, table: PhysAddr, dma: &Dma<'_>) -> bool {
        const IS_LAST: u8 = 0x80;
        let mut entry = [0; 8];
        for index in 0..MAX_REGIONS {
            if entry[7] & IS_LAST != 0 || !dma.fetch(table + 8 * index, &mut entry) {
                break;
            }
            let start = PhysAddr(little_endian(&entry[..4]));
            let size = usize::from((little_endian(&entry[4..6]) as u16).wrapping_sub(1)) + 1;
            let has_moved = self.next_block(size).is_ok()
                && match self.is_for_guest() {
                    true => dma.deliver(start, &self.block),
                    false => dma.fetch(start, &mut self.block) && self.commit().is_ok(),
                };
            if !has_moved || self.block.len() < size {
                return has_moved;
            }
        }
        self.next_block(1).is_ok() && self.block.is_empty()
    }
}

impl Channel {
    pub fn new(drives: [Option<(Kind, Storage)>; 2], irq: Irq) -> Self {
        let drives = drives.map(|drive| drive.map(|(kind, storage)| Drive::new(kind, storage)));
        Self(Mutex::new(State { drives, irq, select: 0xa0, control: 0, transfer: None, bus_master: [0; 8] }))
    }
}

impl State {
    fn drive(&mut self) -> Option<&mut Drive> {
        self.drives[usize::from(self.select >> 4 & 1)].as_mut()
    }

    fn interrupt(&mut self) {
        if self.control & MASKS_INTERRUPTS == 0 {
            self.bus_master[DMA_STATUS] |= DMA_INTERRUPT;
            self.irq.pulse();
        }
    }

    fn reset(&mut self) {
        self.drives.iter_mut().flatten().for_each(Drive::reset);
        (self.select, self.transfer) = (0xa0, None);
    }

    fn execute(&mut self, command: u8) {
        const DIAGNOSE: u8 = 0x90;
        const RESET_CD: u8 = 0x08;
        let select = self.select;
        self.transfer = None;
        let reply = match self.drive() {
            _ if command == DIAGNOSE => {
                self.reset();
                return self.interrupt();
            }
            Some(drive) if drive.kind == Kind::Disk => ata::execute(drive, command, select),
            Some(drive) if command == RESET_CD => return drive.reset(),
            Some(drive) => atapi::execute(drive, command),
            None => return,
        };
        self.begin(reply, false);
    }

    fn begin(&mut self, reply: Reply, is_for_packet: bool) {
        let (data, mode, drive) = match (reply, self.drive()) {
            (Ok(Some((data, mode))), Some(drive)) => (data, mode, drive),
            (reply, _) => return self.finish(reply.err(), is_for_packet),
        };
        (drive.status, drive.error) = (READY | WANTS_DATA, 0);
        let storage = drive.storage.clone();
        self.transfer = Some(Transfer { data, mode, storage, is_for_packet, block: Vec::new(), done: 0 });
        self.advance();
    }

    /// Ends the command, with the bits of an `error` if it has failed.
    fn finish(&mut self, error: Option<u8>, is_for_packet: bool) {
        self.transfer = None;
        let Some(drive) = self.drive() else { return };
        (drive.status, drive.error) = (READY | if error.is_some() { FAILED } else { 0 }, error.unwrap_or(0));
        if is_for_packet {
            drive.registers[COUNT] = IS_PACKET | IS_FOR_GUEST;
        }
        self.interrupt();
    }

    /// Goes on to the next block for the data port, if the transfer uses that.
    fn advance(&mut self) {
        let Some(transfer) = &mut self.transfer else { return };
        let Mode::Pio(limit) = transfer.mode else { return };
        let (is_first, is_for_guest) = (transfer.block.is_empty(), transfer.is_for_guest());
        let (outcome, is_for_packet) =
            (transfer.commit().and_then(|()| transfer.next_block(limit)), transfer.is_for_packet);
        let (size, wants_packet) = (transfer.block.len() as u16, matches!(transfer.data, Data::Packet));
        let Some(drive) = self.drive() else { return };
        if outcome.is_ok() && size == 0 && is_for_guest && !is_for_packet {
            // Having read the last block, the guest needs no interrupt to know that it is done.
            (drive.status, self.transfer) = (READY, None);
        } else if outcome.is_err() || size == 0 {
            self.finish(outcome.err().map(|_| ABORTED), is_for_packet);
        } else if wants_packet {
            drive.registers[COUNT] = IS_PACKET;
        } else if is_for_packet {
            (drive.registers[COUNT], drive.registers[MIDDLE], drive.registers[HIGH]) =
                (IS_FOR_GUEST, size & 0xff, size >> 8);
            self.interrupt();
        } else if is_for_guest || !is_first {
            self.interrupt();
        }
    }

    /// The part of the block that the next access of `size` bytes to the data port is for, and whether it is the last.
    fn at_port(&mut self, size: usize, is_read: bool) -> Option<(&mut [u8], bool)> {
        let transfer = self.transfer.as_mut().filter(|it| it.mode != Mode::Dma && it.is_for_guest() == is_read)?;
        let (start, length) = (transfer.done, transfer.block.len());
        transfer.done = length.min(start + size.max(2));
        Some((&mut transfer.block[start..transfer.done], transfer.done == length))
    }

    fn read_data(&mut self, bytes: &mut [u8]) -> Response {
        bytes.fill(0);
        let Some((part, is_last)) = self.at_port(bytes.len(), true) else { return Response::Done };
        bytes.iter_mut().zip(part).for_each(|(byte, value)| *byte = *value);
        if is_last {
            self.advance();
        }
        if self.transfer.is_none() { Response::Delivered } else { Response::Done }
    }

    fn write_data(&mut self, bytes: &[u8]) {
        let Some((part, is_last)) = self.at_port(bytes.len(), false) else { return };
        part.iter_mut().zip(bytes).for_each(|(byte, value)| *byte = *value);
        let packet = self.transfer.take_if(|it| is_last && matches!(it.data, Data::Packet));
        match (packet, self.drive()) {
            (Some(packet), Some(drive)) => {
                let reply = atapi::execute_packet(drive, &packet.block);
                self.begin(reply, true);
            }
            _ if is_last => self.advance(),
            _ => {}
        }
    }

    fn read(&mut self, offset: u64) -> u8 {
        let (select, shift) = (self.select, if self.control & READS_EARLIER_BYTE == 0 { 0 } else { 8 });
        match (offset, self.drive()) {
            (BUS_MASTER.., _) => self.bus_master[offset as usize % 8],
            (_, None) => 0,
            (ERROR, Some(drive)) => drive.error,
            (..SELECT, Some(drive)) => (drive.registers[offset as usize] >> shift) as u8,
            (SELECT, _) => select,
            (_, Some(drive)) => drive.status,
        }
    }

    fn write(&mut self, offset: u64, value: u8) {
        match offset {
            ..SELECT => {
                self.control &= !READS_EARLIER_BYTE;
                let registers = self.drives.iter_mut().flatten().map(|drive| &mut drive.registers[offset as usize]);
                registers.for_each(|register| *register = *register << 8 | u16::from(value));
            }
            SELECT => {
                self.transfer.take_if(|_| (self.select ^ value) & 0x10 != 0);
                self.select = value | 0xa0;
            }
            COMMAND => self.execute(value),
            CONTROL if std::mem::replace(&mut self.control, value) & !value & RESETS != 0 => self.reset(),
            BUS_MASTER.. => {
                let (status, index) = (self.bus_master[DMA_STATUS], offset as usize % 8);
                self.bus_master[index] = value;
                self.bus_master[DMA_STATUS] = match index {
                    DMA_COMMAND => status & !DMA_ACTIVE | value & DMA_ACTIVE,
                    DMA_STATUS => value & 0x60 | status & 7 & !(value & (DMA_FAILED | DMA_INTERRUPT)),
                    _ => status,
                };
            }
            _ => {}
        }
    }

    fn is_ready_for_dma(&self) -> bool {
        self.bus_master[DMA_STATUS] & DMA_ACTIVE != 0 && self.transfer.as_ref().is_some_and(|it| it.mode == Mode::Dma)
    }
}

impl Device for Channel {
    fn name(&self) -> &'static str {
        "ide"
    }

    fn read(&self, offset: u64, bytes: &mut [u8]) -> Response {
        let state = &mut *lock(&self.0);
        if offset == DATA {
            return state.read_data(bytes);
        }
        (offset..).zip(bytes).for_each(|(offset, byte)| *byte = state.read(offset));
        Response::Done
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> Response {
        let state = &mut *lock(&self.0);
        match offset {
            DATA => state.write_data(bytes),
            _ => (offset..).zip(bytes).for_each(|(offset, byte)| state.write(offset, *byte)),
        }
        if state.is_ready_for_dma() { Response::StartDma } else { Response::Done }
    }

    fn transfer(&self, dma: &Dma<'_>) -> Result<()> {
        let mut state = lock(&self.0);
        let (is_ready, table) = (state.is_ready_for_dma(), PhysAddr(little_endian(&state.bus_master[4..]) & !3));
        let Some(mut transfer) = state.transfer.take_if(|_| is_ready) else { return Ok(()) };
        drop(state);
        let has_failed = !transfer.run(table, dma);
        let state = &mut *lock(&self.0);
        state.bus_master[DMA_STATUS] =
            state.bus_master[DMA_STATUS] & !DMA_ACTIVE | if has_failed { DMA_FAILED } else { 0 };
        state.finish(has_failed.then_some(ABORTED), transfer.is_for_packet);
        Ok(())
    }
}
