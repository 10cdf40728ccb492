//! Net times beside perf's samples of the same code.

use std::collections::HashMap;

use guestflow::{Filter, Recording};

use crate::jumps::{GUEST, build_zlib};
use crate::measure::{Target, run, show};
use crate::shop::Shop;

const TOP: usize = 5;
const ROUNDS: usize = 5;

/// Each function's percentage of the time.
type Shares = HashMap<String, f64>;

pub fn times(shop: &Shop) {
    build_zlib(shop, 300, "-DPROGRAM -o program");
    build_zlib(shop, 300, &format!("{GUEST} -o zlib.elf"));
    let rounds = [(); ROUNDS].map(|()| [sampled(shop), traced(shop)]);
    let [theirs, ours] = [0, 1].map(|side| ranked(&Vec::from_iter(rounds.iter().map(|round| &round[side]))));
    let our_share = |name: &String| ours.iter().find(|it| it.0 == *name).map_or(0.0, |it| it.1);
    let detail =
        Vec::from_iter(theirs[..TOP].iter().map(|(name, share)| format!("{name} {:.1}/{share:.1}", our_share(name))));
    let agreeing = theirs.iter().zip(&ours).take_while(|(a, b)| a.0 == b.0).count();
    show("zlib's top functions in perf's order", agreeing as f64, Target::AtLeast(TOP as f64), detail.join(", "));
    let worst = theirs[..TOP].iter().map(|(name, share)| (our_share(name) - share).abs()).fold(0.0, f64::max);
    show("their largest error in share, in points", worst, Target::None, "");
}

/// By their median share, largest first.
fn ranked(rounds: &[&Shares]) -> Vec<(String, f64)> {
    let median = |name: &String| {
        let mut shares = Vec::from_iter(rounds.iter().map(|round| round.get(name).copied().unwrap_or(0.0)));
        shares.sort_by(f64::total_cmp);
        (name.clone(), shares[shares.len() / 2])
    };
    let mut functions = Vec::from_iter(rounds[0].keys().map(median));
    functions.sort_by(|a, b| b.1.total_cmp(&a.1));
    functions
}

fn sampled(shop: &Shop) -> Shares {
    shop.run("perf", &["record", "-e", "cpu-clock:u", "-F", "10000", "-o", "perf.data", "./program"]);
    let report = shop.run("perf", &["report", "-i", "perf.data", "--stdio", "--quiet", "--sort", "symbol"]);
    let share = |line: &str| {
        let (share, name) = line.split_once('%')?;
        Some((name.split_whitespace().nth(1)?.to_owned(), share.trim().parse().ok()?))
    };
    report.lines().filter_map(share).collect()
}

fn traced(shop: &Shop) -> Shares {
    run(&mut shop.guestflow(&["run", "zlib.elf", "--ring", "3", "-p", "*", "--when", "call"]));
    let functions = Recording::open(shop.path("trace.gflow")).unwrap().stats(&Filter::new()).unwrap().functions;
    let all: u64 = functions.iter().map(|(_, calls)| calls.net_self_ns).sum();
    functions.into_iter().map(|(name, calls)| (name, 100.0 * calls.net_self_ns as f64 / all as f64)).collect()
}
