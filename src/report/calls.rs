//! Calls as an indented tree for each vCPU, or for each task of a guest that has them.

use std::collections::BTreeMap;
use std::io::Write;

use super::Filter;
use super::filter::Matcher;
use super::location::Location;
use super::names::SourceLine;
use super::open_calls::OpenCalls;
use super::owner::Owner;
use super::render::{columns, table};
use super::times::{DOUBT, is_in_doubt, show_net};
use crate::error::{Result, bail};
use crate::recording::{Catalog, Cursor, Entry, Phase, Record, Recording, Selection, Site, Summary, Task};
use crate::{text, units};

/// Deeper levels show their number instead of more indentation.
const MAX_INDENT: u32 = 32;

/// How many enters that fail the filter each tree keeps, in case their returns pass, and how large they may be.
const MAX_HIDDEN: usize = 256;
const MAX_HIDDEN_BYTES: usize = 16 << 10;

/// Tasks take turns, so their trees wait in memory. Past this many bytes they are written in instalments.
const MAX_WAITING: usize = 64 << 20;

/// Which part of the call tree to write. A call is in it if its enter or its return passes the filter.
#[derive(Debug, Clone, Default)]
#[must_use]
pub struct CallTree {
    filter: Filter,
    depth: Option<u32>,
    function: Option<String>,
    is_net: bool,
    width: Option<usize>,
}

impl CallTree {
    /// The calls that pass `filter`.
    pub fn new(filter: Filter) -> Self {
        Self { filter, ..Self::default() }
    }

    /// Keeps only this many levels.
    pub fn depth(self, levels: u32) -> Self {
        Self { depth: Some(levels), ..self }
    }

    /// Keeps only the calls of these functions, and what they call. `glob` may be anything that a probe can be at.
    pub fn function(self, glob: impl Into<String>) -> Self {
        Self { function: Some(glob.into()), ..self }
    }

    /// Shows each duration without guestflow's own cost, and with `?` if that cost leaves it in doubt.
    pub fn net(self) -> Self {
        Self { is_net: true, ..self }
    }

    /// Wraps lines that are longer than this.
    pub(crate) fn within(self, width: Option<usize>) -> Self {
        Self { width, ..self }
    }

    /// Writes the tree as text, and returns how many calls it shows.
    pub fn write(&self, recording: &Recording, out: &mut dyn Write) -> Result<u64> {
        let (catalog, matcher) = (&recording.catalog, Matcher::new(recording, &self.filter)?);
        let roots = self.function.as_deref().map(|text| roots(catalog, text)).transpose()?;
        let vcpus = (0..64).filter(|vcpu| recording.vcpus >> vcpu & 1 == 1).map(|vcpu| 1 << vcpu);
        let passes = if recording.has_tasks() { vec![u64::MAX] } else { vcpus.collect() };
        let mut calls = 0;
        for vcpus in passes {
            let (mut trees, mut waiting, mut last_written) = (BTreeMap::<Owner, Tree>::new(), 0, None);
            let mut cursor = Cursor::pairing(recording, matcher.pairs_calls());
            while let Some((entry, site)) = cursor.next(&CallsOn(vcpus))? {
                let record = Record::new(entry, site, catalog);
                let tree = trees.entry(Owner::of(&record)).or_insert_with(|| Tree {
                    width: self.width,
                    is_net: self.is_net,
                    ..Tree::default()
                });
                let length = tree.text.len();
                tree.task = record.task().cloned();
                // A call without an id has no parent either, and goes within the call that was last seen running.
                let parent = if record.id().is_some() { record.parent() } else { tree.running };
                let outer = parent.and_then(|parent| tree.open.get(parent)).copied().unwrap_or_default();
                let is_inside =
                    outer.is_inside || roots.as_ref().is_none_or(|it| it.contains(entry.row.addr, entry.row.place));
                let level = outer.level + u32::from(outer.is_shown);
                let is_shown =
                    is_inside && self.depth.is_none_or(|depth| level < depth) && matcher.includes_in_call(entry, site);
                let enters = (!record.tracing_stopped()).into();
                let call = Call { level, is_inside, is_shown, enters, is_closed: false };
                if site.phase == Phase::Enter {
                    if !is_shown && entry.row.memory_size() <= MAX_HIDDEN_BYTES {
                        tree.hide(&record);
                    }
                    tree.running = record.id().or(parent);
                    tree.enter(record, call, recording)?
                } else {
                    tree.running = parent;
                    tree.leave(&record, call)?
                }
                waiting += tree.text.len() - length;
                if waiting > MAX_WAITING || tree.task.is_none() && vcpus >> 63 == 0 {
                    waiting = 0;
                    write_trees(&mut trees, &mut last_written, out)?;
                }
            }
            trees.values_mut().try_for_each(Tree::write_pending)?;
            write_trees(&mut trees, &mut last_written, out)?;
            calls += trees.values().map(|tree| tree.calls).sum::<u64>();
            if trees.values().any(|tree| tree.has_doubt) {
                recording.add_caveat(&format!("where a time has a `?`, {DOUBT}"));
            }
        }
        Ok(calls)
    }
}

