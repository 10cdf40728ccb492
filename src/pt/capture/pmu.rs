//! What the kernel says about the CPU's Intel PT, and the configuration that follows from it.

use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::addr::VirtAddr;
use crate::error::{Error, Result, bail};

/// The `intel_pt` event source.
#[derive(Debug, Clone)]
pub(crate) struct Pmu {
    folder: PathBuf,
    /// The `type` of its events.
    pub kind: u32,
    /// How many address filters the CPU has.
    pub filters: usize,
}

impl Pmu {
    /// The PMU in `sysfs`, if it can trace a guest from the host.
    pub fn find(sysfs: &Path) -> Result<Self> {
        let mut pmu = Self { folder: sysfs.join("bus/event_source/devices/intel_pt"), kind: 0, filters: 0 };
        pmu.kind = pmu.number("type", 10).ok_or_else(|| Error::new("this CPU or kernel has no Intel PT"))? as u32;
        pmu.filters = pmu.number("caps/num_address_ranges", 16).unwrap_or(0) as usize;
        if fs::read_to_string(sysfs.join("module/kvm_intel/parameters/pt_mode")).is_ok_and(|mode| mode.trim() != "0") {
            bail!("KVM leaves Intel PT to its guests, unless kvm_intel is loaded with pt_mode=0");
        } else if pmu.filters == 0 {
            bail!("this CPU's Intel PT has no address filters");
        }
        Ok(pmu)
    }

    fn number(&self, file: &str, radix: u32) -> Option<u64> {
        u64::from_str_radix(fs::read_to_string(self.folder.join(file)).ok()?.trim(), radix).ok()
    }

    /// `value` in the bits that `format/NAME` gives, as in `config:24-27`.
    fn field(&self, name: &str, value: u64) -> Result<u64> {
        let format = fs::read_to_string(self.folder.join("format").join(name)).unwrap_or_default();
        let first = format.trim().strip_prefix("config:").and_then(|bits| bits.split('-').next()?.parse().ok());
        first
            .and_then(|first| value.checked_shl(first))
            .ok_or_else(|| Error::new(format!("the kernel's Intel PT has no `{name}`")))
    }

    /// The event's `config`: branches and the TSC, and if the CPU can, `cycles` and a PSB every `sync_every` bytes.
    ///
    /// Returns are not compressed, since the host's calls and the branches that the VMM carries out would upset the
    /// CPU's count of them. MTC stays off, since a guest's TSC offset corrupts it on several servers.
    pub fn config(&self, sync_every: u64, cycles: bool) -> Result<u64> {
        let mut config = self.field("tsc", 1)? | self.field("noretcomp", 1)?;
        if self.number("caps/psb_cyc", 16) == Some(1) {
            let periods = self.number("caps/psb_periods", 16).unwrap_or(0);
            let period = (0..16).rev().find(|period| periods >> period & 1 == 1 && 2048 << period <= sync_every);
            config |= self.field("psb_period", period.unwrap_or(0))? | self.field("cyc", cycles.into())?;
        }
        Ok(config)
    }

    /// The TSC's frequency in bus clocks, or 0.
    pub fn nominal_ratio(&self) -> u8 {
        self.number("max_nonturbo_ratio", 10).unwrap_or(0) as u8
    }
}

/// At most `count` ranges that hold all of `ranges`, which are in order, and as little else as can be.
pub(crate) fn cover(ranges: &[Range<VirtAddr>], count: usize) -> Vec<Range<VirtAddr>> {
    let gap = |index: &usize| ranges[*index].start - ranges[index - 1].end;
    let mut cuts = Vec::from_iter((1..ranges.len()).filter(|index| gap(index) > 0));
    cuts.sort_by_key(|index| std::cmp::Reverse(gap(index)));
    cuts.truncate(count.saturating_sub(1));
    cuts.extend([0, ranges.len()]);
    cuts.sort_unstable();
    cuts.dedup();
    cuts.windows(2).map(|ends| ranges[ends[0]].start..ranges[ends[1] - 1].end).collect()
}

/// The text for `PERF_EVENT_IOC_SET_FILTER`. With no file named, addresses are taken as they are.
pub(super) fn filter_text(ranges: &[Range<VirtAddr>]) -> String {
    Vec::from_iter(ranges.iter().map(|range| format!("filter {}/{:#x}", range.start, range.end - range.start)))
        .join(",")
}
