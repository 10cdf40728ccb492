//! Counting hits by site, with those of `count_only` probes, which have no records.

use rustc_hash::FxHashMap;

use super::matcher::Matcher;
use crate::recording::{Catalog, SiteId};

/// The counted hits at the sites that pass. A test of time, vCPU or values cannot pass a hit without a record.
pub(super) fn counted(catalog: &Catalog, matcher: &Matcher) -> FxHashMap<SiteId, u64> {
    let passes = |id| catalog.sites.get(id).is_some_and(|site| matcher.includes_site(site) == Some(true));
    let totals = catalog.totals.iter().filter(|(id, totals)| totals.counted > 0 && passes(*id));
    // Leaves room to add the records, whatever the file claims.
    totals.map(|(id, totals)| (*id, totals.counted.min(u64::MAX / 2))).collect()
}
