//! The arguments of a tracepoint. Linux computes them only while it is on, so that code is tried out on the side.

use iced_x86::Register;

use super::context::{Arguments, HitContext};
use crate::symbols::Tracepoint;
use crate::x86::shadow::Shadow;
use crate::x86::{self, Cpu, Memory, paging};

const MAX_INSTRUCTIONS: usize = 512;

/// Calls `hit` with the registers at the entry of the tracepoint's callback, which it has none of if that is out of reach.
pub(super) fn with_arguments(tracepoint: &Tracepoint, now: HitContext<'_>, hit: impl FnOnce(HitContext<'_>)) {
    let shadow = Shadow::new(&now.guest.memory);
    let at_entry = run_to_call(tracepoint, now.cpu, &shadow);
    let arguments = at_entry.as_ref().map(|cpu| Arguments::of_trial(cpu, &shadow));
    hit(HitContext { entry: at_entry.as_ref().map(|cpu| &cpu.general), arguments: arguments.as_ref(), ..now });
}

fn run_to_call(tracepoint: &Tracepoint, at_site: &Cpu, shadow: &Shadow<'_, impl Memory>) -> Option<Cpu> {
    let (mut cpu, callbacks) = (Cpu { rip: tracepoint.target.0, ..at_site.clone() }, tracepoint.callbacks?);
    // Any readable memory will do for a list of callbacks.
    shadow.write(paging::translate(&cpu, shadow, callbacks)?, &callbacks.0.to_le_bytes());
    for _ in 0..MAX_INSTRUCTIONS {
        if Some(cpu.pc()) == tracepoint.call {
            cpu.set(Register::RSP, cpu.get(Register::RSP).wrapping_sub(8));
            return Some(cpu);
        }
        shadow.run(x86::fetch(&cpu, shadow).0, &mut cpu)?;
    }
    None
}
