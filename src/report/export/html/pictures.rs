//! The page's flame graphs and flow graphs.

use std::cmp::Reverse;

use serde_json::{Value, json};

use super::parts::Parts;
use crate::error::Result;
use crate::recording::Recording;
use crate::report::filter::Matcher;
use crate::report::hits::Arrivals;
use crate::report::names::Overloads;
use crate::report::profile::{ROOT, Weight};
use crate::report::times::DOUBT;
use crate::report::{Filter, FlowGraph};

const MAX_FRAMES: usize = 100_000;
const MAX_GRAPHS: usize = 200;
const MAX_GRAPH_BYTES: usize = 16 << 20;
const HOTTEST_BLOCKS: usize = 10;

/// A frame is its parent, name and own weight, and then what each of the `held` records adds to that, by which the page
/// filters it: the step to the record's index and, for a time, the amount.
pub(super) fn write_flames(
    recording: &Recording,
    matcher: &Matcher<'_>,
    held: &[u64],
    parts: &mut Parts<'_>,
) -> Result<()> {
    for weight in [Weight::Samples, Weight::Stacks, Weight::Net, Weight::Calls, Weight::Hits] {
        let mut shares = Vec::new();
        let profile = recording.attribute(matcher, weight, &mut |seq, frame, amount| {
            shares.extend(held.binary_search(&seq).map(|index| (frame, index, amount)));
        })?;
        if profile.frames[ROOT].total == 0 {
            continue;
        }
        // A stable sort, so that no frame is kept without its parent. Any other counts as its caller.
        let mut widest = Vec::from_iter(0..profile.frames.len());
        widest.sort_by_key(|index| Reverse(profile.frames[*index].total));
        if widest.len() > MAX_FRAMES {
            recording.add_caveat("in the page's flame graph, all but the 100,000 widest frames count as their callers");
        }
        let (mut kept, mut frames) = (vec![None; widest.len()], Vec::new());
        for index in widest.into_iter().take(MAX_FRAMES) {
            kept[index] = Some(frames.len());
            frames.push((
                kept[profile.frames[index].parent],
                &profile.names[profile.frames[index].name],
                0u64,
                Vec::new(),
            ));
        }
        for (index, frame) in profile.frames.iter().enumerate() {
            kept[index] = kept[index].or(kept[frame.parent]);
            kept[index].inspect(|kept| frames[*kept].2 = frames[*kept].2.saturating_add(frame.own));
        }
        shares.sort_unstable_by_key(|(_, index, _)| *index);
        let mut last = vec![0; frames.len()];
        for (frame, index, amount) in
            shares.into_iter().filter_map(|(frame, index, amount)| Some((kept[frame]?, index, amount)))
        {
            let step = (index - std::mem::replace(&mut last[frame], index)) as i64;
            frames[frame].3.extend([step].into_iter().chain(weight.is_time().then_some(amount)));
        }
        let about = json!({"meaning": weight.meaning(), "isTime": weight.is_time(), "doubt": profile.is_in_doubt.then_some(DOUBT)});
        parts.write("flame", &(about, frames))?;
    }
    Ok(())
}

/// Writes the graphs of the busiest functions.
pub(super) fn write_graphs(recording: &Recording, filter: &Filter, parts: &mut Parts<'_>) -> Result<()> {
    let (arrivals, overloads) = (Arrivals::count(recording, filter)?, Overloads::new(&recording.catalog));
    let mut functions = Vec::from_iter(recording.graphs()?.functions.into_values());
    functions.sort_by_cached_key(|graph| {
        let hits = graph.blocks.iter().filter_map(|block| arrivals.of_block(block)).fold(0, u64::saturating_add);
        Reverse((hits, arrivals.uncounted.contains(&graph.entry)))
    });
    let (mut graphs, mut bytes) = (Vec::new(), 0);
    for function in functions.iter().take(MAX_GRAPHS) {
        let (whole, mut svg) = (FlowGraph::new(function, &arrivals), Vec::new());
        let (ran, graph) = (whole.blocks_run(), whole.folded());
        let is_drawn = graph.write_svg(&mut svg).is_ok();
        bytes += svg.len();
        if bytes > MAX_GRAPH_BYTES {
            break;
        }
        graphs.push(json!({
            "name": overloads.at(function.entry, &function.name), "blocks": function.blocks.len(), "ran": ran,
            "hottest": graph.hottest_blocks(HOTTEST_BLOCKS), "svg": String::from_utf8(svg).ok().filter(|_| is_drawn),
        }));
    }
    let left_out = functions.len() - graphs.len();
    parts.write("graphs", &(Value::from(graphs), left_out)).map(drop)
}
