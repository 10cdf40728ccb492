//! What the readers say where something is missing: at a limit, a stop, a cut stack or a call with no return record.

use serde_json::{Value, json};

use super::{records_table, tree_lines, written};
use crate::addr::VirtAddr;
use crate::recording::fixture::{self, Fixture, text};
use crate::recording::{Detail, Header, Phase, Place, Recording, Row, StopCause};
use crate::report::open_calls::{MAX_OPEN, OpenCalls};
use crate::report::{CallTree, Filter, Format, Weight, info, spans};

/// The name and remark of each piece of the timeline, and whether it is a span.
fn pieces(recording: &Recording) -> Vec<(String, Option<&'static str>, bool)> {
    let mut pieces = Vec::new();
    let walked = spans::walk(recording, &Filter::new(), |piece| {
        pieces.push((piece.name(), piece.remark(), piece.end_ns.is_some()));
        Ok(())
    });
    walked.map(|_| pieces).unwrap()
}

/// A row of the call `id`, which lies within the call before it.
fn nested(site: &Row, id: u64, duration_ns: Option<u64>) -> Row {
    let details = [Some(Detail::Id(id)), (id > 1).then(|| Detail::Parent(id - 1)), duration_ns.map(Detail::Duration)];
    Row { details: details.into_iter().flatten().collect(), ..site.clone() }
}

#[test]
fn a_deep_recursion_is_counted_and_timed_whole() {
    const DEPTH: u64 = 270_000;
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("down");
    let [enter, leave] = [Phase::Enter, Phase::Return].map(|phase| fixture.site(probe, 16, "down", phase));
    (1..=DEPTH).for_each(|id| fixture.row(id, nested(&enter, id, None)));
    for id in (1..=DEPTH).rev() {
        let end = 2 * DEPTH + 1 - id;
        fixture.row(end, nested(&leave, id, Some(end - id)));
    }
    let (recording, outermost_ns) = (fixture.finish(), 2 * DEPTH - 1);
    let stats = recording.stats(&Filter::new()).unwrap().functions[0].1;
    assert_eq!([stats.count, stats.returned, stats.self_ns], [DEPTH, DEPTH, outermost_ns]);
    assert_eq!(CallTree::default().write(&recording, &mut std::io::sink()).unwrap(), DEPTH);
    assert_eq!(pieces(&recording).len() as u64, DEPTH);
    assert_eq!(recording.caveats(), [""; 0]);

    let folded = text(&recording, Format::Folded);
    let weights = folded.lines().map(|line| line.rsplit_once(' ').unwrap().1.parse::<u64>().unwrap());
    assert_eq!(weights.sum::<u64>(), outermost_ns);
    assert_eq!(recording.caveats(), ["in the flame graph, frames deeper than 1,000 count as their callers"]);
}

#[test]
fn calls_that_never_return_crowd_out_only_each_other_and_say_so() {
    let (recording, mut open) = (Fixture::new(Header::default()).finish(), OpenCalls::default());
    open.insert(0, (), false, &recording);
    (1..=MAX_OPEN as u64).for_each(|id| open.insert(id, (), true, &recording));
    assert!(recording.caveats().is_empty());
    open.insert(u64::MAX, (), true, &recording);
    assert_eq!([0, 1, 2].map(|id| open.get(id).is_some()), [true, false, true]);
    assert!(recording.caveats()[0].starts_with("more than 1,048,576 calls never returned"));
}

#[test]
fn the_tree_has_the_calls_of_every_stream_of_an_import() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("f");
    let enter = fixture.site(probe, 16, "f", Phase::Enter);
    fixture.row(1, Row { vcpu: 200, ..nested(&enter, 1, None) });
    assert_eq!(tree_lines(&fixture.finish(), CallTree::default()), ["vCPU 200", "           f() {"]);
}

