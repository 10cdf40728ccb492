//! The instructions at which the software source stops a vCPU.

use iced_x86::{FlowControl, Mnemonic};
use rustc_hash::FxHashSet;

use crate::addr::VirtAddr;
use crate::pt::branch::{Branch, Exit};
use crate::symbols::CodeRange;
use crate::x86;

/// Each branch in `bytes`, each load of CR3, the last instruction, and wherever other code may enter; in order.
pub(super) fn stops(range: &CodeRange, bytes: &[u8]) -> Vec<VirtAddr> {
    let (mut addr, bytes) =
        (range.addrs.start, &bytes[..bytes.len().min((range.addrs.end - range.addrs.start) as usize)]);
    let valid = x86::sweep(bytes, addr, range.bitness).take_while(|instruction| !instruction.is_invalid());
    let listing = Vec::from_iter(valid.map(|instruction| {
        let branch = Branch::of(&instruction, addr.0);
        (std::mem::replace(&mut addr, VirtAddr(branch.end)), instruction, branch)
    }));
    let jumps = listing.iter().filter(|(.., branch)| matches!(branch.exit, Exit::Jump | Exit::Conditional));
    let targets = FxHashSet::from_iter(jumps.map(|(.., branch)| VirtAddr(branch.target)));

    let (mut stops, mut is_entry, mut is_unreached) = (Vec::new(), true, false);
    for (addr, instruction, branch) in &listing {
        // Nothing here leads to it, so whatever does comes from outside, as an unwinder does.
        let is_padding = matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3);
        is_entry |= is_unreached && !is_padding && !targets.contains(addr);
        if is_entry || !matches!(branch.exit, Exit::Next | Exit::PtWrite) || VirtAddr(branch.end) == range.addrs.end {
            stops.push(*addr);
        }
        is_entry = matches!(branch.exit, Exit::Call | Exit::IndirectCall | Exit::Far | Exit::VmEntry);
        is_unreached = is_unreached && is_padding
            || matches!(branch.exit, Exit::Jump | Exit::IndirectJump | Exit::Return | Exit::FarReturn)
            || instruction.flow_control() == FlowControl::Exception;
    }
    stops
}
