//! `when = "call"`: pairing, arguments and stacks.

use std::collections::HashMap;

use serde_json::{Value, json};

use crate::harness::Ring::{Ring0, Ring3};
use crate::harness::{Guest, Ring, Run, Trial, assert_contains, instructions, number};

pub fn tests() -> Vec<Trial> {
    tests![
        every_function_gives_a_balanced_tree["zlib-short", "interpreter-O0", "interpreter-O2", "interpreter-Os", "interpreter-rust"],
        deep_recursion_pairs_every_call[Ring0, Ring3],
        tail_calls_return_together_and_a_loop_at_the_entry_is_one_call[Ring0, Ring3],
        a_non_local_exit_is_no_return[Ring0, Ring3],
        calls_pair_across_stacks_and_vcpus[1, 2],
        an_interrupt_nests_its_calls,
        a_stack_goes_on_through_an_interrupt,
        a_stack_that_cannot_be_followed_is_marked,
        a_tail_call_nests_across_probes,
        a_condition_keeps_pairs_whole,
        max_hits_stops_tracing_within_calls,
        two_probes_on_a_function_count_its_calls_once,
        parameters_after_the_first_instruction_are_those_of_the_entry,
        arguments_and_results_have_their_types["typed_arguments-O0", "typed_arguments-O2"],
        stacks_show_lines_and_inlined_frames["typed_arguments-O0", "typed_arguments-O2"],
    ]
}

/// An `enter` with its `return`, if it has one.
struct Call {
    enter: Value,
    leave: Option<Value>,
}

/// The calls in the order of their entries, after asserting that each either returns once or is marked.
fn calls(run: &Run) -> Vec<Call> {
    let (mut calls, mut open) = (Vec::new(), HashMap::new());
    for record in run.json(&["--phase", "marker", "--invert"]) {
        if record["phase"] == "enter" {
            assert_eq!(open.insert(number(&record["id"]), calls.len()), None);
            calls.push(Call { enter: record, leave: None });
        } else {
            let call = &mut calls[open.remove(&number(&record["id"])).expect("a return has an enter")];
            assert_eq!(number(&record["duration_ns"]), number(&record["time_ns"]) - number(&call.enter["time_ns"]));
            assert_eq!([&record["symbol"], &record["depth"]], [&call.enter["symbol"], &call.enter["depth"]]);
            call.leave = Some(record);
        }
    }
    for call in &calls {
        assert_eq!(call.leave.is_none(), call.enter["never_returned"] == true, "{}", call.enter);
    }
    calls
}

/// Each call as its depth, its function and its result, or `!` if it never returned.
fn outline(run: &Run) -> Vec<String> {
    let line = |call: &Call| {
        let result = call.leave.as_ref().map_or("!", |leave| leave["values"]["retval"].as_str().unwrap_or("-"));
        format!("{} {} {result}", call.enter["depth"], call.enter["symbol"].as_str().unwrap())
    };
    calls(run).iter().map(line).collect()
}

fn awkward(choice: &str, ring: Ring, functions: &[&str]) -> Guest {
    let probe = format!("at = {functions:?}, when = 'call', capture = ['rdi'], capture_return = ['retval']");
    Guest::plain("awkward_calls", ring).input(choice).probe(probe)
}

fn every_function_gives_a_balanced_tree(guest: &str) {
    let probed =
        Guest::plain(guest, Ring3).probe("at = '*', when = 'call', capture = ['args'], capture_return = ['retval']");
    let run = probed.passes_unchanged().by_its_mechanism();
    let calls = calls(&run);
    assert!(calls.len() > 10);
    let mut open: Vec<&Call> = Vec::new();
    for call in &calls {
        let seq = |record: &Value| number(&record["seq"]);
        while open.pop_if(|outer| outer.leave.as_ref().is_some_and(|leave| seq(leave) < seq(&call.enter))).is_some() {}
        assert_eq!(call.enter["depth"], open.len(), "{}", call.enter);
        if let Some(outer) = open.last() {
            assert_eq!(call.enter["parent"], outer.enter["id"]);
            assert!(
                outer.leave.as_ref().is_none_or(|end| call.leave.as_ref().is_some_and(|leave| seq(leave) < seq(end)))
            );
        }
        open.push(call);
    }
    // Only the entry point stays open, and `exit` with whatever it ends the run from.
    let before_exit = calls.iter().skip(1).take_while(|call| call.enter["symbol"] != "exit");
    assert_eq!(
        before_exit.filter(|call| call.leave.is_none()).map(|call| &call.enter).find(|enter| enter["depth"] != 0),
        None
    );
    if guest.contains("-O") {
        assert_eq!(calls.iter().filter(|call| call.enter["symbol"] == "mix").count() as u64, run.said("calls"));
    }
    assert_contains(
        &run.ask(&["calls", "trace.gflow"]),
        &[if guest.starts_with("zlib") { "inflate(" } else { "interpret(" }],
    );
}

