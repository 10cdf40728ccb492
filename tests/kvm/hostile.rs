//! A guest can end its own run and nothing more. Each random guest here follows from a seed.

use std::fs;

use fastrand::Rng;
use tempfile::NamedTempFile;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, host, number, scaled, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![random_binaries[0, 1], random_kernels[0, 1], a_flood_does_not_grow_memory,
        an_overrun_of_ram_is_a_crash_at_its_instruction[Ring0, Ring3],
        so_it_is_on_the_guests_own_tables[Ring0, Ring3],
        so_is_a_write_to_guestflows_memory["page_tables", "generated_code", "log"],
        an_emulated_write_is_stopped_too,
        descriptor_tables_are_closed_and_page_tables_open_to_a_guest_that_looks_for_them,
        damage_to_the_log_invents_nothing_and_is_reported["head", "entries"],
    ]
}

const GUEST_MEMORY: u64 = 8 << 20;
/// Far more than guestflow needs beside the guest's RAM.
const OWN_MEMORY: u64 = 96 << 20;

/// A quarter of the thousand guests.
fn seeds(batch: u64) -> impl Iterator<Item = u64> {
    batch * 250..batch * 250 + scaled(250)
}

/// Runs `guest` and gives its number of hits.
fn survive(guest: Guest, seed: u64) -> u64 {
    let in_bochs = std::env::var_os("GUESTFLOW_PLACE").is_some_and(|place| place == "intel");
    skip_unless(!in_bochs, "under Bochs, the host cannot interrupt a guest that spins with IF clear");
    let run = guest.flag("--memory", GUEST_MEMORY.to_string()).timeout("40ms").run();
    let reason = run.info["end"]["reason"].as_str().unwrap_or("error");
    assert!(run.code >= 0 && reason != "error" && run.info["complete"] == true, "seed {seed}: {}", *run);
    assert!(run.peak_memory < GUEST_MEMORY + OWN_MEMORY, "seed {seed} took {} bytes", run.peak_memory);
    run.account("any", ["hits"])[0]
}

fn probe(sites: impl Iterator<Item = String>) -> String {
    let captures = ["rax", "xmm1", "u64[rsp]", "str(rdi)", "bytes(rsi, cl)", "phys(rbx, 8)", "u8[rdx / rcx]"];
    format!("name = 'any', when = 'both', capture = {captures:?}, at = {:?}", Vec::from_iter(sites))
}

fn random_binaries(batch: u64) {
    const LOAD_ADDRESS: usize = 0x8000;
    let mut hits = 0;
    for seed in seeds(batch) {
        let mut random = Rng::with_seed(seed);
        // Runs of nops, long enough to end any instruction, give each probe a true start.
        let (mut code, mut sites) = (Vec::new(), Vec::new());
        for _ in 0..32 {
            sites.push(format!("{:#x}", LOAD_ADDRESS + code.len()));
            code.extend((0..random.usize(1..8)).map(|_| random.u8(..)));
            code.extend([0x90; 15]);
        }
        let image = NamedTempFile::with_suffix(".bin").unwrap();
        fs::write(&image, code).unwrap();
        let guest = Guest::new(image.path().to_str().unwrap())
            .flag("--flat", ["real", "protected", "long"][seed as usize % 3])
            .flag("--load-address", LOAD_ADDRESS.to_string())
            .cpus(random.u64(1..=2));
        hits += survive(guest.probe(probe(sites.into_iter())), seed);
    }
    assert!(hits > 0, "no guest reached a probe");
}

fn random_kernels(batch: u64) {
    let mut hits = 0;
    for seed in seeds(batch) {
        let mut random = Rng::with_seed(seed);
        let guest = Guest::new("hostile").input(random.u64(..).to_le_bytes());
        let in_arena = (0..256).filter(|_| random.u8(..4) == 0).map(|offset| format!("arena+{offset}"));
        hits += survive(guest.probe(probe(in_arena.chain(["bump".into(), "entry".into()]))), seed);
    }
    assert!(hits > 0, "no guest reached a probe");
}

fn a_flood_does_not_grow_memory() {
    let flood = |timeout| {
        let guest = Guest::plain("ends", Ring3).input("f").timeout(timeout);
        let run = guest.probe("at = 'bump', capture = ['bytes(0x100000, 8192)']").run();
        run.assert_end("timeout", 124);
        (run.peak_heap, run.account("bump", ["recorded"])[0] * 8192)
    };
    let ((short_peak, short_volume), (long_peak, long_volume)) = (flood("1s"), flood("4s"));
    let allowed = short_peak + (8 << 20) + long_volume.saturating_sub(short_volume) / 8;
    assert!(long_peak < allowed, "from {short_peak} to {long_peak} bytes, while recording {long_volume}");
}

/// Where the manual says that a vCPU sees its log.
const LOG: u64 = 0x7e80_0000_0000;