/// The functions that `text` names, of which one must be traced.
fn roots(catalog: &Catalog, text: &str) -> Result<Location> {
    let entered = catalog.sites.values().filter(|site| site.phase == Phase::Enter).map(|site| (site.addr, site.place));
    // System calls share one site, and each has a place of its own, at address 0.
    let system_calls = catalog.places.iter().filter(|(_, place)| place.addr.0 == 0);
    let traced = entered.chain(system_calls.map(|(id, place)| (place.addr, Some(*id))));
    match Location::of_functions(catalog, text) {
        Ok(roots) if traced.clone().any(|(addr, place)| roots.contains(addr, place)) => Ok(roots),
        Err(error) if SourceLine::parse(text).is_some() => Err(error),
        _ => {
            let names = traced.filter_map(|(_, place)| Some(&catalog.place(place)?.function));
            bail!("no traced function matches `{text}`{}", text::suggestion(text, names))
        }
    }
}

fn write_trees(trees: &mut BTreeMap<Owner, Tree>, last_written: &mut Option<Owner>, out: &mut dyn Write) -> Result<()> {
    for (owner, tree) in trees.iter_mut().filter(|(_, tree)| !tree.text.is_empty()) {
        match (owner, &tree.task) {
            _ if last_written.replace(*owner) == Some(*owner) => {}
            (Owner::Vcpu(vcpu), _) => writeln!(out, "vCPU {vcpu}")?,
            (_, task) => writeln!(out, "{}", text::printable(&task.clone().unwrap_or_default().to_string()))?,
        }
        out.write_all(&std::mem::take(&mut tree.text))?;
    }
    Ok(())
}

/// The enters and returns of some vCPUs: bit `min(vcpu, 63)` for each.
struct CallsOn(u64);

impl Selection for CallsOn {
    fn may_be_in(&self, summary: &Summary) -> bool {
        summary.vcpus & self.0 != 0 && summary.has_calls()
    }

    fn includes(&self, entry: &Entry, site: &Site) -> bool {
        self.0 >> entry.row.vcpu.min(63) & 1 == 1 && matches!(site.phase, Phase::Enter | Phase::Return)
    }
}

#[derive(Clone, Copy, Default)]
struct Call {
    /// How many of the calls around it are shown.
    level: u32,
    /// Whether it is one of the chosen functions, or within one.
    is_inside: bool,
    is_shown: bool,
    /// Each probe on a function records its calls, under one id. The tree shows the first enter and the first return.
    enters: u32,
    is_closed: bool,
}

#[derive(Default)]
struct Tree {
    /// The lines that have yet to be written.
    text: Vec<u8>,
    /// As its last record has it.
    task: Option<Task>,
    open: OpenCalls<Call>,
    running: Option<u64>,
    hidden: BTreeMap<u64, Record>,
    /// The last enter, held back in case its return can share the line.
    pending: Option<(Record, u32)>,
    calls: u64,
    is_net: bool,
    has_doubt: bool,
    width: Option<usize>,
}

impl Tree {
    fn hide(&mut self, enter: &Record) {
        self.hidden.extend(enter.id().map(|id| (id, enter.clone())));
        if self.hidden.len() > MAX_HIDDEN {
            self.hidden.pop_first();
        }
    }

