//! The decoder against libipt, and against what the packets mean by Intel's manual.

use std::fs;

use fastrand::Rng;
use guestflow::VirtAddr;
use guestflow::pt::{Event, Import, Kind, Sideband, SidebandEvent, SidebandLog};

use crate::imports::{PerfData, assert_packets_match_perf};
use crate::machine::{BASE, Machine, Program};
use crate::readers::{assert_same, hex, libipt, output};
use crate::support::{Raw, addresses, items, json_lines, line, lines};

/// 1000: nop; 1001: jz 1004; 1003: nop; 1004: call 100c; 1009: jmp rax; 100b: nop; 100c: nop; 100d: ret;
/// 100e: vmresume; 1011: jmp 1011
pub const CODE: &[u8] = b"\x90\x74\x01\x90\xe8\x03\0\0\0\xff\xe0\x90\x90\xc3\x0f\x01\xc3\xeb\xfe";
const START: &str = "psb; mode 40; fup 1000 3; psbend";

pub fn seeded(seed: u64, modes: &[u64], instructions: usize) -> (Raw, Vec<u64>) {
    let program = Program::new(&mut Rng::with_seed(seed), modes, 6, false);
    let machine = Machine::run(&program, seed, instructions, false);
    (Raw::new(&machine.script, &program.bytes), machine.ran)
}

/// The lines that libipt.c would print, from a perf.data file with its clocks.
fn as_libipt(raw: &Raw) -> Vec<String> {
    let mut data = PerfData::new();
    data.trace(0, None, 0, &fs::read(raw.path("trace.pt")).unwrap());
    let import = Import::new(data.write(raw)).image(raw.path("code.bin")).load_address(VirtAddr(BASE));
    let lines = items(&import.read().unwrap(), 0).into_iter().flat_map(|item| match item.kind {
        Kind::Event(Event::Status(..) | Event::Mode(_) | Event::Paging(_)) => vec![],
        Kind::Event(Event::Interrupt(_)) => vec![line(&item), format!("time {}", item.time_ns)],
        _ => vec![line(&item)],
    });
    lines.collect()
}

pub fn seeded_streams_decode_as_libipt_decodes_them() {
    let mut kinds = std::collections::BTreeSet::new();
    for seed in 0..24 {
        let (raw, ran) = seeded(seed, &[16, 32, 64], 6000);
        assert_same(&addresses(&items(&raw.import(0), 0)), &ran, &format!("with seed {seed}, the path"));
        let expected = Vec::from_iter(raw.libipt("flow", 0).lines().map(String::from));
        assert_same(&as_libipt(&raw), &expected, &format!("with seed {seed}, libipt"));
        kinds.extend(
            fs::read_to_string(raw.path("script"))
                .unwrap()
                .lines()
                .map(|line| line.split(' ').next().unwrap().to_owned()),
        );
    }
    // All that libipt can encode but CYC, which has a test of its own.
    assert_eq!(kinds.len(), 25, "{kinds:?}");
}

pub fn packets_start_where_libipt_says() {
    let (raw, _) = seeded(99, &[64], 20_000);
    raw.import(0);
    let ours = json_lines(&mut raw.guestflow(&["flow", "trace.gflow", "--packets", "--format", "jsonl"]));
    let theirs = output(libipt().arg("packets").arg(raw.path("trace.pt")));
    let offsets = Vec::from_iter(ours.iter().map(|packet| packet["offset"].as_u64()));
    assert_same(&offsets, &Vec::from_iter(theirs.lines().map(hex)), "the offset");
}

pub fn cycles_give_the_time_that_libipt_gives() {
    let mut random = Rng::with_seed(5);
    let mut script = String::from("psb; tsc 100000; cbr 18; mode 40; fup 1000 3; psbend");
    for round in 0..200 {
        // Multiples of four, which both scale without rounding.
        script += &format!("; cyc {:x}; fup 1001 1; tip 1000 1", random.u64(1..2 << (round % 30)) * 4);
        script += ["", "; cbr 30", "", "; cbr 6", "; cbr 18"][round % 5];
        script += &if round % 5 % 2 == 1 || round % 5 == 4 {
            format!("; tsc {:x}", (round as u64 + 1) << 40)
        } else {
            String::new()
        };
    }
    let raw = Raw::new(&(script + "; fup 1001 1; pgd"), CODE);
    assert_same(&as_libipt(&raw), &Vec::from_iter(raw.libipt("flow", 0).lines().map(String::from)), "the time");
}

