//! Kernels that are loaded directly on a PC: Multiboot 2, the Limine protocol, and the devices that such kernels use.

use std::fs::{self, File};
use std::io::BufReader;
use std::path::Path;

use tempfile::TempDir;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Run, Trial, assert_contains, built, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        multiboot_2_passes_its_tags["multiboot_2_tags", "multiboot_2_tags_high"],
        limine_answers_each_request_and_starts_each_vcpu["limine-static", "limine-pie"],
        typed_keys_reach_the_keyboard_and_the_screen_is_shown_and_saved,
        until_ends_the_run_at_a_text_on_the_screen,
        dma_neither_shows_nor_loses_a_probe["ide", "virtio"],
        a_disk_keeps_its_writes_to_itself_by_default["ide", "virtio"],
        a_string_of_words_reaches_the_disk[Ring0, Ring3],
        what_no_device_answers_is_named[Ring0, Ring3],
    ]
}

const ORANGE: [u8; 3] = [0xff, 0x80, 0];

/// Runs `guest` with a command line and two modules, and gives the folder that held those.
fn boot_with_modules(guest: Guest) -> (Run, String) {
    let modules = TempDir::new().unwrap();
    fs::write(modules.path().join("one"), "first module\n").unwrap();
    fs::write(modules.path().join("two"), "second module\n").unwrap();
    let folder = modules.path().display().to_string();
    let guest = guest.flag("--initrd", format!("{folder}/one with words")).flag("--initrd", format!("{folder}/two"));
    (guest.flag("--cmdline", "quiet level=3").flag("--screen", "screen.png").passes(), folder)
}

/// Its width and height, and its pixels.
fn picture(path: &Path) -> ([u64; 2], Vec<[u8; 3]>) {
    let mut reader = png::Decoder::new(BufReader::new(File::open(path).unwrap())).read_info().unwrap();
    let mut pixels = vec![[0; 3]; reader.output_buffer_size().unwrap() / 3];
    let frame = reader.next_frame(pixels.as_flattened_mut()).unwrap();
    ([frame.width, frame.height].map(u64::from), pixels)
}

/// Asserts that the screen is as large as the guest was told, with the third pixel of the second line painted.
#[track_caller]
fn assert_painted(run: &Run) {
    let (size, pixels) = picture(&run.folder.path().join("screen.png"));
    let painted = Vec::from_iter((0..).zip(pixels).filter(|(_, colour)| *colour != [0; 3]));
    assert_eq!((size, painted), ([run.said("width"), run.said("height")], vec![(size[0] + 2, ORANGE)]));
}

fn multiboot_2_passes_its_tags(name: &str) {
    let (run, _) =
        boot_with_modules(Guest::new(name).flag("--memory", "64M").probe("at = 'visit', capture = ['type']"));
    let types = (0..run.said("tags")).map(|index| run.said(&format!("type.{index}")));
    assert_eq!(run.ints("visit", "type"), Vec::from_iter(types));
    let texts = ["cmdline: quiet level=3\n", "module: with words\nfirst module\n", "module: \nsecond module\n"];
    assert_contains(&run.stdout, &texts);
    assert_contains(&run.stdout, &["section: .text\n", "section: .symtab\n"]);
    let numbers = ["upper_kib", "usable", "acpi.14", "acpi.15", "width", "height"].map(|name| run.said(name));
    assert_eq!(numbers, [63 << 10, (63 << 20) + (639 << 10), 20, 36, 640, 480]);
    if !name.ends_with("high") {
        assert_painted(&run);
    }
}

fn limine_answers_each_request_and_starts_each_vcpu(name: &str) {
    const HIGHER_HALF: u64 = 0xffff_ffff_8000_0000;
    // A parked CPU spins with IF clear, which would hang the Intel rig.
    let cpus = if std::env::var("GUESTFLOW_PLACE").is_ok_and(|place| place == "intel") { 1 } else { 2 };
    let guest = Guest::new(name).cpus(cpus).flag("--memory", "4G").probe("at = 'entry'");
    let (run, folder) = boot_with_modules(guest.probe("at = 'count', when = 'call', capture = ['cpu', 'step']"));
    let files =
        format!("cmdline: quiet level=3\n{folder}/one\nwith words\nfirst module\n{folder}/two\n\nsecond module\n");
    assert_contains(&run.stdout, &[&files]);
    assert_eq!(run.said("file_size"), fs::metadata(built(name)).unwrap().len());
    assert!(((4 << 30) - (1 << 20)..4 << 30).contains(&run.said("ram")), "{}", run.stdout);
    assert!((0xe_0000..0x10_0000).contains(&run.said("rsdp")), "revision 3 has it physical");
    assert_eq!(["top", "base", "cpus"].map(|name| run.said(name)), [5 << 30, HIGHER_HALF, cpus]);
    assert_painted(&run);

    assert_eq!(run.only("entry").addr, symbol(name, "entry") | HIGHER_HALF);
    let calls = Vec::from_iter(run.of("count").into_iter().filter(|record| record.phase == "enter"));
    assert_eq!(calls.iter().map(|call| call.int("cpu") * 1000 + call.int("step")).sum::<u64>(), run.said("total"));
    assert_eq!(run.of("count").len(), 2 * calls.len());
    for vcpu in 0..cpus {
        let own = calls.iter().filter(|call| call.vcpu == vcpu).map(|call| (call.int("cpu"), call.int("step")));
        assert_eq!(Vec::from_iter(own), Vec::from_iter((0..run.said("steps")).map(|step| (vcpu, step))));
    }
}