fn deep_recursion_pairs_every_call(ring: Ring) {
    let run = awkward("r", ring, &["recurse"]).passes();
    let deepest = run.said("depth");
    assert_eq!(
        outline(&run),
        Vec::from_iter((0..=deepest).map(|depth| format!("{depth} recurse {:#x}", deepest - depth)))
    );
}

fn max_hits_stops_tracing_within_calls() {
    let run = awkward("r", Ring3, &["recurse"]).config("[trace]\nmax_hits = 3").passes();
    let marks = run.json(&[]).into_iter().map(|record| json!([record["tracing_stopped"], record["never_returned"]]));
    assert_eq!(Vec::from_iter(marks), vec![json!([true, null]); 3]);
    assert_eq!([&run.info["probes"][0]["reached_max_hits"], &run.info["probes"][0]["was_disabled"]], [true, false]);
    assert_contains(&run.stderr, &["stopped by max_hits"]);
}

fn tail_calls_return_together_and_a_loop_at_the_entry_is_one_call(ring: Ring) {
    let run = awkward("t", ring, &["first_link", "second_link", "count_down"]).passes();
    assert_eq!(
        outline(&run),
        ["0 first_link 0x4", "1 second_link 0x4", "0 first_link 0xd", "1 second_link 0xd", "0 count_down 0x7"]
    );
}

fn a_tail_call_nests_across_probes() {
    let guest = Guest::plain("awkward_calls", Ring3).input("t").probe("at = 'first_link', when = 'call'");
    let run = guest.probe("at = 'second_link', when = 'call'").passes();
    assert_eq!(outline(&run), ["0 first_link -", "1 second_link -"].repeat(2));
    let order = Vec::from_iter(run.records().iter().map(|record| record.probe.as_str()));
    assert_eq!(order, ["first_link", "second_link", "second_link", "first_link"].repeat(2));
}

fn a_non_local_exit_is_no_return(ring: Ring) {
    let guest = Guest::plain("awkward_calls", ring).input("j");
    let run = guest.probe("at = ['catcher', 'middle', 'thrower'], when = 'call'").passes();
    let (thrown, returned) =
        (["0 catcher -", "1 middle !", "2 thrower !"], ["0 catcher -", "1 middle -", "2 thrower -"]);
    assert_eq!(outline(&run), [thrown, thrown, returned, thrown].concat());
}

fn calls_pair_across_stacks_and_vcpus(cpus: u64) {
    let run = awkward("s", Ring3, &["yield", "resume"]).cpus(cpus).passes();
    let calls = calls(&run);
    assert_eq!(calls.len(), 12);
    for (index, Call { enter, leave }) in (0..).zip(&calls) {
        let (round, is_yield) = (index / 2, index % 2 == 1);
        assert_eq!([number(&enter["values"]["rdi"]), number(&enter["vcpu"])], [round, round % cpus]);
        // The task stays in its last `yield`; each earlier one returns on the vCPU whose turn is next.
        let expected = if is_yield {
            (round < 5).then_some([round * 2, (round + 1) % cpus])
        } else {
            Some([round * 3, round % cpus])
        };
        assert_eq!(leave.as_ref().map(|leave| [number(&leave["values"]["retval"]), number(&leave["vcpu"])]), expected);
    }
}

fn an_interrupt_nests_its_calls() {
    let run = Guest::new("nests_calls").probe("at = ['interrupted', 'in_handler', 'bump'], when = 'call'").passes();
    assert_eq!(outline(&run), ["0 interrupted -", "1 in_handler -", "1 bump -"].repeat(3));
}

fn a_stack_goes_on_through_an_interrupt() {
    let records = Guest::new("nests_calls").probe("at = 'in_handler', stack = 16").passes().json(&[]);
    assert_eq!(records.len(), 3);
    for record in records {
        let frames = record["stack"].as_array().unwrap().iter().filter(|frame| frame["inlined"] != true);
        let names = Vec::from_iter(frames.filter_map(|frame| frame["symbol"].as_str()?.split('+').next()));
        assert_contains(&names.join("<"), &["in_handler<", "interrupt_entry<interrupted<kernel_main<"]);
    }
}

