//! Compares decoding a branch trace to blocks with libipt's block decoder, on one core.

// The tests use more of these modules than this does.
#![allow(dead_code)]

#[path = "../tests/branch_traces/machine.rs"]
mod machine;
#[path = "../tests/branch_traces/readers.rs"]
mod readers;
#[path = "../tests/branch_traces/support.rs"]
mod support;

use std::hint::black_box;
use std::time::Instant;

use guestflow::Recording;

const INSTRUCTIONS: usize = 20_000_000;
/// The stream is this many runs of that length, each with a seed of its own.
const RUNS: u64 = 6;
const FUNCTIONS: usize = 400;
const ROUNDS: usize = 5;

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let program = machine::Program::new(&mut fastrand::Rng::with_seed(1), &[64], FUNCTIONS, true);
    let runs = (0..RUNS).map(|seed| machine::Machine::run(&program, seed, INSTRUCTIONS, true));
    let (scripts, counts): (String, Vec<_>) = runs.map(|run| (run.script, run.ran.len() as u64)).unzip();
    let (raw, expected) = (support::Raw::new(&scripts, &program.bytes), counts.iter().sum::<u64>());
    raw.import(0);

    let (mut ours, mut theirs) = (Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        // Our time includes checking and expanding the file; libipt's starts with the packets in memory.
        let started = Instant::now();
        let recording = Recording::open(raw.path("trace.gflow"))?;
        let trace = recording.branch_trace()?;
        let blocks = trace.stream(0).ok_or("no stream")?.blocks();
        let count: u64 = blocks.map(|block| u64::from(black_box(block).instructions)).sum();
        ours.push(started.elapsed().as_secs_f64());

        let answer = raw.libipt("blocks", 0);
        let (their_count, seconds) = answer.trim().split_once(' ').ok_or("no answer")?;
        theirs.push(seconds.parse()?);
        assert_eq!((count, their_count.parse()?), (expected, expected), "the decoders must count what ran");
    }
    let [ours, theirs] = [ours, theirs].map(|mut seconds| {
        seconds.sort_by(f64::total_cmp);
        seconds[ROUNDS / 2]
    });
    println!(
        "decoding {expected} instructions to blocks: {ours:.3} s, libipt {theirs:.3} s; ratio {:.2}",
        theirs / ours
    );
    Ok(())
}