fn typed_keys_reach_the_keyboard_and_the_screen_is_shown_and_saved() {
    let guest = Guest::new("types_on_the_screen").flag("--screen", "screen.txt").input("hello pc.");
    let run = guest.probe("at = 'show', capture = ['code=u8[esp + 8]']").passes();
    assert_eq!(run.stdout, "type:\n  hello pc\n");
    assert_eq!(fs::read_to_string(run.folder.path().join("screen.txt")).unwrap(), run.stdout);
    assert_eq!(run.ints("show", "code"), b"type:hello pc".map(u64::from));
}

fn until_ends_the_run_at_a_text_on_the_screen() {
    let run =
        Guest::new("types_on_the_screen").flag("--until", "done").flag("--screen", "screen.png").input("done").run();
    run.assert_end("stopped", 0);
    assert_eq!(run.stdout, "type:\n  done\n");
    let (size, pixels) = picture(&run.folder.path().join("screen.png"));
    let (yellow, blue) = ([0xff, 0xff, 0x55], [0, 0, 0xaa]);
    let coloured = pixels.iter().filter(|colour| [yellow, blue].contains(colour)).count();
    assert_eq!((size, coloured, pixels.contains(&yellow)), ([640, 400], 9 * 8 * 16, true));
}

/// `mov eax, 1; ret`, as the guest has it.
const OLD_CODE: [u8; 6] = [0xb8, 1, 0, 0, 0, 0xc3];
/// `add eax, 2; ret`
const NEW_CODE: [u8; 6] = [0x05, 2, 0, 0, 0, 0xc3];

fn sectors(first: [u8; 6]) -> Vec<u8> {
    [&first[..], &[0; 506], &NEW_CODE, &[0; 506]].concat()
}

/// Gives what the disk's file holds afterwards.
fn use_disk(bus: &str, is_writable: bool) -> Vec<u8> {
    let disk = tempfile::NamedTempFile::new().unwrap();
    fs::write(&disk, sectors([0; 6])).unwrap();
    let guest = Guest::new("uses_pci_disks").probe("at = 'target', when = 'after', capture = ['rax']");
    let keys = format!("[guest]\ndisk = {:?}\ndisk_bus = '{bus}'\ndisk_writable = {is_writable}\n", disk.path());
    let run = guest.config(&keys).passes();
    assert_eq!(["virtio", "loaded", "restored"].map(|name| run.said(name)), [(bus == "virtio").into(), 102, 1]);
    assert_eq!(run.ints("target", "rax"), [1, 102, 1]);
    fs::read(&disk).unwrap()
}

fn dma_neither_shows_nor_loses_a_probe(bus: &str) {
    assert_eq!(use_disk(bus, true), sectors(OLD_CODE));
}

fn a_disk_keeps_its_writes_to_itself_by_default(bus: &str) {
    assert_eq!(use_disk(bus, false), sectors([0; 6]));
}

fn a_string_of_words_reaches_the_disk(ring: Ring) {
    let disk = tempfile::NamedTempFile::new().unwrap();
    disk.as_file().set_len(1024).unwrap();
    let guest = Guest::plain("writes_by_pio", ring).flag("--machine", "pc").flag("--disk", disk.path());
    let run = guest.config("[guest]\ndisk_writable = true\n").around(&["second_sector"], &["rcx"]).passes();
    let (before, after) = run.pair("second_sector");
    assert_eq!([before.int("rcx"), after.int("rcx")], [256, 0]);
    assert_eq!(fs::read(&disk).unwrap(), Vec::from_iter((0..1024).map(|index| (index % 251) as u8)));
}

fn what_no_device_answers_is_named(ring: Ring) {
    let run = Guest::plain("touches_nothing", ring).flag("--machine", "pc").passes();
    assert_eq!([run.said("port"), run.said("memory")], [0xff, 0xffff_ffff]);
    assert_contains(&run.stderr, &["0x5678", "0xe0000120"]);
}
