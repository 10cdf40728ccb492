//! The virtio disk, and what its transfers do to probes.

use std::fs;

use tempfile::NamedTempFile;

use crate::harness::Ring::{self, Ring0, Ring3};
use crate::harness::{Guest, Process, Trial, assert_contains, built, guestflow};

pub fn tests() -> Vec<Trial> {
    tests![
        transfers_neither_show_nor_lose_a_probe[Ring0, Ring3],
        a_disk_is_read_only_by_default,
        the_recording_does_not_replace_the_disk,
    ]
}

const SECTOR: usize = 512;
/// `mov eax, 1; ret`, as the guest has it.
const OLD_CODE: [u8; 6] = [0xb8, 1, 0, 0, 0, 0xc3];
/// `add eax, 2; ret`
const NEW_CODE: [u8; 6] = [0x05, 2, 0, 0, 0, 0xc3];

fn sectors(first: [u8; 6]) -> Vec<u8> {
    [&first[..], &[0; SECTOR - 6], &NEW_CODE, &[0; SECTOR - 6]].concat()
}

fn disk() -> NamedTempFile {
    let file = NamedTempFile::new().unwrap();
    fs::write(&file, sectors([0; 6])).unwrap();
    file
}

fn transfers_neither_show_nor_lose_a_probe(ring: Ring) {
    let disk = disk();
    let guest = Guest::plain("uses_the_disk", ring).probe("at = 'target', when = 'after', capture = ['rax']");
    let run = guest.config(&format!("[guest]\ndisk = {:?}\ndisk_writable = true\n", disk.path())).passes();
    assert_eq!((run.said("saving"), run.said("loaded"), run.ints("target", "rax")), (0, 102, vec![1, 102]));
    assert_eq!(fs::read(&disk).unwrap(), sectors(OLD_CODE));
}

fn a_disk_is_read_only_by_default() {
    let disk = disk();
    let run = Guest::plain("uses_the_disk", Ring0).flag("--disk", disk.path()).passes();
    assert_eq!((run.said("saving"), run.said("loaded")), (1, 102));
    assert_eq!(fs::read(&disk).unwrap(), sectors([0; 6]));
}

fn the_recording_does_not_replace_the_disk() {
    let disk = disk();
    let mut command = guestflow();
    command.arg("run").arg(built("uses_the_disk")).arg("--disk").arg(disk.path()).arg("-o").arg(disk.path());
    let output = Process::start(&mut command).finish();
    assert_contains(&output.stderr, &["would overwrite"]);
    assert_eq!((output.code, fs::read(&disk).unwrap()), (125, sectors([0; 6])));
}