pub fn errata_are_allowed_for_by_model() {
    let end = "fup 1001 1; pgd";
    // The model, the packets, what they mean, and whether they mean that on any model.
    for (model, script, expected, is_harmless) in [
        (0x3d, format!("psb; mode 40; fup 100b 3; psbend; pge 1000 3; {end}"), "enabled, 0x1000, suspended", false),
        (
            0x3d,
            format!("psb; mode 40; tsx 1; fup 1009 3; psbend; tip 100b 1; tsx 0 1; fup 1003 1; tip 1000 1; {end}"),
            "0x1009?, transaction aborts, interrupt to 0x1000, 0x1000, suspended",
            false,
        ),
        (0x4e, format!("{START}; cyc 3e; cyc 1e; pad; fup 1000 3; {end}"), "overflow, 0x1000, suspended", false),
        (0x4e, format!("{START}; ovf; tip 1000 3; {end}"), "overflow, 0x1000, suspended", true),
        (0x4e, "psb; mode 40; fup 100e 3; psbend; fup 100e 1; pgd".into(), "0x100e, disabled", false),
        (
            0x5c,
            format!("{START}; ovf; pgd 1003 3; mode 40; pge 1000 3; {end}"),
            "overflow, enabled, 0x1000, suspended",
            true,
        ),
        (
            0x5c,
            format!("{START}; ovf; fup 1003 3; mode 40; pge 1000 3; {end}"),
            "overflow, enabled, 0x1000, suspended",
            false,
        ),
    ] {
        let raw = Raw::new(&script, CODE);
        assert_eq!(Vec::from_iter(raw.libipt("flow", model).lines()).join(", "), expected, "libipt, for {script}");
        assert_eq!(lines(&raw.import(model), 0), expected, "{script}");
        assert_eq!(lines(&raw.import(0), 0) == expected, is_harmless, "{script}");
    }
    // This TMA has a byte too many, which would read as a branch.
    let raw = Raw::new(&format!("psb; pip 5000 1; tsc 9; tma 1 1; byte 6; mode 40; fup 1000 3; psbend; {end}"), CODE);
    assert_eq!(lines(&raw.import(0x55), 0), "0x1000, suspended");
    assert_ne!(lines(&raw.import(0x4e), 0), "0x1000, suspended");
}

pub fn packets_newer_than_libipt_read_as_in_perf() {
    let bytes = |text: &str| String::from_iter(text.split(' ').map(|byte| format!("; byte {byte}")));
    let blocks = bytes("02 63 81 0c 01 02 03 04 02 63 02 14 01 02 03 04 05 06 07 08 02 b3");
    let (fault, iret) = (bytes("02 53 00 aa 0b f0 00 00 00 00 00 02 13 01 0e"), bytes("02 13 82 00"));
    let script = format!("{START}{blocks}; fup 1000 1; tnt8 0 1{fault}; fup 1004 1; tip 100b 1{iret}; fup 100c 1");
    let raw = Raw::new(&format!("{script}{}; fup 100d 1; fup 100d 1; pgd", bytes("99 05")), CODE);
    let mut data = PerfData::new();
    data.trace(0, None, 0, &fs::read(raw.path("trace.pt")).unwrap());
    assert_packets_match_perf(&data.write(&raw));
    assert_eq!(
        lines(&raw.import(0), 0),
        "BBP 0x1, BIP 0x4030201, BBP 0x2, BIP 0x807060504030201, BEP 0x1, 0x1000, 0x1001, EVD 0xf00baa, CFE 0x1, \
         0x1003, interrupt to 0x100b, 0x100b, CFE 0x2, 0x100c, suspended"
    );
    // TRIG is newer than perf too.
    let raw = Raw::new(&format!("{START}{}; fup 1000 1; fup 1001 1; pgd", bytes("d9 00 1a d9 c0 a1 02 00")), CODE);
    assert_eq!(lines(&raw.import(0), 0), "TRIG 0x1a, TRIG 0xa1, 0x1000, suspended");
}

pub fn the_host_is_skipped_and_probed_branches_are_put_back() {
    struct Probe;
    impl Sideband for Probe {
        fn read(&mut self, log: &mut SidebandLog) -> guestflow::Result<()> {
            log.push(0, SidebandEvent::Probed(VirtAddr(0x1001)));
            Ok(())
        }
    }
    // The host runs at an address that the guest has too. It emulates the first `nop`, and carries out the `jz`.
    let host = "pip 9000 0; tip 1000 1; tnt8 5 3; psb; pip 9000 0; mode 40; fup 1003 3; psbend; tip 7777 1; pip 5000 1";
    let script = format!("psb; pip 5000 1; mode 40; fup 1000 3; psbend; fup 1000 1; {host}; tip 1001 1");
    let raw =
        Raw::new(&format!("{script}; fup 1001 1; pip 9000 0; pgd; pip 5000 1; pge 1004 1; fup 100d 1; pgd"), CODE);
    let recording = raw.import(0);
    let mut trace = recording.branch_trace().unwrap();
    trace.add_sideband(&mut Probe).unwrap();
    assert_eq!(
        Vec::from_iter(trace.stream(0).unwrap().cursor().map(|item| line(&item))).join(", "),
        "vm exit, 0x1000, vm entry, suspended, vm exit, 0x1001, enabled, vm entry, 0x1004, 0x100c, suspended"
    );
    assert!(!lines(&recording, 0).contains("0x1001"));
}

