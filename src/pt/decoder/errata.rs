//! Which CPUs make which mistakes, under the names that Intel's specification updates give them.
//!
//! Three more need no flag. Decoding resumes at any address after an overflow, which covers a FUP that is dropped there
//! (SKD010) and a TIP.PGD that follows one (APL11). Cycles are scaled by the CBR packet and never calibrated, so a CYC
//! that is dropped before a PSB (SKL168) costs nothing.

use crate::recording::branches::Processor;

#[derive(Debug, Clone, Copy)]
pub(super) struct Errata {
    /// BDM64: the branch before a transaction's abort may have a wrong target.
    pub wrong_branch_before_abort: bool,
    /// BDM70: the PSB before a TIP.PGE may have a FUP, as if tracing were on.
    pub early_fup_in_psb: bool,
    /// APL12: an overflow may be followed by a FUP, as if tracing were on.
    pub stray_fup_after_overflow: bool,
    /// SKD007: an OVF may replace the rest of a CYC.
    pub overflow_within_cyc: bool,
    /// SKD022: a VM entry that ends the trace may come with a FUP.
    pub fup_at_vm_entry: bool,
    /// SKL014: a direct branch out of the address filters may give a TIP.PGD with no address.
    pub disable_without_target: bool,
    /// SKZ84: in a guest with a TSC offset, a TMA is wrong and has one byte too many.
    pub bad_tma_in_guest: bool,
}

impl Errata {
    pub fn of(processor: Processor) -> Self {
        let is = |family, models: &[u8]| processor.family == family && models.contains(&processor.model);
        let broadwell = is(6, &[0x3d, 0x47, 0x4f, 0x56]);
        let skylake = is(6, &[0x4e, 0x5e, 0x8e, 0x9e, 0xa5, 0xa6]);
        let ice_lake = is(6, &[0x66, 0x7d, 0x7e, 0x8c, 0x8d, 0xa7, 0xa8]);
        let older_server = is(6, &[0x55, 0x6a, 0x6c]);
        let newer_server = is(6, &[0x8f, 0xad, 0xae, 0xcf]) || is(0x13, &[1]);
        let hybrid =
            is(6, &[0x97, 0x9a, 0xaa, 0xac, 0xb5, 0xb7, 0xba, 0xbd, 0xbf, 0xc5, 0xc6, 0xcc, 0xd5]) || is(0x12, &[1, 3]);
        let since_skylake = skylake || ice_lake || older_server || newer_server || hybrid;
        Self {
            wrong_branch_before_abort: broadwell,
            early_fup_in_psb: broadwell || since_skylake,
            stray_fup_after_overflow: is(6, &[0x5c, 0x5f]),
            overflow_within_cyc: skylake,
            fup_at_vm_entry: since_skylake,
            disable_without_target: skylake || ice_lake || older_server,
            bad_tma_in_guest: older_server || newer_server,
        }
    }
}
