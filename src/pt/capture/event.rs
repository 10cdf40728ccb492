//! The system calls.

#![allow(unsafe_code)]

use std::arch::x86_64::{__cpuid, _rdtsc};
use std::ffi::CString;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd};
use std::sync::atomic::Ordering::Relaxed;

use perf_event_open_sys::bindings::{PERF_FLAG_FD_CLOEXEC, perf_event_attr};
use perf_event_open_sys::{ioctls, perf_event_open};
use vm_memory::{FileOffset, MmapRegion};

use super::pmu::{Pmu, filter_text};
use super::ring::{AUX_OFFSET, AUX_SIZE, Drained, Piece, Rings, TIME_SCALE};
use crate::addr::{PAGE_SIZE, VirtAddr};
use crate::error::{Context, Result};
use crate::recording::branches::{Processor, Timing};

const CONTROL_SIZE: usize = PAGE_SIZE as usize;
const RECORDS_SIZE: usize = 64 << 10;

/// A trace of the thread that opened it, in the host and in the guest alike. It starts disabled.
pub(crate) struct PerfEvent {
    file: File,
    /// The control page, then the records.
    head: MmapRegion,
    packets: MmapRegion,
}

fn checked(result: libc::c_int) -> io::Result<libc::c_int> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// Memory that the kernel may write at any time. `T` must be an atomic integer.
fn atomics<T>(region: &MmapRegion) -> &[T] {
    // SAFETY: the region is page-aligned and stays mapped while it is borrowed, and any bits are a valid `T`.
    unsafe { std::slice::from_raw_parts(region.as_ptr().cast(), region.size() / size_of::<T>()) }
}

impl PerfEvent {
    /// `buffer` must be a power of two, and at least a page.
    pub fn open(pmu: &Pmu, config: u64, filters: &[Range<VirtAddr>], buffer: usize) -> Result<Self> {
        let mut attr = perf_event_attr {
            type_: pmu.kind,
            size: size_of::<perf_event_attr>() as u32,
            config,
            ..Default::default()
        };
        attr.set_disabled(1);
        // The kernel tells of packets only at this mark, and when the thread sleeps.
        attr.aux_watermark = (buffer / 4) as u32;
        // SAFETY: `attr` is a whole structure that states its own size.
        let fd = checked(unsafe { perf_event_open(&mut attr, 0, -1, -1, PERF_FLAG_FD_CLOEXEC.into()) })
            .context("perf_event_open failed, which needs CAP_PERFMON or kernel.perf_event_paranoid <= 1")?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let file = unsafe { File::from_raw_fd(fd) };
        if !filters.is_empty() {
            let text = CString::new(filter_text(filters)).unwrap_or_default();
            // SAFETY: the kernel only reads the string, which is terminated.
            checked(unsafe { ioctls::SET_FILTER(fd, text.as_ptr().cast_mut()) })
                .context("the kernel refused Intel PT's address filters")?;
        }
        // A writable mapping makes the kernel wait for its tail, and never overwrite.
        let map = |offset: usize, size| {
            let place = Some(FileOffset::new(file.try_clone()?, offset as u64));
            MmapRegion::build(place, size, libc::PROT_READ | libc::PROT_WRITE, libc::MAP_SHARED)
                .context("cannot map Intel PT's buffer; lower `buffer`, or raise kernel.perf_event_mlock_kb")
        };
        let head = map(0, CONTROL_SIZE + RECORDS_SIZE)?;
        let control: &[std::sync::atomic::AtomicU64] = atomics(&head);
        control[AUX_OFFSET].store(head.size() as u64, Relaxed);
        control[AUX_SIZE].store(buffer as u64, Relaxed);
        Ok(Self { packets: map(head.size(), buffer)?, head, file })
    }

    fn rings(&self) -> Rings<'_> {
        let (control, records) = atomics(&self.head).split_at(CONTROL_SIZE / 8);
        Rings { control, records, packets: atomics(&self.packets) }
    }

    /// Disabling it also flushes the CPU's packets to the ring.
    pub fn switch(&self, is_on: bool) -> Result<()> {
        let request = if is_on { ioctls::ENABLE } else { ioctls::DISABLE };
        // SAFETY: neither request takes a pointer.
        checked(unsafe { request(self.file.as_raw_fd(), 0) }).map(drop).context("cannot switch Intel PT")
    }

    pub fn drain(&self, take: impl FnMut(Piece<'_>) -> Result<()>) -> Result<Drained> {
        self.rings().drain(take)
    }

    /// How to read its time on a clock that stands at `now_ns`. The scale is known once it has been enabled.
    pub fn timing(&self, now_ns: u64) -> Timing {
        // SAFETY: every x86-64 CPU has the instruction.
        let (reference, scale) = (unsafe { _rdtsc() }, self.rings().control[TIME_SCALE].load(Relaxed));
        let timing = Timing { mult: (scale >> 32) as u32, shift: (scale >> 16) as u16, reference, ..Timing::TICKS };
        Timing { zero: now_ns.wrapping_sub(timing.nanoseconds(reference)), ..timing }
    }

    /// The host's CPU, and how many ticks of its TSC make one of its crystal.
    pub fn processor() -> (Processor, (u32, u32)) {
        let (signature, clocks) = (__cpuid(1).eax, __cpuid(0x15));
        let part = |shift: u32, bits: u32| signature >> shift & ((1 << bits) - 1);
        let family = (part(8, 4) + part(20, 8)) as u16;
        let model = (part(16, 4) << 4 | part(4, 4)) as u8;
        (Processor { family, model, stepping: part(0, 4) as u8 }, (clocks.ebx, clocks.eax))
    }
}
