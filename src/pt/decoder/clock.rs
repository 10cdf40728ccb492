//! Time from TSC, MTC and CYC packets.

use crate::pt::packet::Packet;
use crate::recording::branches::Timing;

const TSC_BITS: u32 = 56;

#[derive(Debug, Clone, Copy, Default)]
pub(super) struct Clock {
    /// The TSC at the last TSC or MTC packet, plus the cycles before the last change of frequency.
    base: Option<u64>,
    cycles: u64,
    pub core_ratio: u8,
    crystal: Option<Crystal>,
}

/// The crystal clock since the last TMA packet.
#[derive(Debug, Clone, Copy)]
struct Crystal {
    /// The TSC at its last tick before that packet, and its ticks since.
    origin: u64,
    ticks: u64,
    /// Its value, of which only the low `known_bits` are known.
    value: u64,
    known_bits: u32,
}

impl Clock {
    pub fn tsc(&self, timing: &Timing) -> Option<u64> {
        let scaled = self.cycles.saturating_mul(timing.nominal_ratio.into()).checked_div(self.core_ratio.into());
        Some(self.base?.wrapping_add(scaled.unwrap_or(0)))
    }

    /// Takes in a timing packet, which the CPU made in the guest if `is_guest`.
    pub fn update(&mut self, packet: Packet, timing: &Timing, is_guest: bool) {
        match packet {
            Packet::Tsc(low) => {
                let low = low.wrapping_sub(if is_guest { timing.guest_offset } else { 0 });
                // The nearest value to the reference that has these low bits.
                let distance = (low.wrapping_sub(timing.reference) << (64 - TSC_BITS)) as i64 >> (64 - TSC_BITS);
                let tsc = timing.reference.checked_add_signed(distance).unwrap_or(low % (1 << TSC_BITS));
                (self.base, self.cycles, self.crystal) = (Some(tsc), 0, None);
            }
            Packet::Tma { crystal, fast } => {
                let origin = self.base.map(|tsc| tsc.wrapping_sub(fast.into()));
                self.crystal = origin.map(|origin| Crystal { origin, ticks: 0, value: crystal.into(), known_bits: 16 });
            }
            Packet::Mtc(payload) => {
                let (Some(crystal), (numerator, denominator @ 1..)) = (&mut self.crystal, timing.crystal_ratio) else {
                    return;
                };
                let shift = u32::from(timing.mtc_shift & 0xf);
                let value = u64::from(payload) << shift;
                let ticks = value.wrapping_sub(crystal.value) % (1 << crystal.known_bits.min(shift + 8));
                *crystal =
                    Crystal { ticks: crystal.ticks.wrapping_add(ticks), value, known_bits: shift + 8, ..*crystal };
                let elapsed = crystal.ticks.wrapping_mul(numerator.into()) / u64::from(denominator);
                (self.base, self.cycles) = (Some(crystal.origin.wrapping_add(elapsed)), 0);
            }
            Packet::Cyc(cycles) => self.cycles = self.cycles.saturating_add(cycles),
            Packet::Cbr(ratio) => (self.base, self.cycles, self.core_ratio) = (self.tsc(timing), 0, ratio),
            _ => {}
        }
    }
}
