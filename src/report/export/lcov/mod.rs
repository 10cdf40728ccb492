//! An lcov tracefile: how often each line, branch and function ran.

mod branches;

use std::collections::BTreeMap;
use std::io::Write;

use rustc_hash::{FxHashMap, FxHashSet};

use crate::addr::VirtAddr;
use crate::error::{Result, bail};
use crate::recording::{Catalog, Graphs, Recording};
use crate::report::Filter;
use crate::report::hits::Arrivals;
use crate::report::names::Overloads;
use crate::text;

#[derive(Default)]
struct Source {
    /// The first line and the calls of each function.
    functions: BTreeMap<String, (u32, u64)>,
    lines: BTreeMap<u32, u64>,
    /// By line, the count of each way of each branch. One that was never reached has no counts.
    branches: BTreeMap<u32, Vec<Vec<Option<u64>>>>,
}

/// Returns how many records it counted.
pub(super) fn write(recording: &Recording, filter: &Filter, out: &mut dyn Write) -> Result<u64> {
    let arrivals = Arrivals::count(recording, filter)?;
    let graphs = recording.graphs()?;
    let mut sources = gather(&recording.catalog, &graphs, &arrivals);
    add_branches(&mut sources, &graphs, &arrivals, recording);
    if sources.is_empty() && arrivals.uncounted.is_empty() {
        bail!("the recording has no lines to cover; build the guest with -g, and probe it with `when = \"blocks\"`");
    }
    writeln!(out, "TN:")?;
    for (file, Source { functions, lines, branches }) in sources {
        writeln!(out, "SF:{}", text::printable(file))?;
        functions.iter().try_for_each(|(name, (line, _))| writeln!(out, "FN:{line},{name}"))?;
        functions.iter().try_for_each(|(name, (_, calls))| writeln!(out, "FNDA:{calls},{name}"))?;
        writeln!(out, "FNF:{}\nFNH:{}", functions.len(), functions.values().filter(|(_, calls)| *calls > 0).count())?;
        write_branches(&branches, out)?;
        lines.iter().try_for_each(|(line, count)| writeln!(out, "DA:{line},{count}"))?;
        writeln!(out, "LF:{}\nLH:{}\nend_of_record", lines.len(), lines.values().filter(|count| **count > 0).count())?;
    }
    Ok(arrivals.records)
}

fn write_branches(branches: &BTreeMap<u32, Vec<Vec<Option<u64>>>>, out: &mut dyn Write) -> Result<()> {
    for (line, number, ways) in
        branches.iter().flat_map(|(line, all)| (0..).zip(all).map(move |(number, ways)| (line, number, ways)))
    {
        for (way, count) in ways.iter().enumerate() {
            writeln!(out, "BRDA:{line},{number},{way},{}", count.map_or("-".into(), |count| count.to_string()))?;
        }
    }
    let ways = branches.values().flatten().flatten();
    if !branches.is_empty() {
        writeln!(out, "BRF:{}\nBRH:{}", ways.clone().count(), ways.filter(|count| **count > Some(0)).count())?;
    }
    Ok(())
}

/// Adds the branches on the lines that are listed.
fn add_branches(sources: &mut BTreeMap<&str, Source>, graphs: &Graphs, arrivals: &Arrivals, recording: &Recording) {
    for graph in graphs.functions.values() {
        for (block, ways) in
            graph.blocks.iter().zip(branches::edge_counts(graph, arrivals)).filter(|(_, ways)| ways.len() > 1)
        {
            let at = block.instructions.last().and_then(|last| position(&last.file, last.line));
            let Some((source, line)) = at.and_then(|(file, line)| Some((sources.get_mut(file)?, line))) else {
                continue;
            };
            match arrivals.of_block(block).filter(|_| source.lines.contains_key(&line)) {
                None => {}
                Some(0) => source.branches.entry(line).or_default().push(vec![None; ways.len()]),
                Some(_) if ways.contains(&None) => {
                    recording.add_caveat("branches whose counts do not follow from those of their blocks are left out")
                }
                Some(_) => source.branches.entry(line).or_default().push(ways),
            }
        }
    }
}

