//! What the page is told. model.js unpacks it.

use std::cmp::Reverse;

use rustc_hash::FxHashMap;
use serde::Serialize;

use crate::error::Result;
use crate::recording::{Record, Recording};
use crate::report::hits::Arrivals;
use crate::report::info::{self, crash};
use crate::report::names::Overloads;
use crate::report::owner::Owner;
use crate::report::profile::Weight;
use crate::report::render::table;
use crate::report::{Filter, FlowGraph, spans};
use crate::text::{self, printable};
use crate::value::Value;

/// What a browser takes in a second or two.
const MAX_RECORDS: usize = 200_000;
const MAX_RECORD_BYTES: usize = 48 << 20;
const MAX_GRAPHS: usize = 200;
const MAX_GRAPH_BYTES: usize = 16 << 20;
const MAX_FLAME_FRAMES: usize = 20_000;

/// An index into [`Texts`].
type Text = usize;

/// Every text once, with control characters spelled out.
#[derive(Default, Serialize)]
#[serde(transparent)]
struct Texts {
    list: Vec<String>,
    #[serde(skip)]
    known: FxHashMap<String, Text>,
    #[serde(skip)]
    bytes: usize,
}

impl Texts {
    fn add(&mut self, text: &str) -> Text {
        const REFERENCE: usize = 4;
        self.bytes += REFERENCE;
        self.known.get(text).copied().unwrap_or_else(|| {
            self.known.insert(text.into(), self.list.len());
            self.list.push(printable(text).into());
            self.bytes += self.list.last().map_or(0, String::len);
            self.list.len() - 1
        })
    }
}

/// Seq, time and vCPU; probe, phase, position, address and source; values; other fields; stack.
#[derive(Serialize)]
pub(super) struct Row(u64, u64, u32, [Text; 5], Vec<[Text; 4]>, Vec<[Text; 2]>, Vec<Text>);

