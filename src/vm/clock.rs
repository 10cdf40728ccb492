//! From a guest's TSC to the run's time. The guest is given the host's own TSC, so the two can be compared.
//!
//! They part if the guest sets its TSC, or if the host's is unstable: KVM then takes the time outside the guest off it.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Instant;

use kvm_bindings::{KVM_VCPU_TSC_CTRL, KVM_VCPU_TSC_OFFSET, KVMIO, kvm_device_attr};
use kvm_ioctls::VcpuFd;

pub(crate) struct Clock {
    /// Set while the vCPUs are made, before any of them runs.
    is_shared: AtomicBool,
    origin: (u64, Instant),
}

/// The TSC at a known time.
pub(crate) struct Reading {
    tsc: u64,
    pub ns: u64,
    /// With 32 bits after the point.
    ns_per_tick: u64,
}

/// The TSC and `time`, read together. Of a few tries, the one that was least disturbed counts.
fn pair<T>(time: impl Fn() -> T) -> (u64, T) {
    // SAFETY: every x86-64 CPU has the instruction, and it touches no memory.
    let tsc = || unsafe { std::arch::x86_64::_rdtsc() };
    let attempt = || {
        let (before, time) = (tsc(), time());
        let took = tsc().wrapping_sub(before);
        (took, before.wrapping_add(took / 2), time)
    };
    let (_, tsc, time) = std::cmp::min_by_key(attempt(), attempt(), |(took, ..)| *took);
    (tsc, time)
}

impl Clock {
    pub(super) fn new() -> Self {
        Self { is_shared: false.into(), origin: pair(Instant::now) }
    }

    /// Gives `vcpu` the host's TSC, if KVM can.
    pub(super) fn share(&self, vcpu: &VcpuFd) {
        vmm_sys_util::ioctl_iow_nr!(KVM_SET_DEVICE_ATTR, KVMIO, 0xe1, kvm_device_attr);
        let offset = 0_u64;
        let (attr, addr) = (KVM_VCPU_TSC_OFFSET.into(), (&raw const offset).expose_provenance() as u64);
        let attribute = kvm_device_attr { group: KVM_VCPU_TSC_CTRL, attr, addr, flags: 0 };
        // SAFETY: the request reads the attribute and the eight bytes that it points to, which both outlive the call.
        let status = unsafe { vmm_sys_util::ioctl::ioctl_with_ref(vcpu, KVM_SET_DEVICE_ATTR(), &attribute) };
        self.is_shared.store(status == 0, Relaxed);
    }

    pub fn is_shared(&self) -> bool {
        self.is_shared.load(Relaxed)
    }

    /// How many nanoseconds reading the TSC takes, after a fence or without one.
    pub fn cost_of_reading(is_fenced: bool) -> f64 {
        const READINGS: u32 = 1000;
        let round = |_| {
            let start = Instant::now();
            for _ in 0..READINGS {
                // SAFETY: every x86-64 CPU has both instructions, and they touch no memory.
                std::hint::black_box(unsafe {
                    if is_fenced {
                        std::arch::x86_64::_mm_lfence();
                    }
                    std::arch::x86_64::_rdtsc()
                });
            }
            start.elapsed()
        };
        (0..5).map(round).min().unwrap_or_default().as_nanos() as f64 / f64::from(READINGS)
    }

    /// `now` gives the run's time.
    pub fn read(&self, now: impl Fn() -> u64) -> Reading {
        let (tsc, ns) = pair(now);
        let (later, age) = pair(|| self.origin.1.elapsed());
        let ns_per_tick = (age.as_nanos() << 32) / u128::from(later.wrapping_sub(self.origin.0).max(1));
        Reading { tsc, ns, ns_per_tick: ns_per_tick as u64 }
    }
}

impl Reading {
    /// Whether the TSC can have run from `first` to `last` between `since_ns` and this reading.
    pub fn spans(&self, since_ns: u64, first: u64, last: u64) -> bool {
        last <= self.tsc && since_ns <= self.time_of(first)
    }

    /// The same reading of a TSC that is `offset` ahead.
    pub fn shifted(self, offset: u64) -> Self {
        Self { tsc: self.tsc.wrapping_add(offset), ..self }
    }

    /// The time of `tsc`, which was a moment ago.
    #[inline]
    pub fn time_of(&self, tsc: u64) -> u64 {
        let age = (u128::from(self.tsc.saturating_sub(tsc)) * u128::from(self.ns_per_tick)) >> 32;
        self.ns.saturating_sub(age.try_into().unwrap_or(u64::MAX))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tsc_that_has_parted_from_the_hosts_is_noticed_and_read_by_its_offset() {
        // At 2 GHz, the guest has run from 9 to 10 ms.
        let reading = || Reading { tsc: 50_000_000, ns: 10_000_000, ns_per_tick: 1 << 31 };
        for offset in [0, -1_000_000_i64, 1_000_000] {
            let [first, last] = [48_200_000_u64, 49_800_000].map(|tsc| tsc.wrapping_add_signed(offset));
            assert_eq!(reading().spans(9_000_000, first, last), offset == 0);
            let shifted = reading().shifted(offset as u64);
            assert_eq!([first, last].map(|tsc| shifted.time_of(tsc)), [9_100_000, 9_900_000]);
        }
    }
}
