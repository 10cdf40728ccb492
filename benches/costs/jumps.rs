//! What a hit costs when it stays in the guest.

use guestflow::Recording;

use crate::contenders::{TWO_REGISTERS, Trace, uftrace};
use crate::measure::Target::{self, AtMost};
use crate::measure::{medians, run, show, time};
use crate::shop::{SOURCES, Shop};

pub const JUMPS: u64 = 50_000_000;
const CALLS: u64 = 10_000_000;
const TRAPS: u64 = 30_000;
const CALL: &str = "when = 'call', capture = ['rdi', 'rsi'], capture_return = ['rax']";
pub const GUEST: &str = "-ffreestanding -fno-pic -nostdlib -static -no-pie -Wl,-e,entry";

pub fn jump(keys: &str) -> String {
    format!("mechanism = 'jump', {keys}")
}

fn versus(name: &str, cost: f64, other: f64, target: Target) {
    show(name, cost / other, target, format_args!("{} / {}", time(cost), time(other)));
}

pub fn jumps(shop: &Shop) {
    let [plain, logging, spread, idlers] = ["PLAIN", "TRAMPOLINE", "SITES", "IDLERS"].map(|it| shop.guest(it, JUMPS));
    let (trace, requests) = (Trace::new(shop, &plain, "3"), shop.requests("REQUESTS", "", JUMPS));
    let [trampoline, filtered, counted, recorded, beside_idle, over_sites, with_pointer] = medians([
        &|| (Trace::new(shop, &logging, "3").unprobed() - trace.unprobed()) / JUMPS as f64,
        &|| trace.cost(&jump(&format!("if = 'rdi == 0 && rsi > 4096', {TWO_REGISTERS}")), 1),
        &|| trace.cost(&jump("count_only = true"), 1),
        &|| trace.cost(&jump(TWO_REGISTERS), 1),
        &|| Trace { idle_cpus: 3, ..Trace::new(shop, &idlers, "0") }.cost(&jump(TWO_REGISTERS), 1),
        &|| Trace::new(shop, &spread, "3").cost(&jump(TWO_REGISTERS), 1),
        &|| Trace::new(shop, &requests, "3").cost(&jump("capture = ['rdi', 'rsi', 'p->len', 'str(p->name, 16)']"), 1),
    ]);
    versus("jump, false condition / trampoline", filtered, trampoline, AtMost(1.0));
    versus("jump, count_only / trampoline", counted, trampoline, AtMost(1.0));
    versus("jump, recorded / trampoline", recorded, trampoline, AtMost(2.5));
    versus("beside 3 idle vCPUs / recorded", beside_idle, recorded, AtMost(1.3));
    versus("over 100 sites / recorded", over_sites, recorded, AtMost(1.3));
    versus("with p->len and a string / recorded", with_pointer, recorded, AtMost(2.0));
}

pub fn calls(shop: &Shop) {
    let (guest, source) = (shop.requests("REQUESTS", "", CALLS), format!("{SOURCES}/requests.c"));
    let flags = format!("-O2 -DPROGRAM -DCALLS={CALLS}ul {source}");
    shop.gcc(&format!("{flags} -o program"));
    shop.gcc(&format!("{flags} -pg -mfentry -o instrumented"));
    let [ours, theirs] = medians([&|| Trace::new(shop, &guest, "3").cost(&jump(CALL), 2), &|| {
        let (seconds, calls) = uftrace(shop, "--no-libcall -A work@arg1,arg2 -R work@retval ./instrumented");
        assert_eq!(calls, CALLS);
        (seconds - run(&mut shop.command("./program", &[])).seconds) / CALLS as f64
    }]);
    versus("a call with arguments and result / uftrace", ours, theirs, AtMost(0.5));

    build_zlib(shop, 300, "-DPROGRAM -o program");
    build_zlib(shop, 300, &format!("{GUEST} -o zlib.elf"));
    let ours = |probe: &[&str]| run(shop.guestflow(&["run", "zlib.elf", "--ring", "3"]).args(probe)).seconds;
    let [ours, theirs] = medians([&|| 1.0 / ours(&[]) * ours(&["-p", "*", "--when", "call"]), &|| {
        uftrace(shop, "-P . ./program").0 / run(&mut shop.command("./program", &[])).seconds
    }]);
    let our_calls = Recording::open(shop.path("trace.gflow")).unwrap().record_count() / 2;
    let detail = format!("{ours:.2} for {our_calls} calls / {theirs:.2} for {}", uftrace(shop, "-P . ./program").1);
    show("slowdown of zlib's every call / uftrace's", ours / theirs, AtMost(1.0), detail);
}

pub fn build_zlib(shop: &Shop, rounds: u64, flags: &str) {
    let source = format!("-DTEXT=\"/usr/share/common-licenses/GPL-3\" {SOURCES}/zlib.c -l:libz.a");
    shop.gcc(&format!("-O2 -DROUNDS={rounds} {source} {flags}"));
}

pub fn kernels(shop: &Shop) {
    let high = format!("-DNO_LOAD -DOWN_TABLES=0xffffffff80000000 -mcmodel=kernel -T {SOURCES}/higher_half.ld");
    for (name, keys, hits, calls) in [("a record", TWO_REGISTERS, 1, JUMPS), ("a call", CALL, 2, CALLS)] {
        let (high, low) = (shop.requests("HIGH", &high, calls), shop.requests("NO_LOAD", "", calls));
        let [high, low] = medians([&|| Trace::new(shop, &high, "0").cost(&jump(keys), hits), &|| {
            Trace::new(shop, &low, "3").cost(&jump(keys), hits)
        }]);
        versus(&format!("{name} on the guest's tables / on the VMM's"), high, low, AtMost(1.3));
    }
    let [few, many] = [TRAPS, CALLS].map(|calls| shop.requests("FRAMES", "-fno-omit-frame-pointer", calls));
    let [trapped, jumped] =
        medians([&|| Trace::new(shop, &few, "3").cost("mechanism = 'trap', stack = 8", 1), &|| {
            Trace::new(shop, &many, "3").cost(&jump("stack = 8"), 1)
        }]);
    versus("a stack by a trap / by a jump", trapped, jumped, Target::None);
}

pub fn branches(shop: &Shop) {
    let cost = |rounds: u64, has_jumps: bool| {
        build_zlib(shop, rounds, &format!("{GUEST} -o zlib.elf"));
        let flow = format!("[flow]\nranges = ['*']\nsource = 'software'\njumps = {has_jumps}");
        std::fs::write(shop.path("flow.toml"), flow).unwrap();
        let seconds = |flags: &[&str]| run(shop.guestflow(&["run", "zlib.elf", "--ring", "3"]).args(flags)).seconds;
        let added = -seconds(&[]) + seconds(&["-c", "flow.toml"]);
        assert_eq!(Recording::open(shop.path("trace.gflow")).unwrap().notes(), [""; 0]);
        added / rounds as f64
    };
    let [trapped, jumped] = medians([&|| cost(1, false), &|| cost(30, true)]);
    versus("zlib's branch trace by traps / by jumps", trapped, jumped, Target::AtLeast(100.0));
}