pub fn decoding_goes_on_after_each_kind_of_loss() {
    let end = "fup 1001 1; pgd";
    for (script, expected) in [
        (format!("psb; mode 40; fup 5000 3; psbend; tnt8 1 1; tip 6000 1; tip 1000 1; {end}"), "missing code"),
        (format!("{START}; byte c9; tnt8 1 1; {START}; {end}"), "bad packet at offset 0x1b"),
        (format!("{START}; tip 1000 1; {end}"), "the trace before offset 0x1e does not fit the code"),
        (format!("psb; mode 40; fup 1011 3; psbend; tip 1000 1; {end}"), "0x1011, endless loop"),
        (format!("psb; mode 40; fup 1012 3; psbend; tip 1000 1; {end}"), "bad instruction"),
        (format!("byte 2; byte 82; tnt8 1 1; byte 2; byte 82; {START}; ovf; fup 1000 3; {end}"), "overflow"),
    ] {
        assert_eq!(lines(&Raw::new(&script, CODE).import(0), 0), format!("{expected}, 0x1000, suspended"), "{script}");
    }
}

pub fn damaged_streams_neither_panic_nor_hang() {
    let ((raw, ran), mut random) = (seeded(7, &[16, 32, 64], 2000), Rng::with_seed(7));
    let (whole, code) = (fs::read(raw.path("trace.pt")).unwrap(), fs::read(raw.path("code.bin")).unwrap());
    for round in 0..300 {
        let (mut bytes, mut code) = (whole.clone(), code.clone());
        match round % 4 {
            0 => bytes.truncate(random.usize(16..bytes.len())),
            1 => (0..20).for_each(|_| bytes[random.usize(18..whole.len())] = random.u8(..)),
            2 => {
                bytes = (0..50)
                    .flat_map(|_| {
                        whole[..40]
                            .iter()
                            .copied()
                            .chain(std::iter::repeat_with(|| random.u8(..)).take(30))
                            .collect::<Vec<_>>()
                    })
                    .collect()
            }
            _ => random.fill(&mut code),
        }
        fs::write(raw.path("trace.pt"), bytes).unwrap();
        fs::write(raw.path("code.bin"), code).unwrap();
        let import = Import::new(raw.path("trace.pt")).image(raw.path("code.bin")).load_address(VirtAddr(BASE));
        let recording = import.cpu(6, [0, 0x3d, 0x4e, 0x55, 0x5c][round % 5], 0).read().unwrap();
        let found = addresses(&items(&recording, 0));
        assert_eq!(recording.branch_trace().unwrap().stream(0).unwrap().counts().instructions, found.len() as u64);
        assert!(
            round % 4 != 0 || round % 5 != 0 || ran.starts_with(&found),
            "a cut stream made up instructions in round {round}"
        );
    }
}

pub fn after_damage_the_next_psb_gives_what_libipt_gives() {
    let (psb, mut forged_guests) = ([0x02, 0x82].repeat(8), 0);
    for seed in 0..4 {
        let ((raw, _), mut random) = (seeded(seed, &[16, 32, 64], 3000), Rng::with_seed(seed));
        let whole = fs::read(raw.path("trace.pt")).unwrap();
        let starts = output(libipt().arg("packets").arg(raw.path("trace.pt")));
        let starts = starts.lines().map(|line| hex(line).unwrap() as usize);
        let syncs = Vec::from_iter(starts.filter(|start| whole[*start..].starts_with(&psb)).skip(1).take(4));
        assert!(syncs.len() > 1, "{syncs:?}");
        for sync in syncs {
            fs::write(raw.path("trace.pt"), &whole[sync..]).unwrap();
            let lines = raw.libipt("flow", 0);
            let expected =
                Vec::from_iter(lines.lines().filter_map(|line| hex(line.strip_prefix("0x")?.trim_end_matches('?'))));
            assert!(!lines.contains("error") && !expected.is_empty());
            for round in 0..96 {
                // Damage just before the PSB has the best chance to reach into it.
                let (mut before, reach) = (whole[..sync].to_vec(), [3, 12, 100][round % 3].min(sync - psb.len()));
                let at = sync - random.usize(1..=reach);
                match round % 4 {
                    0 => before.truncate(at),
                    1 => before[at] ^= 1 << random.u8(..8),
                    2 => before[at] = random.u8(..),
                    _ => random.fill(&mut before[at..]),
                }
                fs::write(raw.path("trace.pt"), [&before, &whole[sync..]].concat()).unwrap();
                let import = Import::new(raw.path("trace.pt")).image(raw.path("code.bin")).load_address(VirtAddr(BASE));
                let found = items(&import.read().unwrap(), 0);
                // Damage can make a sound trace of a guest, whose host is skipped. libipt skips no host.
                if found.iter().any(|item| matches!(item.kind, Kind::Event(Event::VmEntry | Event::VmExit))) {
                    forged_guests += 1;
                    assert!(forged_guests <= 8, "damage passes for a guest too often");
                    continue;
                }
                let found = addresses(&found);
                let what = format!("with seed {seed}, in round {round} before {sync:#x}, the path");
                assert_same(&found[found.len().saturating_sub(expected.len())..], &expected, &what);
            }
        }
    }
}
