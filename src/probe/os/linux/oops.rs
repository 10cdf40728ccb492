//! The `Code:` line of an oops, a warning or a program's crash, in which the kernel prints patches as if they were code.

use super::stopped::Stopped;
use crate::symbols::Program;
use crate::x86::paging;

/// Where `struct pt_regs` has rip.
const SAVED_IP: u64 = 128;
/// The line has this many bytes, of which so many come before the marked one at rip.
const SHOWN: usize = 64;
const BEFORE: usize = 42;

/// At the entry of `show_opcodes`: a note on the bytes that it is about to print and that are not the guest's.
pub(super) fn describe_patches(at: Stopped<'_>, kernel: &Program) -> Option<String> {
    let ip = at.pointer(at.argument(0) + SAVED_IP)?;
    let (start, mut shown) = (ip.back(BEFORE as u64), [0; SHOWN]);
    // The kernel prints all of them or none.
    paging::read(at.cpu, &*at.memory.0.ram, start, &mut shown).ok()?;
    let patches = Some(patches(&shown, &at.bytes(start, SHOWN)).join(", ")).filter(|patches| !patches.is_empty())?;
    let place = kernel.label(ip).unwrap_or_else(|| ip.to_string());
    Some(format!("the kernel's `Code:` line for {place} has guestflow's bytes: {patches}"))
}

/// Each run of bytes in which `shown` differs from `own`.
fn patches(shown: &[u8], own: &[u8]) -> Vec<String> {
    let hex = |bytes: &[u8]| Vec::from_iter(bytes.iter().map(|byte| format!("{byte:02x}"))).join(" ");
    let differing = Vec::from_iter((0..own.len()).filter(|index| shown[*index] != own[*index]));
    let describe = |run: &[usize]| {
        let (range, distance) = (run[0]..run[0] + run.len(), run[0] as isize - BEFORE as isize);
        format!("{} in place of {} at rip{distance:+}", hex(&shown[range.clone()]), hex(&own[range]))
    };
    differing.chunk_by(|one, next| one + 1 == *next).map(describe).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn patches_are_counted_from_the_marked_byte() {
        let (own, mut shown) = ([0x90; SHOWN], [0x90; SHOWN]);
        assert!(patches(&shown, &own).is_empty());
        shown[..2].copy_from_slice(&[0xe9, 0x10]);
        shown[42] = 0xcc;
        assert_eq!(patches(&shown, &own), ["e9 10 in place of 90 90 at rip-42", "cc in place of 90 at rip+0"]);
    }
}