fn position(file: &Option<String>, line: Option<u32>) -> Option<(&str, u32)> {
    file.as_deref().zip(line.filter(|line| *line > 0))
}

/// How often a line has run in one function.
#[derive(Clone, Copy, Default)]
struct Runs {
    count: u64,
    /// Code that may be the line's has run, so a count of 0 proves nothing.
    is_in_doubt: bool,
}

/// Within a function, a line ran as often as its busiest block. The functions that share a line add up.
fn gather<'a>(catalog: &'a Catalog, graphs: &'a Graphs, arrivals: &Arrivals) -> BTreeMap<&'a str, Source> {
    let (mut sources, overloads) = (BTreeMap::<&str, Source>::new(), Overloads::new(catalog));
    let mut lines = FxHashMap::<(&str, (&str, u32)), Runs>::default();
    let mut note = |function, position, count: u64, is_in_doubt: bool| {
        let runs = lines.entry((function, position)).or_default();
        *runs = Runs { count: runs.count.max(count), is_in_doubt: runs.is_in_doubt || is_in_doubt };
    };
    let (mut entries, mut described) = (FxHashMap::<VirtAddr, (&str, (&str, u32))>::default(), FxHashSet::default());
    for graph in graphs.functions.values() {
        let (function, files) = (overloads.at(graph.entry, &graph.name), graphs.lines.get(&graph.entry));
        let counts = FxHashMap::from_iter(
            graph.blocks.iter().filter_map(|block| Some((block.start, arrivals.of_block(block)?))),
        );
        for (file, at) in files.into_iter().flatten().flat_map(|it| it.lines.iter().map(|line| (&*it.file, line))) {
            let Some(&most) = counts.get(&at.block) else { continue };
            let least = at.witness.and_then(|witness| counts.get(&witness)).map_or(0, |count| most.min(*count));
            note(function, (file, at.line), least, most > least);
        }
        for (block, count) in graph.blocks.iter().filter_map(|block| Some((block, *counts.get(&block.start)?))) {
            described.extend(files.iter().flat_map(|_| &block.instructions).map(|it| it.addr));
            for (addr, at) in block.instructions.iter().filter_map(|it| Some((it.addr, position(&it.file, it.line)?))) {
                files.is_none().then(|| note(function, at, count, false));
                entries.extend((addr == graph.entry).then_some((addr, (function, at))));
            }
        }
    }
    // Sites know the lines of inlined functions too, and need no graph.
    let places = FxHashSet::from_iter(catalog.sites.values().filter_map(|site| site.place));
    for place in places.into_iter().filter_map(|id| catalog.place(Some(id))).filter(|it| !described.contains(&it.addr))
    {
        let (function, Some(count)) = (overloads.around(place), arrivals.reached.get(&place.addr)) else { continue };
        let own = position(&place.file, place.line);
        let inlined = place.inlined.iter().filter_map(|inner| position(&inner.file, inner.line));
        inlined.chain(own).for_each(|at| note(function, at, *count, false));
        entries.extend(own.filter(|_| place.symbol == place.function).map(|at| (place.addr, (function, at))));
    }
    let in_doubt = FxHashSet::from_iter(lines.iter().filter(|(_, runs)| runs.is_in_doubt).map(|((_, at), _)| *at));
    for ((_, (file, line)), runs) in
        lines.into_iter().filter(|((_, at), runs)| runs.count > 0 || !in_doubt.contains(at))
    {
        let total = sources.entry(file).or_default().lines.entry(line).or_default();
        *total = total.saturating_add(runs.count);
    }
    for (entry, (function, (file, line))) in BTreeMap::from_iter(entries) {
        // A comma would end the name.
        let name = text::printable(function).replace(',', ";");
        let (_, calls) = sources.entry(file).or_default().functions.entry(name).or_insert((line, 0));
        *calls = calls.saturating_add(arrivals.entered.get(&entry).copied().unwrap_or(0));
    }
    sources
}