fn a_stack_that_cannot_be_followed_is_marked() {
    let records =
        Guest::plain("leaves_markers", Ring3).probe("at = 'bump', stack = 16").passes().json(&["--probe", "bump"]);
    // The fourth call comes from generated code, of which nothing is known.
    assert_eq!([&records[0]["stack_cut"], &records[3]["stack_cut"]], [&Value::Null, &json!(true)], "{records:?}");
}

fn two_probes_on_a_function_count_its_calls_once() {
    let run = awkward("r", Ring3, &["recurse"]).probe("name = 'twin', at = 'recurse', when = 'blocks'").passes();
    let calls = run.said("depth") + 1;
    for filter in ["*", "twin"] {
        let stats: Value =
            serde_json::from_str(&run.ask(&["stats", "trace.gflow", "--json", "--probe", filter])).unwrap();
        assert_eq!(stats["functions"][0]["count"], calls);
        assert_eq!(run.ask(&["calls", "trace.gflow", "--probe", filter]).matches("recurse(").count() as u64, calls);
    }
}

fn parameters_after_the_first_instruction_are_those_of_the_entry() {
    let run = Guest::plain("typed_arguments-O0", Ring3).around(&["on_stack"], &["seventh"]).passes();
    let (before, after) = run.pair("on_stack");
    assert_eq!([&before.values["seventh"], &after.values["seventh"]], ["-70"; 2]);
}

fn a_condition_keeps_pairs_whole() {
    let probe = "at = 'bump', when = 'call', if = 'arg1 == 3', capture_return = ['retval', 'arg1']";
    let run = Guest::plain("shared_site", Ring3).probe(probe).passes();
    assert_eq!(run.of("bump")[1].values, json!({"retval": "0x6", "arg1": "0x3"}));
    assert_eq!(run.account("bump", ["hits", "recorded"]), [2 * run.said("count.0"), 2]);
}

fn arguments_and_results_have_their_types(guest: &str) {
    let members = "['req->hdr.len', 'req->delta', 'req->name', 'req->next->name', 'req->next->next->tag']";
    let run = Guest::plain(guest, Ring3)
        .probe("at = ['scale', 'on_stack'], when = 'call', capture = ['args'], capture_return = ['retval']")
        .probe(format!(
            "at = 'fill', when = 'call', capture = {members}, capture_return = ['retval', '*out', 'req->hdr.len']"
        ))
        .passes();
    assert_eq!(
        Vec::from_iter(run.records().iter().map(|record| record.values.clone())),
        [
            json!({"count": "-3", "label": "label", "factor": "2.5", "half": "0.1", "colour": "GREEN", "ch": "0xc8"}),
            json!({"retval": format!("{:?}", -7.5 + f64::from(0.1f32))}),
            json!({"a": "1", "b": "2", "c": "3", "d": "4", "e": "5", "f": "6", "seventh": "-70"}),
            json!({"retval": "-49"}),
            json!({"req->hdr.len": "0x12c", "req->delta": "-7", "req->name": "first", "req->next->name": "last",
                   "req->next->next->tag": {"fault": "not mapped", "addr": "0x0"}}),
            json!({"*out": "0x12c", "req->hdr.len": "0x12d"}),
        ]
    );
}

fn stacks_show_lines_and_inlined_frames(guest: &str) {
    const SOURCE: &str = include_str!("../../guest-tests/compiled/typed_arguments.c");
    let line_of = |text: &str| 1 + SOURCE.lines().position(|line| line.contains(text)).unwrap() as u64;
    let run = Guest::plain(guest, Ring3).probe("at = 'fill+*', stack = 8").passes();
    let call = instructions(guest).windows(2).find(|pair| pair[0].1.ends_with("<fill>")).map(|pair| pair[1].0);
    let records = run.json(&[]);
    assert!(records.len() > 3);
    for record in records {
        let frames = record["stack"].as_array().unwrap();
        let shown = frames
            .iter()
            .take(4)
            .map(|frame| (frame["symbol"].as_str().unwrap().split('+').next().unwrap(), number(&frame["line"])));
        let expected = [
            ("fill", "void fill("),
            ("inlined", "    fill(req"),
            ("outer", "    inlined(req"),
            ("entry", "    outer("),
        ];
        assert_eq!(Vec::from_iter(shown), expected.map(|(function, text)| (function, line_of(text))));
        assert_eq!((Some(number(&frames[1]["addr"])), &frames[1]["inlined"]), (call, &json!(true)));
    }
}
