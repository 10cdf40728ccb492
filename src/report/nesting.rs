//! Following calls from their enters to their returns, to find each one's self time.

use super::open_calls::OpenCalls;
use super::times::Times;
use crate::recording::{Entry, Phase, Recording, Site};

/// The open calls by id, each with a label that its reader gives it.
pub(super) struct Nesting<'a, Label> {
    recording: &'a Recording,
    open: OpenCalls<Call<Label>>,
}

#[derive(Clone, Copy)]
struct Call<Label> {
    /// `None` while only its callees have been seen.
    label: Option<Label>,
    /// Each probe on a function records its calls under one id, and the last return ends it. Stopped ones give none.
    enters: u32,
    /// The nearest call around this one that will return, and whose self time leaves this one out.
    returning_parent: Option<u64>,
    never_returns: bool,
    children: Times,
    /// The seq of its first record to pass the filter.
    passing_seq: Option<u64>,
}

/// What one record has told about its call.
pub(super) struct Progress<Label> {
    pub label: Label,
    /// It is the call's first record to pass the filter.
    pub is_first_to_pass: bool,
    pub passing_seq: Option<u64>,
    /// The duration and the self time, if the record ends a call that passes.
    pub times: Option<(Times, Times)>,
}

impl<Label> Call<Label> {
    fn unseen(children: Times) -> Self {
        Self { label: None, enters: 0, returning_parent: None, never_returns: false, children, passing_seq: None }
    }
}

impl<'a, Label: Copy> Nesting<'a, Label> {
    pub fn new(recording: &'a Recording) -> Self {
        Self { recording, open: OpenCalls::default() }
    }

    /// Takes in any record, since calls that do not pass still surround others and take their time. `None` unless it is
    /// of a call. A new call gets its `label` from that of its parent.
    pub fn take(
        &mut self,
        Entry { seq, row, .. }: &Entry,
        site: &Site,
        passes: bool,
        label: impl FnOnce(Option<Label>) -> Label,
    ) -> Option<Progress<Label>> {
        let id = row.id().filter(|_| matches!(site.phase, Phase::Enter | Phase::Return))?;
        let mut call = self.open.remove(id).unwrap_or(Call::unseen(Times::default()));
        let label = *call.label.get_or_insert_with(|| {
            let parent =
                row.parent().and_then(|id| self.open.get(id)).copied().unwrap_or(Call::unseen(Times::default()));
            call.returning_parent = if parent.never_returns { parent.returning_parent } else { row.parent() };
            label(parent.label)
        });
        let is_first_to_pass = passes && call.passing_seq.is_none();
        call.passing_seq = call.passing_seq.or(passes.then_some(*seq));
        let mut progress = Progress { label, is_first_to_pass, passing_seq: call.passing_seq, times: None };
        if site.phase == Phase::Enter {
            // Of several probes, one that sees the return is enough.
            call.never_returns =
                (call.enters == 0 || call.never_returns) && self.recording.catalog.stays_open(row, site);
        }
        call.enters = match site.phase {
            Phase::Enter => call.enters.saturating_add((!self.recording.catalog.tracing_stopped(row, site)).into()),
            _ => call.enters.saturating_sub(1),
        };
        if call.enters > 0 || site.phase == Phase::Enter {
            self.open.insert(id, call, call.never_returns, self.recording);
        } else if let Some(times) = Times::of(row) {
            call.returning_parent.inspect(|returning_parent| self.add_child_time(*returning_parent, times));
            progress.times = call.passing_seq.map(|_| (times, times.without(call.children)));
        }
        Some(progress)
    }

    fn add_child_time(&mut self, returning_parent: u64, times: Times) {
        match self.open.get_mut(returning_parent) {
            Some(call) => call.children.add(times),
            None => self.open.insert(returning_parent, Call::unseen(times), false, self.recording),
        }
    }
}
