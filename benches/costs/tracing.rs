//! What a hit costs.

use guestflow::Recording;

use crate::contenders::{
    self, TWO_REGISTERS, Trace, floor, qemu_and_gdb, qemu_and_gdb_condition, qemu_and_gdb_watch, stub_and_gdb,
};
use crate::jumps::{JUMPS, jump};
use crate::measure::Target::{self, AtLeast, AtMost};
use crate::measure::{medians, medians_of, show, time};
use crate::shop::Shop;

const TRAPS: u64 = 30_000;
const PEER_HITS: u64 = 2_000;
const MANY_ROUNDS: usize = 21;
const WHENS: [(&str, u64); 3] = [("before", 1), ("after", 1), ("both", 2)];

fn trap(when: &str) -> String {
    format!("mechanism = 'trap', when = '{when}', {TWO_REGISTERS}")
}

pub fn traps(shop: &Shop) {
    let [plain, broken] = ["PLAIN", "BREAKPOINT"].map(|variant| shop.guest(variant, TRAPS));
    for ring in ["0", "3"] {
        let bare = || (floor(shop, &broken, ring, TRAPS) - floor(shop, &plain, ring, 0)) / TRAPS as f64;
        let trace = Trace::new(shop, &plain, ring);
        let [before, after, both] = WHENS.map(|(when, hits)| move || trace.cost(&trap(when), hits));
        let [bare, costs @ ..] = medians_of(MANY_ROUNDS, [&bare, &before, &after, &both]);
        for ((when, _), cost) in WHENS.into_iter().zip(costs) {
            let name = format!("trap, ring {ring}, {when} / bare exit");
            show(&name, cost / bare, AtMost(1.3), format_args!("{} / {}", time(cost), time(bare)));
        }
    }
}

pub fn exits(shop: &Shop) {
    let plain = shop.guest("PLAIN", TRAPS);
    let trace = Trace::new(shop, &plain, "0");
    let unprobed = contenders::exits(shop, &mut trace.command(None));
    for (when, _) in WHENS {
        let exits = contenders::exits(shop, &mut trace.command(Some(&trap(when)))) - unprobed;
        show(&format!("exits per trap, {when}"), exits / TRAPS as f64, AtMost(1.001), "");
    }

    let text = &std::fs::read("/usr/share/common-licenses/GPL-3").unwrap()[..2000];
    std::fs::write(shop.path("text"), text).unwrap();
    let [image, text] =
        [("IMAGE", "zlib.elf"), ("TEXT", "text")].map(|(key, name)| format!("{key}={}", shop.path(name).display()));
    shop.run("make", &["-C", concat!(env!("CARGO_MANIFEST_DIR"), "/images/zlib"), &image, &text]);
    let zlib = ["run", "zlib.elf", "--ring", "3", "--mechanism", "trap"];
    let unprobed = contenders::exits(shop, &mut shop.guestflow(&zlib));
    let exits = contenders::exits(shop, shop.guestflow(&zlib).args(["-p", "*+*"])) - unprobed;
    let hits = Recording::open(shop.path("trace.gflow")).unwrap().accounts()[0].hits as f64;
    let detail = format!("{exits} exits for {hits} hits");
    show("% of hits with a second exit, zlib saturated", 100.0 * (exits - hits) / hits, AtMost(10.0), detail);
}

pub fn peers(shop: &Shop) {
    let [few, traps, jumps, one] = [PEER_HITS, TRAPS, JUMPS, 1].map(|calls| shop.guest("PLAIN", calls));
    let peer = |accelerator| {
        (qemu_and_gdb(shop, &few, accelerator, true).end - qemu_and_gdb(shop, &few, accelerator, false).end)
            / PEER_HITS as f64
    };
    let [kvm, tcg, trapped, jumped] = medians([
        &|| peer("kvm"),
        &|| peer("tcg"),
        &|| Trace::new(shop, &traps, "0").cost(&trap("before"), 1),
        &|| Trace::new(shop, &jumps, "3").cost(&jump(TWO_REGISTERS), 1),
    ]);
    let versus = |name, theirs: f64, ours: f64, target| {
        show(name, theirs / ours, target, format_args!("{} / {}", time(theirs), time(ours)));
    };
    versus("GDB + QEMU/KVM / trap in ring 0", kvm, trapped, AtLeast(100.0));
    versus("GDB + QEMU at its best / jump", kvm.min(tcg), jumped, AtLeast(30_000.0));

    let (trace, keys) = (Trace::new(shop, &one, "0"), jump(TWO_REGISTERS));
    let peer = |accelerator| qemu_and_gdb(shop, &one, accelerator, true);
    let first = |accelerator| peer(accelerator).first_record.unwrap();
    let [kvm, tcg, ours] = medians_of(MANY_ROUNDS, [&|| first("kvm"), &|| first("tcg"), &|| trace.first_record(&keys)]);
    versus("start to first record: GDB + QEMU / guestflow", kvm.min(tcg), ours, AtLeast(5.0));
    let [kvm, tcg, ours] =
        medians_of(MANY_ROUNDS, [&|| peer("kvm").end, &|| peer("tcg").end, &|| trace.probed(&keys, 1)]);
    versus("a run of one hit: GDB + QEMU / guestflow", kvm.min(tcg), ours, Target::None);
}