fn astray(ring: Ring, kind: u8, byte: u8, addr: u64, length: u64) -> Guest {
    let guest = Guest::plain("writes_astray", ring).flag("--memory", GUEST_MEMORY.to_string());
    let guest = guest.input([kind, byte]).input(addr.to_le_bytes()).input(length.to_le_bytes());
    guest.probe("at = 'bump', capture = ['rsi'], mechanism = 'jump'")
}

/// Asserts a crash by a write to `addr`, and gives the address of the instruction that gets the blame.
#[track_caller]
fn blamed(run: &Run, addr: u64) -> u64 {
    run.assert_end("crash", 134);
    assert_contains(&run.stderr, &[&format!("stray write to physical {addr:#x},")]);
    number(&run.info["end"]["crash"]["addr"])
}

/// As `blamed`, for a write that no page fault stops. A host that emulates it can only report the next instruction.
#[track_caller]
fn assert_blames(run: &Run, addr: u64, instruction: u64, ring: Ring) {
    let blamed = blamed(run, addr);
    if ring == Ring0 && host().emulates_ring0 && blamed != instruction {
        assert_contains(&run.stderr, &["registers are those after it"]);
        assert!((1..=15).contains(&(blamed - instruction)));
    } else {
        assert_eq!(blamed, instruction);
    }
}

fn an_overrun_of_ram_is_a_crash_at_its_instruction(ring: Ring) {
    let run = astray(ring, b'f', 0x41, GUEST_MEMORY - 64, 128).run();
    assert_eq!(blamed(&run, GUEST_MEMORY), symbol("writes_astray", "fill"));
    assert_contains(&run.stderr, &["past the end of RAM"]);
    assert_eq!(run.ints("bump", "rsi"), Vec::from_iter(1..=100));
}

/// In ring 3 the store has a probe, so that it is guestflow that would make it.
fn so_it_is_on_the_guests_own_tables(ring: Ring) {
    let guest = Guest::kernel("overruns_ram", ring).flag("--memory", "4M");
    let run = if ring == Ring3 { guest.around(&["store"], &[]) } else { guest }.run();
    assert_blames(&run, 4 << 20, symbol("overruns_ram", "store"), ring);
    if ring == Ring3 {
        assert_eq!(run.phases("store"), ["before", "after", "before", "after", "before"]);
    }
}

fn so_is_a_write_to_guestflows_memory(part: &str) {
    let megabytes = ["page_tables", "generated_code", "log"].into_iter().zip([2, 12, 28]).find(|it| it.0 == part);
    let addr = GUEST_MEMORY + (megabytes.unwrap().1 << 20) + 0x2000;
    let run = astray(Ring3, b's', 0, addr, 1).probe("at = 'store', mechanism = 'trap'").run();
    assert_eq!(blamed(&run, addr), symbol("writes_astray", "store"));
    assert_contains(&run.stderr, &["guestflow's own memory"]);
    assert_eq!(run.ints("bump", "rsi"), Vec::from_iter(1..=100));
}

fn an_emulated_write_is_stopped_too() {
    let run = Guest::plain("finds_the_tables", Ring0).input("e").run();
    assert_eq!(blamed(&run, run.said("table")), symbol("finds_the_tables", "copy") + 1);
    assert_contains(&run.stderr, &["registers are those after it"]);
}

fn descriptor_tables_are_closed_and_page_tables_open_to_a_guest_that_looks_for_them() {
    for table in ["i", "g"] {
        let run = Guest::plain("finds_the_tables", Ring0).input(table).run();
        assert_blames(&run, run.said("table"), symbol("finds_the_tables", "store"), Ring0);
    }
    Guest::plain("finds_the_tables", Ring0).input("p").passes();
}

fn damage_to_the_log_invents_nothing_and_is_reported(part: &str) {
    // A tick empties the log, and one may come at any time: damage to entries then finds fewer, or none.
    let (start, length) = if part == "head" { (LOG, 4096) } else { (LOG + (512 << 10), 24 * 10) };
    for byte in [0, 0x41, 0xff] {
        let guest = astray(Ring3, b'f', byte, start, length);
        let run = guest.probe("at = 'count_me', count_only = true, mechanism = 'jump'").passes();
        let (steps, [counted]) = (run.ints("bump", "rsi"), run.account("count_me", ["hits"]));
        assert!(steps.is_sorted_by(|earlier, later| earlier < later), "{steps:?}");
        assert!(steps[0] >= 1 && steps.ends_with(&Vec::from_iter(102..=200)) && steps.len() >= 189, "{steps:?}");
        assert_eq!(run.stderr.contains("may be missing"), part == "head" || steps.len() < 200, "{}", run.stderr);
        assert_eq!(run.stderr.contains("hits without a record"), part == "head", "{}", run.stderr);
        assert!(if part == "head" { counted <= 200 } else { counted == 200 }, "{counted}");
    }
}
