//! Following calls from their enters to their returns, to find each one's self time.

use std::collections::BTreeMap;

use crate::recording::{Catalog, Phase, Row, Site};

/// Past this many open calls the oldest is forgotten, since a guest can leave any number open.
pub(super) const MAX_OPEN: usize = 1 << 18;

/// The open calls by id, each with a label that its reader gives it.
pub(super) struct Nesting<'a, Label> {
    catalog: &'a Catalog,
    open: BTreeMap<u64, Call<Label>>,
}

#[derive(Clone, Copy)]
struct Call<Label> {
    /// `None` while only its callees have been seen.
    label: Option<Label>,
    /// Each probe on a function records its calls under one id, and the last return ends it.
    enters: u32,
    /// The nearest call around this one that will return, and whose self time leaves this one out.
    payer: Option<u64>,
    never_returns: bool,
    children_ns: u64,
    passes: bool,
}

/// What one record has told about its call.
pub(super) struct Progress<Label> {
    pub label: Label,
    /// It is the call's first record to pass the filter.
    pub is_first_to_pass: bool,
    /// The duration and the self time, if the record ends a call that passes.
    pub times_ns: Option<(u64, u64)>,
}

impl<Label> Call<Label> {
    const UNSEEN: Self =
        Self { label: None, enters: 0, payer: None, never_returns: false, children_ns: 0, passes: false };
}

impl<'a, Label: Copy> Nesting<'a, Label> {
    pub fn new(catalog: &'a Catalog) -> Self {
        Self { catalog, open: BTreeMap::new() }
    }

    /// Takes in any record, since calls that do not pass still surround others and take their time. `None` unless it is
    /// of a call. A new call gets its `label` from that of its parent.
    pub fn take(
        &mut self,
        row: &Row,
        site: &Site,
        passes: bool,
        label: impl FnOnce(Option<Label>) -> Label,
    ) -> Option<Progress<Label>> {
        let id = row.id().filter(|_| matches!(site.phase, Phase::Enter | Phase::Return))?;
        let mut call = self.open.remove(&id).unwrap_or(Call::UNSEEN);
        let label = *call.label.get_or_insert_with(|| {
            let parent = row.parent().and_then(|id| self.open.get(&id)).copied().unwrap_or(Call::UNSEEN);
            call.payer = if parent.never_returns { parent.payer } else { row.parent() };
            call.never_returns = self.catalog.never_returned(row, site);
            label(parent.label)
        });
        let mut progress = Progress { label, is_first_to_pass: passes && !call.passes, times_ns: None };
        call.passes |= passes;
        call.enters = call.enters.saturating_add_signed(if site.phase == Phase::Enter { 1 } else { -1 });
        if call.enters > 0 {
            self.open.insert(id, call);
        } else if let Some(ns) = row.duration_ns() {
            if let Some(payer) = call.payer.map(|id| self.open.entry(id).or_insert(Call::UNSEEN)) {
                payer.children_ns = payer.children_ns.saturating_add(ns);
            }
            progress.times_ns = call.passes.then_some((ns, ns.saturating_sub(call.children_ns)));
        }
        if self.open.len() > MAX_OPEN {
            self.open.pop_first();
        }
        Some(progress)
    }
}
