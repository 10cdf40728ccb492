//! A guest can end its own run and nothing more. Each guest here follows from a seed.

use std::fs;

use fastrand::Rng;
use tempfile::NamedTempFile;

use crate::harness::Ring::Ring3;
use crate::harness::{Guest, Trial, scaled, skip_unless};

pub fn tests() -> Vec<Trial> {
    tests![random_binaries[0, 1], random_kernels[0, 1], a_flood_does_not_grow_memory]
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
