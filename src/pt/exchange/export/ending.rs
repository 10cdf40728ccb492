//! The packets for the end of a run of instructions, in forms that every reader accepts.

use crate::pt::decoder::Run;
use crate::pt::encoder::{Encoder, Position};

/// What a thread does after a run.
#[derive(Clone, Copy)]
pub(super) enum Continuation {
    /// It goes on at this time, at the branch's target or in an interrupt handler.
    Follows(Position, u64),
    /// The run has led out of the traced code.
    Leaves,
    IsSuspended,
}

/// Writes how `run` ended, at `to`.
pub(super) fn encode_end(encoder: &mut Encoder, run: &Run, to: Option<u64>, continuation: Continuation) {
    let Some(here) = encoder.position() else { return };
    let Some(ip) = to else { return encoder.leave(&run.branch, None) };
    // Without the address filters, perf accepts only a TIP.PGD that a FUP or an indirect branch leads to.
    match continuation {
        Continuation::Follows(next, _) if next.ip == ip => return encoder.branch(&run.branch, next),
        _ => encoder.branch(&run.branch, Position { ip, ..here }),
    }
    match continuation {
        Continuation::Follows(handler, time_ns) => encoder.at(time_ns).interrupt(handler),
        Continuation::Leaves => encoder.disable(Some(ip)),
        Continuation::IsSuspended => encoder.disable(None),
    }
}
