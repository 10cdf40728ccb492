//! Mistakes are explained before the guest boots, and harm nothing.

use std::fs;

use tempfile::TempDir;

use crate::harness::{Process, Trial, assert_contains, built, guestflow, symbol};

pub fn tests() -> Vec<Trial> {
    tests![
        unknown_names_get_the_nearest_valid_one,
        impossible_sites_are_refused,
        limits_are_stated,
        mistakes_in_watchpoints_and_events_are_explained,
        mistakes_in_the_branch_trace_are_explained,
        bad_images_get_one_line,
        bad_media_and_firmware_get_one_line,
        check_lists_sites_without_booting,
    ]
}

const GUEST: &str = "known_values";

fn image() -> Vec<u8> {
    fs::read(built(GUEST)).unwrap()
}

/// What `run` says as it refuses.
#[track_caller]
fn refusal(image: &[u8], probes: &str) -> String {
    let folder = TempDir::new().unwrap();
    for (name, bytes) in [("guest.elf", image), ("probes.toml", probes.as_bytes()), ("old.gflow", b"precious")] {
        fs::write(folder.path().join(name), bytes).unwrap();
    }
    let args = ["run", "guest.elf", "-c", "probes.toml", "-o", "old.gflow", "--timeout", "10s"];
    let output = Process::start(guestflow().current_dir(&folder).args(args)).finish();
    assert_eq!((output.code, output.stdout.as_str()), (125, ""), "{probes:.200}\n{output}");
    assert_eq!(fs::read(folder.path().join("old.gflow")).unwrap(), b"precious");
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 3, "a file was left behind");
    output.stderr
}

/// Asserts that a probe with these lines is refused, and that its last line gets the blame.
#[track_caller]
fn assert_refused(lines: &str, parts: &[&str]) {
    let message = refusal(&image(), &format!("[[probe]]\n{lines}\n"));
    assert_contains(&message, &[&format!("probes.toml:{}:", 1 + lines.lines().count())]);
    assert_contains(&message, parts);
}

fn unknown_names_get_the_nearest_valid_one() {
    assert_refused("at = 'bump'\nwhen = 'call'\nif = 'retval == 3'", &["`retval`", "`capture_return`"]);
    assert_refused("at = 'bump'\ncaptrue = ['rax']", &["`captrue`", "`capture`"]);
    assert_refused("at = 'bump'\nwhen = 'befor'", &["`befor`", "`before`"]);
    assert_refused("at = 'bump'\ncapture = ['rflgas']", &["`rflgas`", "`rflags`"]);
    assert_refused("at = 'bump'\nif = 'u8[greting] > 1'", &["`greting`", "`greeting`"]);
    assert_refused("at = 'visit_rwo'", &["`visit_rwo`", "`visit_row`"]);
    assert_refused("at = 'bump'\narm_at = 'entyr'", &["`entyr`", "`entry`"]);
    assert_refused("at = 'bump", &[]);
}

fn impossible_sites_are_refused() {
    assert_refused("at = 'bump+1'", &["inside"]);
    assert_refused(&format!("at = {:#x}", symbol(GUEST, "bump") + 2), &["inside"]);
    assert_refused("at = 'table'", &["data"]);
    assert_refused("at = 0x7654321000", &["outside"]);
    assert_refused("at = 'nothing_*'", &["nothing_*"]);
    assert_refused("at = 'known_values.c:9999'", &["9999"]);
}

fn mistakes_in_the_branch_trace_are_explained() {
    for (probes, part) in [
        ("[flow]", "no ranges"),
        ("[flow]\nranges = 'bmup'", "did you mean `bump`"),
        ("[flow]\nranges = '0x200..0x100'", "lower end first"),
        ("[flow]\nranges = '0x100..0x200'", "is not known"),
        ("[flow]\nranges = 'bump'\nsource = 'sofware'", "did you mean `software`"),
        ("[flow]\nranges = 'bump'\nvcpus = [1]", "no vCPU `1`"),
        ("[flow]\nranges = 'bump'\nkeep = '1K'", "at least 8K"),
        ("[flow]\nranges = 'bump'\nbuffer = '8G'", "to 1G"),
        ("[flow]\nranges = 'bump'\nsource = 'software'\ncycles = false", "has no `cycles`"),
        ("[[probe]]\nat = 'bump'\nflow = 'start'", "--flow"),
    ] {
        assert_contains(&refusal(&image(), probes), &[part]);
    }
}

