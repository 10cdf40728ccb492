//! Markers for an x86-64 guest that guestflow traces. Copy this file into the guest as a module; it needs ring 0 or
//! access to port 0x6766. On any other machine the port leads nowhere. SPDX-License-Identifier: MIT OR Apache-2.0

#![allow(dead_code)]

use core::ffi::CStr;

fn marker(operation: u32, text: &CStr, number: u64, size: usize) {
    // SAFETY: the `out` changes no register and no memory; the VMM only reads the text.
    unsafe {
        core::arch::asm!(
            "out dx, eax",
            in("dx") 0x6766u16, in("eax") operation, in("rsi") text.as_ptr(), in("rdi") number, in("rcx") size,
            options(nostack, preserves_flags, readonly),
        );
    }
}

/// Leaves a text in the recording.
pub fn text(text: &CStr) {
    marker(1, text, 0, 0);
}

/// Runs `work` with `name` on this vCPU's records.
pub fn range<T>(name: &CStr, work: impl FnOnce() -> T) -> T {
    marker(2, name, 0, 0);
    let result = work();
    marker(3, c"", 0, 0);
    result
}

/// Runs `work` with `id` on this vCPU's records.
pub fn correlate<T>(id: u64, work: impl FnOnce() -> T) -> T {
    marker(4, c"", id, 0);
    let result = work();
    marker(5, c"", 0, 0);
    result
}

/// Gives generated code a name in samples and stacks.
pub fn name_code(name: &CStr, code: &[u8]) {
    marker(6, name, code.as_ptr() as u64, code.len());
}

/// Takes that name away again.
pub fn forget_code(code: &[u8]) {
    marker(7, c"", code.as_ptr() as u64, 0);
}

/// Write this once, outside any function, to give a kernel with its own page tables jump probes. It sets aside so many KiB,
/// in multiples of 4, for generated code and for the logs of all vCPUs. The manual's page on probes says what it promises.
#[macro_export]
macro_rules! guestflow_jump_space {
    ($stubs_kib:literal, $logs_kib:literal) => {
        $crate::guestflow_jump_space!("guestflow_stubs", ".text.guestflow, \"axR\"", $stubs_kib);
        $crate::guestflow_jump_space!("guestflow_logs", ".data.guestflow, \"awR\"", $logs_kib);
    };
    ($name:literal, $section:literal, $kib:literal) => {
        core::arch::global_asm!(
            concat!(".pushsection ", $section, "\n.balign 4096"),
            concat!(".globl ", $name, "\n.type ", $name, ", @object\n", $name, ":"),
            concat!(".zero ", $kib, " * 1024\n.size ", $name, ", . - ", $name, "\n.popsection"),
        );
    };
}