#[test]
fn a_cut_stack_is_marked_wherever_it_is_shown() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("f");
    let hit = fixture.site(probe, 16, "f", Phase::Before);
    let stack = fixture.stack(&[(hit.addr, hit.place)]);
    fixture.row(1, Row { details: vec![stack.clone()], ..hit.clone() });
    fixture.row(2, Row { details: vec![stack, Detail::StackCut], ..hit });
    let recording = fixture.finish();
    assert_eq!(fixture::seqs(&recording, &Filter::new().condition("stack_cut")), [2]);
    let marks = |format, mark| Vec::from_iter(text(&recording, format).lines().map(|line| line.ends_with(mark)));
    assert_eq!(marks(Format::Jsonl, r#""stack_cut":true}"#), [false, true]);
    assert_eq!(marks(Format::Csv, ",true"), [false, false, true]);
    assert_eq!(text(&recording, Format::Folded), "(stack cut);f 1\nf 1\n");
    assert!(records_table(&recording, None).ends_with("at f\n        (stack cut)\n"));
    assert_eq!(text(&recording, Format::Perfetto).matches("stack_cut").count(), 1);
    assert!(text(&recording, Format::Html).contains("(stack cut)"));
}

#[test]
fn a_call_in_which_tracing_stopped_is_not_one_that_never_returned() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("f");
    let enter = fixture.site(probe, 16, "f", Phase::Enter);
    fixture.row(1, nested(&enter, 1, None));
    fixture.stop(StopCause::MaxHits, &[1]);
    let recording = fixture::copy(&fixture.finish(), &Filter::new());

    let record: Value = serde_json::from_str(&text(&recording, Format::Jsonl)).unwrap();
    assert_eq!(json!([record["tracing_stopped"], record["never_returned"]]), json!([true, null]));
    assert_eq!(fixture::seqs(&recording, &Filter::new().condition("tracing_stopped && !never_returned")), [1]);
    assert!(records_table(&recording, None).ends_with("(tracing stopped)\n"));
    assert!(text(&recording, Format::Csv).ends_with(",true,\n"));
    assert!(text(&recording, Format::Perfetto).contains("tracing_stopped"));
    assert_eq!(tree_lines(&recording, CallTree::default())[1].trim(), "f()  (tracing stopped)");
    assert_eq!(pieces(&recording), [("f".into(), Some("tracing stopped"), true)]);
    let stats = written(|out| recording.stats(&Filter::new())?.write_tables(9, None, false, out));
    assert!(stats.contains("f has no duration for 1 of 1 call: tracing stopped."), "{stats}");

    let info: Value = serde_json::from_str(&written(|out| info::json::write(&recording, out))).unwrap();
    assert_eq!([&info["probes"][0]["reached_max_hits"], &info["probes"][0]["was_disabled"]], [true, false]);
    for shown in [written(|out| info::summary::write(&recording, 9, None, out)), text(&recording, Format::Html)] {
        assert!(shown.contains("stopped by max_hits"));
    }
}

#[test]
fn a_call_returns_for_the_module_that_goes_on() {
    let mut fixture = Fixture::new(Header::default());
    let stopped = fixture.probe("stopped");
    fixture.stop(StopCause::Disabled, &[1]);
    fixture.module("other", None);
    let kept = fixture.probe("kept");
    for (probe, phase, ns) in
        [(stopped, Phase::Enter, None), (kept, Phase::Enter, None), (kept, Phase::Return, Some(5))]
    {
        let site = fixture.site(probe, 16, "f", phase);
        fixture.row(ns.unwrap_or(0), nested(&site, 1, ns));
    }
    let recording = fixture.finish();
    assert_eq!(fixture::seqs(&recording, &Filter::new().condition("tracing_stopped")), [1]);
    let stats = recording.stats(&Filter::new()).unwrap().functions[0].1;
    assert_eq!([stats.count, stats.returned, stats.tracing_stopped, stats.total_ns], [1, 1, 0, 5]);
    assert_eq!(tree_lines(&recording, CallTree::default())[1..], ["      5ns  f()"]);
    assert_eq!(pieces(&recording), [("f".into(), None, false), ("f".into(), None, true)]);
}

#[test]
fn an_inlined_copy_is_a_call_without_a_duration() {
    let mut fixture = Fixture::new(Header::default());
    let probe = fixture.probe("*");
    let [host, own] = [(0x100, "host"), (0x200, "helper")]
        .map(|(addr, name)| [Phase::Enter, Phase::Return].map(|phase| fixture.site(probe, addr, name, phase)));
    let place = fixture.place(Place { symbol: "host+0x12".into(), ..fixture::place(0x112, "helper") });
    let copy = Row { addr: VirtAddr(0x112), place, ..own[0].clone() };
    fixture.row(0, nested(&host[0], 1, None));
    fixture.row(10, copy.clone());
    fixture.row(20, nested(&own[0], 2, None));
    fixture.row(30, nested(&own[1], 2, Some(10)));
    fixture.row(40, copy);
    fixture.row(50, nested(&host[1], 1, Some(50)));
    let recording = fixture.finish();

    let stats = recording.stats(&Filter::new()).unwrap();
    let (name, calls) = &stats.functions[1];
    assert_eq!((&**name, calls.count, calls.returned, calls.entry_only, calls.total_ns), ("helper", 3, 1, 2, 10));
    assert!(stats.sites.is_empty());
    let inlined = "             helper()  (inlined)";
    assert_eq!(
        tree_lines(&recording, CallTree::default())[1..],
        ["           host() {", inlined, "     10ns    helper()", inlined, "     50ns  } host"]
    );
    let moment = ("helper".to_owned(), Some("inlined"), false);
    assert_eq!(
        pieces(&recording),
        [moment.clone(), ("helper".into(), None, true), moment, ("host".into(), None, true)]
    );
    let hits = written(|out| recording.profile(&Filter::new(), Some(Weight::Hits))?.write_folded(out));
    assert_eq!((&*hits, recording.caveats().len()), ("helper 3\nhost 1\n", 0));
    assert_eq!(text(&recording, Format::Folded), "host 40\nhost;helper 10\n");
    assert!(recording.caveats()[0].contains("lacks inlined calls"));
}
