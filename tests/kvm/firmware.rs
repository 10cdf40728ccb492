//! Guests that the distribution's firmware and boot loaders start.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::Mutex;

use crate::harness::{Debuggee, Guest, Run, Trial, assert_contains, hex, host, rig, skip_unless, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        grub_starts_a_higher_half_kernel["bios", "uefi"],
        isolinux_unpacks_a_32_bit_kernel,
        a_kernel_from_an_iso_gets_jumps,
        a_boot_sector_reads_its_disk_and_writes_to_the_screen["ide", "virtio"],
        gdb_breaks_in_what_the_firmware_loads,
        an_efi_application_and_its_driver_are_probed["linked", "converted"],
        memtest_runs_until_its_screen_shows_a_test,
        grub_starts_linux_with_kaslr,
        a_disk_that_starts_nothing_ends_the_run,
    ]
}

/// A file of guest-tests/firmware, for which make gets these `settings`.
fn build(name: &str, settings: &[String]) -> PathBuf {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    // Two places may run side by side.
    let (_turn, place) = (ONE_AT_A_TIME.lock(), std::env::var("GUESTFLOW_PLACE").unwrap_or_default());
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join("firmware").join(place);
    let make = Command::new("make")
        .args(["-s", "-C", concat!(env!("CARGO_MANIFEST_DIR"), "/guest-tests/firmware")])
        .arg(format!("OUT={}", folder.display()))
        .args(settings)
        .arg(folder.join(name))
        .status();
    assert!(make.is_ok_and(|status| status.success()), "cannot build {name}; scripts/test installs what it needs");
    folder.join(name)
}

fn built(name: &str) -> PathBuf {
    require_fast_ring_0();
    build(name, &[])
}

fn require_fast_ring_0() {
    skip_unless(rig().is_some() || !host().emulates_ring0, "this host emulates ring 0, so firmware runs in a rig");
}

fn boot(image: PathBuf) -> Guest {
    Guest::image(image).timeout("900s")
}

fn assert_no_notes(run: &Run) {
    assert_eq!(run.info["notes"], serde_json::json!([]), "{}", **run);
}

/// Runs kernel.c, which `image` holds as `kernel`.
fn trace_kernel(image: Guest, kernel: &str) -> Run {
    let run = image
        .flag("--symbols", built(&format!("{kernel}.elf")))
        .probe("at = 'entry', capture = ['eax']")
        .probe("at = 'kmalloc', when = 'call', capture = ['size'], capture_return = ['retval'], stack = 2")
        .probe("watch = 'allocations'")
        .passes();
    assert_eq!(run.only("entry").int("eax"), run.said("magic"));
    assert_eq!(run.ints("allocations", "new"), Vec::from_iter(1..=run.said("allocations")));
    assert_eq!(run.probe("allocations")["mechanism"], "page");
    let calls = Vec::from_iter(run.of("kmalloc").chunks(2).map(|call| (call[0].int("size"), call[1].int("retval"))));
    let blocks = (0..run.said("allocations")).map(|index| (8 * (index + 1), run.said(&format!("block.{index}"))));
    assert_eq!(calls, Vec::from_iter(blocks));
    assert_eq!(run.of("kmalloc")[0].addr, symbol(built(&format!("{kernel}.nm")).to_str().unwrap(), "kmalloc"));
    assert_contains(&run.json(&["--probe", "kmalloc"])[0]["stack"][1].to_string(), &["boot_main"]);
    assert_no_notes(&run);
    run
}

fn grub_starts_a_higher_half_kernel(firmware: &str) {
    let mut guest = boot(built("grub.iso")).flag("--firmware", firmware);
    if firmware == "bios" {
        // GRUB goes in and out of real mode, whose table must not be read as gates.
        guest = guest.flag("--event", "exception");
    }
    let run = trace_kernel(guest, "kernel_64");
    assert_eq!(run.said("magic"), 0x36d7_6289);
    assert!(run.records().iter().all(|record| record.probe != "exception"));
}

fn isolinux_unpacks_a_32_bit_kernel() {
    assert_eq!(trace_kernel(boot(built("isolinux.iso")), "kernel_32").said("magic"), 0x2bad_b002);
}

fn a_kernel_from_an_iso_gets_jumps() {
    let guest = boot(built("grub.iso")).flag("--symbols", built("kernel_64.elf"));
    let run = guest.probe("at = 'kmalloc', capture = ['size', 'n=*allocations'], mechanism = 'jump'").passes();
    assert_no_notes(&run);
    assert_eq!(run.ints("kmalloc", "n"), Vec::from_iter(0..run.said("allocations")));
    assert_eq!(run.probe("kmalloc")["mechanism"], "jump");
}

fn a_boot_sector_reads_its_disk_and_writes_to_the_screen(bus: &str) {
    const MESSAGE: &str = "Hello from sector two";
    // This much of a BIOS is quick enough on any host.
    let run = boot(build(&format!("boot_sector_{bus}.img"), &[]))
        .flag("--disk-bus", bus)
        .flag("--symbols", build("boot_sector.elf", &[]))
        .probe("name = 'reset', at = '0xfffffff0', capture = ['cs', 'cr0']")
        .probe("at = 'entry', capture = ['dl']")
        .probe("at = 'put_char', capture = ['al']")
        .probe("at = 'next_char'")
        .passes();
    assert_eq!(["cs", "cr0"].map(|name| run.only("reset").int(name)), [0xf000, 0x6000_0010]);
    assert_eq!(run.only("entry").int("dl"), 0x80);
    assert_eq!(run.ints("put_char", "al"), Vec::from_iter(MESSAGE.bytes().map(u64::from)));
    assert_eq!(run.of("next_char").len(), MESSAGE.len() + 1);
    assert_contains(&run.stdout, &["SeaBIOS", MESSAGE]);
    assert_eq!(run.info["notes"].as_array().unwrap().len(), 1);
    assert_contains(&run.info["notes"].to_string(), &["a stack shares its page"]);
}