/// Track, start, end, name, the seqs of its first and last record, and why it has no duration.
#[derive(Serialize)]
struct Piece(usize, u64, Option<u64>, Text, u64, Option<u64>, Option<&'static str>);

#[derive(Serialize)]
struct Track {
    name: Text,
    /// Tracks are shown in this order.
    rank: [u32; 4],
}

#[derive(Serialize)]
struct Flame {
    meaning: &'static str,
    is_time: bool,
    /// Depth, the weight to its left, its own with its callees', and name.
    frames: Vec<(u32, u64, u64, Text)>,
}

#[derive(Serialize)]
struct Graph {
    name: Text,
    blocks: usize,
    ran: usize,
    /// `None` if it is too large to draw.
    svg: Option<String>,
}

#[derive(Default, Serialize)]
pub(super) struct Page {
    name: String,
    ending: String,
    facts: Vec<[String; 2]>,
    crash: String,
    accounts: Vec<(String, String, String, [u64; 7], String)>,
    warnings: Vec<String>,
    notes: Vec<String>,
    /// How many records the recording has, and how many of them pass the filter.
    recorded: u64,
    passing: u64,
    pub rows: Vec<Row>,
    tracks: Vec<Track>,
    pieces: Vec<Piece>,
    flames: Vec<Flame>,
    graphs: Vec<Graph>,
    graphs_left_out: usize,
    texts: Texts,
}

impl Page {
    pub fn gather(recording: &Recording, filter: &Filter) -> Result<Self> {
        let mut page = Self::summary(recording)?;
        for record in recording.records(filter)?.take(MAX_RECORDS) {
            let row = page.row(&record?);
            page.rows.push(row);
            if page.texts.bytes > MAX_RECORD_BYTES {
                break;
            }
        }
        page.add_timeline(recording, filter)?;
        page.add_flames(recording, filter)?;
        page.add_graphs(recording, filter)?;
        let stopped = recording.accounts().iter().filter(|it| it.reached_max_hits || it.was_disabled).count();
        if stopped > 0 {
            let probes = text::count(stopped as u64, "probe");
            page.warnings.push(format!("{probes} did not trace the whole run; the summary says which"));
        }
        page.warnings.extend(recording.caveats().iter().map(|caveat| printable(caveat).into_owned()));
        Ok(page)
    }

    fn summary(recording: &Recording) -> Result<Self> {
        let shown = |text: &String| printable(text).into_owned();
        let accounts = recording.accounts().iter().map(|it| {
            let counts = [it.sites, it.armed, it.hits, it.recorded, it.filtered, it.evicted, it.dropped];
            (shown(&it.name), shown(&it.module), shown(&it.mechanism), counts, info::summary::state(it))
        });
        let mut crash = Vec::new();
        crash::write(recording, None, &mut crash)?;
        Ok(Self {
            name: shown(&recording.name),
            ending: info::summary::ending(recording),
            facts: info::facts(recording).iter().map(|(key, value)| [shown(key), shown(value)]).collect(),
            crash: String::from_utf8_lossy(&crash).into(),
            accounts: accounts.collect(),
            warnings: recording.warnings().iter().map(shown).collect(),
            notes: recording.notes().iter().map(shown).collect(),
            recorded: recording.record_count(),
            ..Self::default()
        })
    }

    fn row(&mut self, record: &Record) -> Row {
        let texts = &mut self.texts;
        let source = table::source(record).unwrap_or_default();
        let site =
            [record.probe(), record.phase().name(), &table::position(record), &record.addr().to_string(), &source]
                .map(|text| texts.add(text));
        let values = Vec::from_iter(record.decoded_arguments().map(|(argument, decoded)| {
            let has_bytes = matches!(argument.value, Value::Bytes(_) | Value::Text(_) | Value::Vector(_));
            let hex = if has_bytes { text::hex(&argument.bytes()) } else { String::new() };
            [argument.name, argument.type_name, &table::shown(argument.value, decoded), &hex]
                .map(|text| texts.add(text))
        }));
        let fields = [
            ("module", Some(record.module().into())),
            ("task", record.task().map(ToString::to_string)),
            ("caller", record.caller().map(table::symbol)),
            ("duration_ns", record.duration_ns().map(|ns| ns.to_string())),
            ("overhead_ns", record.overhead_ns().map(|ns| ns.to_string())),
            ("never_returned", record.never_returned().then(|| "true".into())),
            ("tracing_stopped", record.tracing_stopped().then(|| "true".into())),
            ("range", record.range().map(Into::into)),
            ("correlation", record.correlation().map(|id| format!("{id:#x}"))),
            ("error", record.error().map(Into::into)),
        ];
        let fields =
            Vec::from_iter(fields.into_iter().filter_map(|(name, it)| Some([name, &it?].map(|it| texts.add(it)))));
        let stack = record.stack().map(table::frame).chain(record.stack_is_cut().then(|| table::STACK_CUT.into()));
        let stack = stack.map(|line| texts.add(&line)).collect();
        Row(record.seq(), record.time_ns(), record.vcpu(), site, values, fields, stack)
    }

    /// Adds the pieces that have a record on the page.
    fn add_timeline(&mut self, recording: &Recording, filter: &Filter) -> Result<()> {
        let mut tracks = FxHashMap::default();
        self.passing = spans::walk(recording, filter, |piece| {
            let (first, last) = (piece.first.seq(), piece.last.map(Record::seq));
            let is_held = |seq| self.rows.binary_search_by_key(&seq, |row| row.0).is_ok();
            if !is_held(first) && !last.is_some_and(is_held) {
                return Ok(());
            }
            let owner = Owner::of(piece.first);
            let track = *tracks.entry((owner, piece.lane)).or_insert(self.tracks.len());
            let rank = match owner {
                Owner::Vcpu(vcpu) => [0, vcpu, 0, piece.lane],
                Owner::Task { pid, tid } => [1, pid, tid, piece.lane],
            };
            // A task goes by its latest name.
            let described = Track { name: self.texts.add(&piece.track_name()), rank };
            self.tracks.splice(track..self.tracks.len().min(track + 1), [described]);
            let name = self.texts.add(&piece.name());
            self.pieces.push(Piece(track, piece.start_ns, piece.end_ns, name, first, last, piece.remark()));
            Ok(())
        })?;
        Ok(())
    }

    fn add_flames(&mut self, recording: &Recording, filter: &Filter) -> Result<()> {
        for weight in [Weight::Samples, Weight::Stacks, Weight::Calls, Weight::Hits] {
            let profile = recording.profile(filter, Some(weight))?;
            let mut visible = profile.visible();
            if visible.len() > MAX_FLAME_FRAMES {
                recording.add_caveat("the page's flame graph has only its 20,000 widest frames");
            }
            // A stable sort, so that no frame is kept without its parent.
            visible.sort_by_key(|(frame, _)| Reverse(frame.total));
            let frames = visible.into_iter().take(MAX_FLAME_FRAMES).filter(|(frame, _)| frame.total > 0);
            let frames = frames.map(|(it, left)| (it.depth, left, it.total, self.texts.add(&profile.names[it.name])));
            let flame = Flame { meaning: weight.meaning(), is_time: weight == Weight::Calls, frames: frames.collect() };
            self.flames.extend(Some(flame).filter(|flame| !flame.frames.is_empty()));
        }
        Ok(())
    }

    /// Adds the graphs of the busiest functions.
    fn add_graphs(&mut self, recording: &Recording, filter: &Filter) -> Result<()> {
        let (arrivals, overloads) = (Arrivals::count(recording, filter)?, Overloads::new(&recording.catalog));
        let mut functions = Vec::from_iter(recording.graphs()?.functions.into_values());
        functions.sort_by_cached_key(|graph| {
            Reverse(graph.blocks.iter().filter_map(|block| arrivals.of_block(block)).fold(0, u64::saturating_add))
        });
        let mut bytes = 0;
        for function in functions.iter().take(MAX_GRAPHS) {
            let (graph, mut svg) = (FlowGraph::new(function, &arrivals), Vec::new());
            let ran = graph.counts().filter(|(_, count)| count.is_some_and(|count| count > 0)).count();
            let is_drawn = graph.folded().write_svg(&mut svg).is_ok();
            bytes += svg.len();
            if bytes > MAX_GRAPH_BYTES {
                break;
            }
            let (name, svg) = (overloads.at(function.entry, &function.name), String::from_utf8(svg).ok());
            let blocks = function.blocks.len();
            self.graphs.push(Graph { name: self.texts.add(name), blocks, ran, svg: svg.filter(|_| is_drawn) });
        }
        self.graphs_left_out = functions.len() - self.graphs.len();
        Ok(())
    }
}
