//! Guests that were written for other loaders, and the devices that they expect.

use std::fs;

use tempfile::TempDir;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, built, number, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        a_flat_binary_starts_in_its_mode["real", "protected", "long"],
        a_flat_binary_moves_with_its_symbols,
        probes_fire_in_every_mode["elf", "nm"],
        a_high_half_kernel_is_probed_from_its_first_instruction,
        multiboot_passes_its_information["multiboot_info", "multiboot_info_64"],
        pvh_passes_its_information,
        other_vcpus_start_by_init_and_sipi,
        acpi_lists_the_cpus_and_powers_off,
        fw_cfg_gives_cpus_and_ram,
        the_apic_timer_can_be_slowed,
        serial_input_arrives_whole[Ring0, Ring3],
        unclaimed_places_read_as_ones_and_are_named[Ring0, Ring3],
    ]
}

fn a_flat_binary_starts_in_its_mode(mode: &str) {
    let bits = match mode {
        "real" => 16,
        "protected" => 32,
        _ => 64,
    };
    let site = format!("{:#x}", symbol(&format!("flat_{bits}"), "measure"));
    let run = Guest::new(&format!("flat_{bits}.bin")).flag("--flat", mode).around(&[&site], &["bl"]).run();
    run.assert_end("exit", bits / 8);
    assert_eq!(run.pair(&site).1.int("bl"), bits as u64 / 8);
}

fn a_flat_binary_moves_with_its_symbols() {
    let guest = Guest::new("flat_64.bin").flag("--flat", "long").flag("--load-address", "0x340000");
    let run =
        guest.flag("--symbols", built("flat_64.nm")).flag("--symbols-offset", "0x240000").probe("at = 'measure'").run();
    run.assert_end("exit", 8);
    assert_eq!(run.only("measure").addr, symbol("flat_64", "measure") + 0x24_0000);
}

fn probes_fire_in_every_mode(symbols: &str) {
    let sites = [
        "entry",
        "in_real_mode",
        "enable_protection",
        "far_jump",
        "in_protected_mode",
        "enable_paging",
        "in_long_mode",
    ];
    let guest = Guest::new("switches_modes.bin").flag("--flat", "real");
    let run = guest.flag("--symbols", built(&format!("switches_modes.{symbols}"))).around(&sites, &["bx", "cs"]).run();
    run.assert_end("exit", 3);
    let after = sites.map(|site| run.pair(site).1);
    assert_eq!(after.map(|record| record.addr), sites.map(|site| symbol("switches_modes", site)));
    assert_eq!(after.map(|record| record.int("bx"))[1..], [1, 1, 1, 2, 2, 3]);
    assert_eq!(after.map(|record| record.int("cs")), [0, 0, 0, 0x08, 0x08, 0x08, 0x18]);
}

fn a_high_half_kernel_is_probed_from_its_first_instruction() {
    let sites = ["entry", "enable_paging", "long_mode", "bump"];
    let run = Guest::new("high_half").around(&sites, &["paging=cr0 >> 31", "answer=u64[answer]"]).passes_unchanged();
    let before = sites.map(|site| run.pair(site).0);
    assert_eq!(before.map(|record| record.addr), sites.map(|site| symbol("high_half", site)));
    assert_eq!(before.map(|record| record.int("paging")), [0, 0, 1, 1]);
    assert_eq!([before[3].int("answer"), run.said("answer")], [40, 42]);
}

/// Runs `guest` with 64 MiB, a command line and two modules, and gives the folder that held those.
fn boot_with_modules(guest: &str) -> (Run, String) {
    let modules = TempDir::new().unwrap();
    fs::write(modules.path().join("one"), "first module\n").unwrap();
    fs::write(modules.path().join("two"), "second module\n").unwrap();
    let folder = modules.path().display().to_string();
    let run = Guest::new(guest)
        .flag("--memory", "64M")
        .flag("--cmdline", "quiet level=3")
        .flag("--initrd", format!("{folder}/one with words"))
        .flag("--initrd", format!("{folder}/two"))
        .probe("at = 'bump', when = 'after', capture = ['eax']")
        .passes();
    assert!((63 << 20..=64 << 20).contains(&run.said("usable")), "{}", run.stdout);
    assert_eq!(run.only("bump").int("eax"), if guest == "multiboot_info" { 40 } else { 42 });
    (run, folder)
}

fn multiboot_passes_its_information(guest: &str) {
    let (run, folder) = boot_with_modules(guest);
    let cmdline = format!("cmdline: {} quiet level=3\n", built(guest).display());
    let modules = format!("module: {folder}/one with words\nfirst module\nmodule: {folder}/two\nsecond module\n");
    assert_contains(&run.stdout, &[&cmdline, &modules]);
    assert!((62 << 10..=63 << 10).contains(&run.said("upper_kib")), "{}", run.stdout);
}

fn pvh_passes_its_information() {
    assert_contains(
        &boot_with_modules("pvh_info").0.stdout,
        &["cmdline: quiet level=3\nfirst module\nsecond module\n"],
    );
}

fn other_vcpus_start_by_init_and_sipi() {
    let run =
        Guest::new("starts_other_vcpus").cpus(4).probe("at = 'bump', capture = ['apic_id=u32[esp + 8]']").passes();
    let started = Vec::from_iter(run.records().iter().map(|record| (record.vcpu, record.int("apic_id"))));
    assert_eq!(started, [(1, 1), (2, 2), (3, 3)]);
}

fn acpi_lists_the_cpus_and_powers_off() {
    let run = Guest::new("reads_acpi").cpus(3).run();
    run.assert_end("power-off", 0);
    assert_eq!(["cpus", "io_apics", "local_apic"].map(|name| run.said(name)), [3, 1, 0xfee0_0000]);
}

fn fw_cfg_gives_cpus_and_ram() {
    let run = Guest::new("reads_fw_cfg").cpus(3).flag("--memory", "48M").passes();
    assert_eq!(["cpus", "max_cpus", "ram"].map(|name| run.said(name)), [3, 3, 48 << 20]);
}

fn the_apic_timer_can_be_slowed() {
    let (process, _folder) = Guest::new("times_the_apic").flag("--timer-slowdown", "100").start();
    let output = process.finish();
    skip_unless(!output.stderr.contains("needs Linux 6.11"), "this host's KVM cannot slow the timer");
    let said = |name| number(&output.stdout.lines().find_map(|line| line.strip_prefix(name)).unwrap().into());
    // 10 MHz beside ACPI's 3.58, and a count of either may be lost at each end.
    let expected = said("inner=") * 27 / 10..said("outer=") * 29 / 10;
    assert!(expected.contains(&said("counts=")), "{output}");
}

fn serial_input_arrives_whole(ring: Ring) {
    let text = "more than the port's buffer holds, größer\n".repeat(8);
    let run = Guest::plain("echoes_input", ring).input(&text).input(".").passes();
    assert_eq!(run.stdout, text.to_ascii_uppercase());
}

fn unclaimed_places_read_as_ones_and_are_named(ring: Ring) {
    let run = Guest::plain("touches_nothing", ring).passes();
    assert_eq!([run.said("port"), run.said("memory")], [0xff, 0xffff_ffff]);
    assert_contains(&run.stderr, &["0x5678", "0xe0000120"]);
}
