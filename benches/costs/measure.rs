//! Timing whole processes, and printing what came of it.

use std::io::{BufRead, BufReader, Read};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

const ROUNDS: usize = 5;

pub struct Finished {
    pub seconds: f64,
    pub stdout: String,
}

/// Runs `command`, which must succeed.
pub fn run(command: &mut Command) -> Finished {
    let (started, mut stdout) = (Instant::now(), String::new());
    let mut errors = tempfile::tempfile().unwrap();
    let child = command.stdin(Stdio::null()).stdout(Stdio::piped()).stderr(errors.try_clone().unwrap()).spawn();
    let mut child = child.unwrap_or_else(|error| panic!("{command:?}: {error}"));
    child.stdout.take().unwrap().read_to_string(&mut stdout).unwrap();
    let (status, seconds) = (child.wait().unwrap(), started.elapsed().as_secs_f64());
    std::io::Seek::rewind(&mut errors).unwrap();
    assert!(status.success(), "{command:?}: {status}\n{}", std::io::read_to_string(errors).unwrap());
    Finished { seconds, stdout }
}

/// Runs `command` to its end. Returns how many of its lines contain `word`, and the seconds from `started` to the first.
pub fn lines_with(mut command: Command, word: &str, started: Instant) -> (u64, Option<f64>) {
    let (reader, writer) = std::io::pipe().unwrap();
    let mut child = command.stdin(Stdio::null()).stdout(writer.try_clone().unwrap()).stderr(writer).spawn().unwrap();
    // It holds the pipe open.
    drop(command);
    let lines = BufReader::new(reader).lines();
    let times = Vec::from_iter(lines.filter(|line| line.as_ref().unwrap().contains(word)).map(|_| started.elapsed()));
    child.wait().unwrap();
    (times.len() as u64, times.first().map(Duration::as_secs_f64))
}

/// The median of each contender, which take turns so that a drift of the machine hits them alike.
pub fn medians<const N: usize>(contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    medians_of(ROUNDS, contenders)
}

/// As [`medians`], for a difference that is small beside the noise.
pub fn medians_of<const N: usize>(rounds: usize, contenders: [&dyn Fn() -> f64; N]) -> [f64; N] {
    let rounds = Vec::from_iter((0..rounds).map(|_| contenders.map(|contender| contender())));
    std::array::from_fn(|index| {
        let mut values = Vec::from_iter(rounds.iter().map(|round| round[index]));
        values.sort_by(f64::total_cmp);
        values[values.len() / 2]
    })
}

pub fn time(seconds: f64) -> String {
    let (scale, unit) =
        [(1.0, "s"), (1e3, "ms"), (1e6, "us")].into_iter().find(|it| seconds * it.0 >= 1.0).unwrap_or((1e9, "ns"));
    format!("{:.1} {unit}", seconds * scale)
}

pub enum Target {
    AtMost(f64),
    AtLeast(f64),
    None,
}

/// Prints a figure, how it stands to its target, and what it was made from.
pub fn show(name: &str, figure: f64, target: Target, detail: impl std::fmt::Display) {
    let verdict = |is_met| if is_met { "met" } else { "MISSED" };
    let target = match target {
        Target::AtMost(limit) => format!("<= {limit} {}", verdict(figure <= limit)),
        Target::AtLeast(limit) => format!(">= {limit} {}", verdict(figure >= limit)),
        Target::None => String::new(),
    };
    let decimals = if figure < 100.0 { 2 } else { 0 };
    println!("  {name:<46} {figure:>8.decimals$}  {target:<16} {detail}");
}