fn gdb_breaks_in_what_the_firmware_loads() {
    let debuggee = Debuggee::start(boot(build("boot_sector_ide.img", &[])).flag("--gdb-mode", "real"));
    let put_char = symbol(build("boot_sector.nm", &[]).to_str().unwrap(), "put_char");
    // A step over `int 0x10` leads into the BIOS, whose segment has a base.
    let script = format!(
        "print/x $pc\nbreak *0x7c00\ncontinue\nprint/x $dl\nbreak *{put_char:#x}\ncontinue\nprint/c $al
        stepi 3\nprint $pc > $cs_base && $cs_base >= 0xc0000\ndelete\ncontinue"
    );
    let output = debuggee.gdb(None, &script);
    assert_contains(&output, &["$1 = 0xfffffff0", "$2 = 0x80", "$3 = 72 'H'", "$4 = 1", "exited normally"]);
    assert_contains(&debuggee.finish().stdout, &["Hello from sector two"]);
}

fn an_efi_application_and_its_driver_are_probed(kind: &str) {
    let mut guest = boot(built(&format!("{kind}.efi"))).flag("--symbols", built("driver.efi"));
    if kind == "converted" {
        guest = guest.flag("--symbols", built("converted.so"));
    }
    let run = guest
        .probe("at = 'weigh', when = 'call', capture = ['a', 'b', 'c', 'd', 'e', 'f'], capture_return = ['retval']")
        .probe("at = 'poll_device', capture = ['step', 'arg0']")
        .probe("at = 'driver:efi_main', when = 'call'")
        .run();
    run.assert_end("power-off", 0);
    let calls = run.of("weigh");
    assert_eq!((calls.len(), calls[5].int("retval"), calls[0].addr), (6, run.said("total"), run.said("weigh")));
    for (enter, n) in calls.iter().step_by(2).zip(1..) {
        let expected = [1, 10, 100, 1000, 10_000, 100_000].map(|weight| weight * n);
        assert_eq!(["a", "b", "c", "d", "e", "f"].map(|name| enter.int(name)), expected);
    }
    assert_eq!([run.ints("poll_device", "step"), run.ints("poll_device", "arg0")], [[1, 2, 3, 4]; 2]);
    assert_eq!(run.of("poll_device")[0].addr, run.said("poll_device"));
    assert_eq!(run.phases("driver:efi_main"), ["enter", "return"]);
    assert_no_notes(&run);
}

fn memtest_runs_until_its_screen_shows_a_test() {
    let file = fs::read(built("memtest.bin")).unwrap();
    let run = boot(built("memtest.bin"))
        .flag("--memory", "64M")
        .flag("--until", "[Address test")
        .flag("--screen", "screen.txt")
        .probe("name = 'start', at = '0x100000', capture = ['code=bytes(rip, 16)', 'id=u32[esi+0x202]']")
        .run();
    run.assert_end("stopped", 0);
    let (start, setup_size) = (run.only("start"), 512 * (usize::from(file[0x1f1]) + 1));
    assert_eq!(start.values["code"], hex(&file[setup_size..][..16]));
    assert_eq!(start.int("id"), u64::from(u32::from_le_bytes(*b"HdrS")));
    assert_contains(&fs::read_to_string(run.folder.path().join("screen.txt")).unwrap(), &["Memtest86+", "Pass"]);
}

fn grub_starts_linux_with_kaslr() {
    require_fast_ring_0();
    let kernel = crate::linux::built("cloud");
    let disk =
        build("linux.img", &[format!("LINUX={}", kernel.display()), format!("OPTIONS={}", crate::linux::OPTIONS)]);
    let run = boot(disk)
        .flag("--disk-bus", "virtio")
        .flag("--symbols", kernel.join("vmlinuz"))
        .input("grep -w start_kernel /proc/kallsyms | sed 's/^/start=0x/; s/ .*//'; open-paths 10 5; health; exit\n")
        .probe("at = 'start_kernel'")
        .probe(
            "name = 'open', at = 'do_sys_openat2', when = 'call', if = 'comm == \"workload\"', \
             capture = ['path=str(filename)'], capture_return = ['retval'], stack = 8",
        )
        .run();
    run.assert_end("power-off", 0);
    crate::linux::assert_healthy(&run, 0);
    crate::linux::check_opens(&run, 10, 1);
    let listing = run.ask(&["symbols", kernel.join("vmlinuz").to_str().unwrap(), "start_kernel"]);
    assert!((0..16).contains(&(run.only("start_kernel").addr - run.said("start"))));
    skip_unless(!listing.contains(&format!("{:x}", run.said("start"))), "KASLR happened to choose no slide");
}

fn a_disk_that_starts_nothing_ends_the_run() {
    require_fast_ring_0();
    // Its boot code tells the BIOS to try the next drive.
    let (folder, mut sector) = (tempfile::tempdir().unwrap(), [0; 512]);
    sector[..2].copy_from_slice(&[0xcd, 0x18]);
    sector[510..].copy_from_slice(&[0x55, 0xaa]);
    fs::write(folder.path().join("disk.img"), sector).unwrap();
    let run = boot(folder.path().join("disk.img")).run();
    run.assert_end("error", 125);
    // A rig joins the two streams.
    let output = run.to_string();
    assert_contains(&output, &["disk.img: the firmware found nothing to boot", "install a boot loader"]);
}
