//! The sites of one probe, from all that its `at` lists.

use crate::config::{Probe, Text, When};
use crate::error::Result;
use crate::symbols::{Meaning, Program, Resolved, Site, Want};

/// `named` are the probe's `at`, without the name of a module or program. `admit` may refuse one for its number of sites.
pub(super) fn of_probe(
    spec: &Probe,
    named: &[Text],
    program: &Program,
    mut admit: impl FnMut(usize, &Text) -> Result<()>,
) -> Result<Resolved> {
    let want = Want { functions: spec.when.covers_functions(), anywhere: spec.arm_at.is_some() };
    let Resolved { mut sites, mut notes } = Resolved::default();
    for at in named {
        let found = program.resolve(at, want, spec.inlined)?;
        admit(found.sites.len(), at)?;
        sites.extend(found.sites);
        notes.extend(found.notes);
    }
    sites.retain(|site| site.meaning != Meaning::Part || spec.when == When::Blocks);
    if matches!(spec.when, When::After | When::Both) && sites.iter().any(|site| site.via.is_some()) {
        sites.iter_mut().for_each(|site| site.via = None);
        let at = &named[0].text;
        notes.push(format!(
            "an instruction of `{at}` also runs for other code; only when = \"before\" can tell those hits apart"
        ));
    }
    sites.sort();
    // Several calls or statements may start at one instruction. Several names for it are one site.
    let stands_alone = |site: &Site| matches!(site.meaning, Meaning::Copy(_) | Meaning::Line(Some(_)));
    sites.dedup_by(|next, kept| {
        (next.addr, next.via) == (kept.addr, kept.via) && (next.meaning == kept.meaning || !stands_alone(next))
    });
    Ok(Resolved { sites, notes })
}

/// Where execution must get before the probe is armed.
pub(super) fn of_arm_at(spec: &Probe, program: &Program) -> Result<Vec<Site>> {
    spec.arm_at.as_ref().map_or(Ok(Vec::new()), |at| Ok(program.resolve(at, Want::default(), None)?.sites))
}
