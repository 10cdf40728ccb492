//! The size of a recording, and the time and memory that making and reading it take.

use std::process::Command;

use guestflow::{Filter, Recording};

use crate::contenders::{TWO_REGISTERS, Trace, duckdb};
use crate::measure::Target::{AtLeast, AtMost};
use crate::measure::{medians, run, show, time};
use crate::shop::Shop;

const SMALL: u64 = 10_000_000;
const LARGE: u64 = 100_000_000;
const HUGE: u64 = 1_000_000_000;
const STREAMING: [&str; 4] = ["jsonl", "csv", "parquet", "perfetto"];

/// The most memory that `command` had at once, in MB, as GNU time sees it.
fn peak(shop: &Shop, command: &Command) -> f64 {
    let mut timed = shop.command("sh", &["-c", "exec time -f %M -o peak \"$@\" >/dev/null", "sh"]);
    run(timed.arg(command.get_program()).args(command.get_args()));
    std::fs::read_to_string(shop.path("peak")).unwrap().trim().parse::<f64>().unwrap() / 1e3
}

/// Records `calls` hits, and gives the peak memory of that and of each reader.
fn peaks(shop: &Shop, calls: u64) -> Vec<(String, f64)> {
    let guest = shop.guest("PLAIN", calls);
    let mut peaks = vec![("run".into(), peak(shop, &Trace::new(shop, &guest, "3").command(Some(TWO_REGISTERS))))];
    assert_eq!(Recording::open(shop.path("trace.gflow")).unwrap().record_count(), calls);
    for reader in ["report", "stats"] {
        peaks.push((reader.into(), peak(shop, &shop.guestflow(&[reader, "trace.gflow"]))));
    }
    for format in STREAMING {
        let export = shop.guestflow(&["export", "trace.gflow", "--format", format, "-o", "-"]);
        peaks.push((format!("export {format}"), peak(shop, &export)));
    }
    peaks
}

fn count(shop: &Shop, filter: [&str; 2], expected: u64) -> f64 {
    let finished = run(shop.guestflow(&["report", "trace.gflow", "--count"]).args(filter));
    assert_eq!(finished.stdout.trim(), expected.to_string());
    finished.seconds
}

pub fn memory(shop: &Shop) {
    for ((name, small), (_, large)) in peaks(shop, SMALL).into_iter().zip(peaks(shop, LARGE)) {
        let detail = format!("{small:.0} MB at a tenth of the records");
        show(&format!("peak MB of {name}"), large, AtMost(256.0), detail);
    }
}

/// The guest is generated C, in which each function has ten blocks or so, and each runs once.
pub fn sites(shop: &Shop) {
    const FUNCTIONS: usize = 20_000;
    let test = |bit| format!("    if (x >> {bit} & 1)\n        sum += x * {bit};\n");
    let function = |index| format!("void function_{index}(long x)\n{{\n{}}}\n", String::from_iter((2..7).map(test)));
    let (functions, calls) =
        ((0..FUNCTIONS).map(function), (0..FUNCTIONS).map(|index| format!("function_{index}(sum);\n")));
    let [functions, calls] = [String::from_iter(functions), String::from_iter(calls)];
    std::fs::write(shop.path("sites.c"), format!("volatile long sum = 5;\n{functions}void _start(void) {{\n{calls}}}"))
        .unwrap();
    shop.gcc("-O0 -g -nostdlib -static -no-pie sites.c -o sites.elf");
    let peak = |flags: &[&str]| peak(shop, shop.guestflow(&["run", "sites.elf", "--ring", "3"]).args(flags));
    let (unprobed, probed) = (peak(&[]), peak(&["-p", "*", "--when", "blocks"]));
    let sites = Recording::open(shop.path("trace.gflow")).unwrap().accounts()[0].armed;
    let detail = format!("{probed:.0} MB for {sites} sites, {unprobed:.0} MB for none");
    show("KB of memory per site", (probed - unprobed) * 1e3 / sites as f64, AtMost(1.0), detail);
}

fn record(shop: &Shop, calls: u64) {
    Trace::new(shop, &shop.guest("PLAIN", calls), "3").probed(&format!("mechanism = 'jump', {TWO_REGISTERS}"), 1);
}

pub fn queries(shop: &Shop) {
    record(shop, SMALL);
    let size = shop.path("trace.gflow").metadata().unwrap().len();
    show("bytes per record of two registers", size as f64 / SMALL as f64, AtMost(6.0), "");

    run(&mut shop.guestflow(&["export", "trace.gflow", "-o", "records.jsonl"]));
    let program = "reduce (inputs | select(.values.rsi == \"0x1234\")) as $_ (0; . + 1)";
    let jq = run(&mut shop.command("jq", &["-n", program, "records.jsonl"]));
    assert_eq!(jq.stdout.trim(), "1");
    std::fs::remove_file(shop.path("records.jsonl")).unwrap();
    let [ours] = medians([&|| count(shop, ["--where", "rsi == 0x1234"], 1)]);
    show(
        "jq / report --where --count",
        jq.seconds / ours,
        AtLeast(20.0),
        format_args!("{} / {}", time(jq.seconds), time(ours)),
    );

    record(shop, LARGE);
    run(&mut shop.guestflow(&["export", "trace.gflow", "-o", "records.parquet"]));
    // No index can rule out a part of the file for the random register.
    let first =
        shop.run(env!("CARGO_BIN_EXE_guestflow"), &["report", "trace.gflow", "--seq", "1", "--format", "jsonl"]);
    let slot =
        serde_json::from_str::<serde_json::Value>(&first).unwrap()["values"]["rdi"].as_str().unwrap()[2..].to_owned();
    let slot = u64::from_str_radix(&slot, 16).unwrap();
    let matching = || duckdb(shop, &format!("select count(*) from 'records.parquet' where rdi = {slot}"));
    let expected = matching().1;
    let [ours, theirs, our_stats, their_stats] = medians([
        &|| count(shop, ["--where", &format!("rdi == {slot}")], expected),
        &|| matching().0,
        &|| run(&mut shop.guestflow(&["stats", "trace.gflow"])).seconds,
        &|| duckdb(shop, "select probe, addr, phase, count(*) from 'records.parquet' group by all").0,
    ]);
    for (name, ours, theirs) in [("report --where --count", ours, theirs), ("stats", our_stats, their_stats)] {
        show(
            &format!("{name} / DuckDB"),
            ours / theirs,
            AtMost(1.5),
            format_args!("{} / {}", time(ours), time(theirs)),
        );
    }
    std::fs::remove_file(shop.path("records.parquet")).unwrap();

    record(shop, HUGE);
    let recording = Recording::open(shop.path("trace.gflow")).unwrap();
    let middle = recording.records(&Filter::new().seq(HUGE / 2..)).unwrap().next().unwrap().unwrap();
    let moment = middle.time_ns();
    let at_that_moment = recording.count(&Filter::new().time_ns(moment..=moment)).unwrap();
    let [scan, by_seq, by_time] = medians([
        &|| count(shop, ["--where", "rsi == 0x1234"], 1),
        &|| count(shop, ["--seq", "500000001..500001000"], 1000),
        &|| count(shop, ["--time", &moment.to_string()], at_that_moment),
    ]);
    for (name, narrow) in [("--seq", by_seq), ("--time", by_time)] {
        let name = format!("full scan / a narrow {name}");
        show(&name, scan / narrow, AtLeast(1000.0), format_args!("{} / {}", time(scan), time(narrow)));
    }
}
