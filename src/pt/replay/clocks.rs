//! How much of each vCPU's time the guest has had, between the marks that the recording keeps of it.

use rustc_hash::FxHashMap;

use crate::pt::BranchTrace;

/// For each vCPU whose overhead is known: times, and the guest's share of each. None for a trace that costs nothing.
pub(super) struct GuestClocks<'t>(FxHashMap<u32, Option<&'t [(u64, u64)]>>);

impl<'t> GuestClocks<'t> {
    pub fn new(trace: &'t BranchTrace<'_>) -> Self {
        let clocks = trace.streams().filter_map(|stream| {
            let marks = trace.recording.catalog.guest_times.get(&stream.vcpu()).map(Vec::as_slice);
            (marks.is_some() || stream.source() != "software").then_some((stream.vcpu(), marks))
        });
        Self(clocks.collect())
    }

    pub fn at(&self, vcpu: u32, time_ns: u64) -> Option<u64> {
        let Some(marks) = self.0.get(&vcpu)? else { return Some(time_ns) };
        let next = marks.partition_point(|(marked_ns, _)| *marked_ns < time_ns);
        let ((from_ns, before), (to_ns, after)) =
            (marks[..next].last().copied().unwrap_or_default(), *marks.get(next)?);
        let share = time_ns.saturating_sub(from_ns) as f64 / to_ns.saturating_sub(from_ns).max(1) as f64;
        Some(before.saturating_add_signed(((after as f64 - before as f64) * share) as i64))
    }
}