    fn enter(&mut self, record: Record, call: Call, recording: &Recording) -> Result<()> {
        let stays_open = record.why_no_return().is_some();
        match record.id().map(|id| (id, self.open.get_mut(id))) {
            // It comes from a `blocks` probe, and only marks coverage.
            None if !stays_open => return Ok(()),
            None => {}
            Some((id, None)) => self.open.insert(id, call, stays_open, recording),
            Some((_, Some(known))) => {
                known.enters = known.enters.saturating_add(call.enters);
                if known.is_shown {
                    // The tree goes by a probe that sees the return, if there is one.
                    let stopped =
                        self.pending.as_mut().filter(|(it, _)| it.id() == record.id() && it.tracing_stopped());
                    if let Some((enter, _)) = stopped.filter(|_| call.is_shown && !stays_open) {
                        *enter = record;
                    }
                    return Ok(());
                }
                *known = Call { enters: known.enters, ..call };
            }
        }
        if call.is_shown {
            self.write_pending()?;
            self.pending = Some((record, call.level));
            self.calls += 1;
        }
        Ok(())
    }

    /// `alone` is how the return would be shown without its enter.
    fn leave(&mut self, record: &Record, alone: Call) -> Result<()> {
        let entered = record.id().and_then(|id| self.open.get(id)).copied();
        let hidden = record.id().and_then(|id| self.hidden.remove(&id));
        if let Some((id, call)) = record.id().zip(entered) {
            match self.open.get_mut(id) {
                Some(open) if call.enters > 1 => *open = Call { enters: call.enters - 1, is_closed: true, ..call },
                _ => _ = self.open.remove(id),
            }
            if call.is_closed && call.is_shown {
                return Ok(());
            }
        }
        if let Some((enter, level)) = self.pending.take_if(|(enter, _)| entered.is_some() && enter.id() == record.id())
        {
            return self.line(Some(record), level, &(invocation(&enter) + &result(record)));
        }
        let (level, start) = match entered {
            Some(Call { is_shown: true, level, .. }) => (level, format!("}} {}", table::function(record))),
            Some(Call { is_inside: false, .. }) => return Ok(()),
            _ if alone.is_shown => {
                self.calls += 1;
                let unknown = || format!("{}(…)", table::function(record));
                (alone.level, hidden.map_or_else(unknown, |enter| invocation(&enter)))
            }
            _ => return Ok(()),
        };
        self.write_pending()?;
        self.line(Some(record), level, &(start + &result(record)))
    }

    fn write_pending(&mut self) -> Result<()> {
        let Some((enter, level)) = self.pending.take() else { return Ok(()) };
        let ending = enter.why_no_return().map_or(" {".into(), |why| format!("  ({why})"));
        self.line(None, level, &(invocation(&enter) + &ending))
    }

    fn line(&mut self, returned: Option<&Record>, level: u32, text: &str) -> Result<()> {
        const DURATION_COLUMNS: usize = 11;
        let deepest = self.width.map_or(MAX_INDENT, |width| (width / 5).min(MAX_INDENT as usize) as u32);
        let duration = match returned.filter(|_| self.is_net).and_then(|it| it.net_ns().zip(it.margin_ns())) {
            Some((net_ns, margin_ns)) => {
                self.has_doubt |= is_in_doubt(net_ns, margin_ns);
                show_net(net_ns, margin_ns)
            }
            None => returned.and_then(Record::duration_ns).map(units::duration).unwrap_or_default(),
        };
        let indent = 2 * level.min(deepest) as usize;
        let number = if level > deepest { format!("[{level}] ") } else { String::new() };
        let line = format!("{duration:>9}  {:indent$}{number}{}", "", text::printable(text));
        columns::wrap(&line, self.width, DURATION_COLUMNS + indent + 4, &mut self.text)
    }
}

fn invocation(enter: &Record) -> String {
    format!("{}({})", table::function(enter), table::values(enter).collect::<Vec<_>>().join(", "))
}

fn result(record: &Record) -> String {
    let value = record.value("retval").map(|value| format!(" = {}", table::shown(value, record.decoded("retval"))));
    let others: Vec<_> = table::values(record).filter(|value| !value.starts_with("retval=")).collect();
    value.unwrap_or_default() + &if others.is_empty() { String::new() } else { format!("  [{}]", others.join(", ")) }
}