fn mistakes_in_watchpoints_and_events_are_explained() {
    let accounts = fs::read(built("keeps_accounts")).unwrap();
    for (lines, part) in [
        ("watch = 'accounts[1].balanec'", "did you mean `balance`"),
        ("watch = 'acounts'", "did you mean `accounts`"),
        ("watch = '0x1000'", "`bytes(0x1000, 8)`"),
        ("watch = 'bytes(accounts, 0)'", "no bytes"),
        ("watch = 'phys(0, 1 << 40)'", "larger than the guest's RAM"),
        ("watch = 'last_owner[0]'", "`arm_at`"),
        ("watch = 'history'\non = 'wirte'", "`write`"),
        ("watch = 'history'\nif = 'nwe == 1'", "did you mean `new`"),
        ("at = 'entry'\nwatch = 'history'", "make it two probes"),
        ("mechanism = 'hardware'\nwatch = 'history'", "other mappings"),
        ("when = 'after'\nwatch = 'history'", "`on`"),
        ("on = 'change'\nevent = 'io'", "for a watchpoint"),
        ("event = 'exceptoin'", "did you mean `exception`"),
        ("event = 'io'\nif = 'prot == 1'", "did you mean `port`"),
        ("event = 'io'\ncapture = ['size=rsp']", "another name"),
        ("event = 'tracepoint:sched_switch'", "only Linux"),
    ] {
        let message = refusal(&accounts, &format!("[[probe]]\n{lines}\n"));
        assert_contains(&message, &[&format!("probes.toml:{}:", 1 + lines.lines().count()), part]);
    }
}

fn limits_are_stated() {
    assert_refused("at = 'bump'\ncapture = ['bytes(rdi, 1000000)']", &["65536"]);
    assert_refused(&format!("at = 'bump'\nif = '{}1{}'", "(".repeat(1000), ")".repeat(1000)), &["deep"]);
    assert_contains(&refusal(&image(), "[guest]\ncpus = 65"), &["probes.toml:2:", "64"]);
}

fn bad_images_get_one_line() {
    let mut for_arm = image();
    for_arm[18] = 183;
    let cases: [(&[u8], &str); 4] =
        [(&image()[..5000], "truncated"), (b"#!/bin/sh\n", "--flat"), (&for_arm, "x86"), (b"", "empty")];
    for (bytes, cause) in cases {
        let message = refusal(bytes, "");
        assert_contains(&message, &["guest.elf", cause]);
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}

fn bad_media_and_firmware_get_one_line() {
    let mut boot_sector = [0xf4; 512];
    boot_sector[510..].copy_from_slice(&[0x55, 0xaa]);
    let truncated_iso = [&[0; 0x8000][..], b"\x01CD001"].concat();
    let cases: [(&[u8], &str, [&str; 2]); _] = [
        (&truncated_iso, "", ["truncated", "copy or build it again"]),
        (&[&[0; 510][..], &[0x55, 0xaa]].concat(), "", ["nothing to boot", "install a boot loader"]),
        (&boot_sector, "firmware = 'uefi'", ["no EFI system partition", "--firmware bios"]),
        (&boot_sector, "firmware = 'seabois'", ["seabois: No such file", "bios, uefi or a ROM"]),
        (&boot_sector, "firmware = 'old.gflow'", ["old.gflow", "give the whole ROM"]),
        (&image(), "firmware = 'bios'", ["guest.elf", "leave out --firmware"]),
        (&image(), "machine = 'micro'\ncdrom = 'guest.elf'", ["no CD drive", "--machine pc"]),
    ];
    for (bytes, keys, parts) in cases {
        let message = refusal(bytes, &format!("[guest]\n{keys}"));
        assert_contains(&message, &parts);
        assert_eq!(message.lines().count(), 1, "{message}");
    }
}

fn check_lists_sites_without_booting() {
    let folder = TempDir::new().unwrap();
    fs::write(folder.path().join("probes.toml"), "[[probe]]\nat = 'bump'").unwrap();
    let mut check = guestflow();
    check.current_dir(&folder).arg("check").arg(built(GUEST)).args(["-c", "probes.toml"]);
    let output = Process::start(&mut check).finish();
    assert_eq!(output.code, 0, "{output}");
    assert_contains(&output.stdout, &[&format!("{:#x}", symbol(GUEST, "bump")), "lea rax", "jump: no exit"]);
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 1);
}
