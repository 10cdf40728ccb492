//! Model-specific registers: their numbers, and their names in the vendors' and KVM's manuals.

pub(crate) const SYSENTER_EIP: u32 = 0x176;
pub(crate) const TSC_DEADLINE: u32 = 0x6e0;
pub(crate) const STAR: u32 = 0xc000_0081;
pub(crate) const LSTAR: u32 = 0xc000_0082;
pub(crate) const CSTAR: u32 = 0xc000_0083;
pub(crate) const FMASK: u32 = 0xc000_0084;
pub(crate) const FS_BASE: u32 = 0xc000_0100;
pub(crate) const KERNEL_GS_BASE: u32 = 0xc000_0102;

/// The names of registers in a row, by the number of the first.
const NAMES: &[(u32, &str)] = &[
    (0x10, "TSC KVM_WALL_CLOCK KVM_SYSTEM_TIME"),
    (0x17, "PLATFORM_ID"),
    (0x1b, "APIC_BASE"),
    (0x3a, "FEATURE_CONTROL TSC_ADJUST"),
    (0x48, "SPEC_CTRL PRED_CMD"),
    (0x8b, "BIOS_SIGN_ID"),
    (0xce, "PLATFORM_INFO"),
    (0xe7, "MPERF APERF"),
    (0xfe, "MTRRCAP"),
    (0x10a, "ARCH_CAPABILITIES FLUSH_CMD"),
    (0x122, "TSX_CTRL"),
    (0x174, "SYSENTER_CS SYSENTER_ESP SYSENTER_EIP"),
    (0x179, "MCG_CAP MCG_STATUS MCG_CTL"),
    (0x1a0, "MISC_ENABLE"),
    (0x1c4, "XFD XFD_ERR"),
    (0x1d9, "DEBUGCTL"),
    (0x250, "MTRR_FIX64K_00000"),
    (0x258, "MTRR_FIX16K_80000 MTRR_FIX16K_A0000"),
    (0x277, "PAT"),
    (0x2ff, "MTRR_DEF_TYPE"),
    (0x345, "PERF_CAPABILITIES"),
    (0x38d, "FIXED_CTR_CTRL PERF_GLOBAL_STATUS PERF_GLOBAL_CTRL"),
    (TSC_DEADLINE, "TSC_DEADLINE"),
    (0xda0, "XSS"),
    (0x4b56_4d00, "KVM_WALL_CLOCK_NEW KVM_SYSTEM_TIME_NEW KVM_ASYNC_PF_EN KVM_STEAL_TIME KVM_EOI_EN KVM_POLL_CONTROL"),
    (0x4b56_4d06, "KVM_ASYNC_PF_INT KVM_ASYNC_PF_ACK"),
    (0xc000_0080, "EFER STAR LSTAR CSTAR FMASK"),
    (FS_BASE, "FS_BASE GS_BASE KERNEL_GS_BASE TSC_AUX"),
    (0xc001_0010, "SYSCFG"),
    (0xc001_0015, "HWCR"),
    (0xc001_0114, "VM_CR"),
    (0xc001_0117, "VM_HSAVE_PA"),
    (0xc001_1029, "DE_CFG"),
];

pub(crate) fn name(index: u32) -> Option<String> {
    let listed =
        |(first, names): &(u32, &str)| names.split(' ').nth(index.checked_sub(*first)? as usize).map(Into::into);
    match index {
        0x200..0x214 => Some(format!("MTRR_PHYS{}{}", ["BASE", "MASK"][index as usize % 2], (index - 0x200) / 2)),
        0x268..0x270 => Some(format!("MTRR_FIX4K_{:X}", 0xc0000 + (index - 0x268) * 0x8000)),
        0x400..0x480 => {
            Some(format!("MC{}_{}", (index - 0x400) / 4, ["CTL", "STATUS", "ADDR", "MISC"][index as usize % 4]))
        }
        _ => NAMES.iter().rfind(|(first, _)| *first <= index).and_then(listed),
    }
}