pub fn bystanders(shop: &Shop) {
    let idle = shop.guest("IDLE", 1_000_000_000);
    let trace = Trace::new(shop, &idle, "3");
    let [unprobed, probed] = medians([&|| trace.unprobed(), &|| trace.probed(&jump(TWO_REGISTERS), 0)]);
    let detail = format!("{} / {}", time(probed), time(unprobed));
    show("work away from the probe / unprobed", probed / unprobed, AtMost(1.02), detail);
}

pub fn watchpoints(shop: &Shop) {
    const WATCH: &str = "watch = 'u64[watched]'";
    let [stores, few] = [TRAPS, PEER_HITS].map(|calls| shop.guest("STORE", calls));
    let [peer] = medians([&|| {
        (qemu_and_gdb_watch(shop, &few, true) - qemu_and_gdb_watch(shop, &few, false)) / PEER_HITS as f64
    }]);
    for ring in ["0", "3"] {
        let trace = Trace::new(shop, &stores, ring);
        let [trapped, watched] =
            medians_of(MANY_ROUNDS, [&|| trace.cost(&trap("before"), 1), &|| trace.cost(WATCH, 1)]);
        let detail = format!("{} / {}", time(watched), time(trapped));
        show(&format!("watchpoint, ring {ring} / trap"), watched / trapped, AtMost(2.0), detail);
        show(&format!("GDB's watch / watchpoint, ring {ring}"), peer / watched, AtLeast(20.0), time(peer));
    }
    let idle = shop.guest("IDLE", 1_000_000_000);
    let trace = Trace::new(shop, &idle, "3");
    let [unprobed, probed] = medians([&|| trace.unprobed(), &|| trace.probed(WATCH, 0)]);
    let detail = format!("{} / {}", time(probed), time(unprobed));
    show("work on other pages / unwatched", probed / unprobed, AtMost(1.02), detail);
}

pub fn breakpoints(shop: &Shop) {
    let [few, traps, jumps] = [PEER_HITS, 10 * TRAPS, JUMPS].map(|calls| shop.guest("PLAIN", calls));
    let per_hit = |run: &dyn Fn(bool) -> f64, hits| (run(true) - run(false)) / hits as f64;
    let peer =
        |accelerator| per_hit(&|is_probed| qemu_and_gdb_condition(shop, &few, accelerator, is_probed), PEER_HITS);
    let ours = |guest, ring| per_hit(&|is_probed| stub_and_gdb(Trace::new(shop, guest, ring), is_probed), guest.calls);
    let [kvm, tcg, in_ring_0, in_ring_3] =
        medians([&|| peer("kvm"), &|| peer("tcg"), &|| ours(&traps, "0"), &|| ours(&jumps, "3")]);
    let cases = [
        ("false condition, ring 0: QEMU/KVM / guestflow", kvm, in_ring_0, AtLeast(100.0)),
        ("the same: QEMU/TCG / guestflow", tcg, in_ring_0, Target::None),
        ("by a jump: QEMU at its best / guestflow", kvm.min(tcg), in_ring_3, AtLeast(10_000.0)),
    ];
    for (name, theirs, ours, target) in cases {
        show(name, theirs / ours, target, format_args!("{} / {}", time(theirs), time(ours)));
    }
}

pub fn events(shop: &Shop) {
    let plain = shop.guest("PLAIN", TRAPS);
    for (variant, event) in [("PORT", "io"), ("MMIO", "mmio")] {
        let (guest, keys) = (shop.guest(variant, TRAPS), format!("event = '{event}'"));
        for ring in ["0", "3"] {
            let trace = Trace::new(shop, &guest, ring);
            let exit = || (trace.unprobed() - Trace::new(shop, &plain, ring).unprobed()) / TRAPS as f64;
            let [exit, added] = medians_of(MANY_ROUNDS, [&exit, &|| trace.cost(&keys, 1)]);
            let detail = format!("{} / {}", time(added), time(exit));
            show(&format!("{event} event, ring {ring} / its exit"), added / exit, AtMost(0.25), detail);
        }
    }
}

pub fn scaling(shop: &Shop) {
    let plain = shop.guest("PLAIN", TRAPS);
    for ring in ["0", "3"] {
        let trace = Trace::new(shop, &plain, ring);
        let [one, two] =
            [1, 2].map(|cpus| move || (cpus * TRAPS) as f64 / Trace { cpus, ..trace }.probed(&trap("before"), 1));
        let [one, two] = medians([&one, &two]);
        let name = format!("traps a second, ring {ring}: 2 vCPUs / 1");
        show(&name, two / one, Target::None, format_args!("{two:.0} / {one:.0}"));
    }
}
