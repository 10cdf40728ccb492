use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::Command;

use object::write::Object;
use object::{Architecture, BinaryFormat, Endianness, SectionKind};
use tempfile::TempDir;

use super::initramfs::{Entry, Initramfs};
use super::root::{Root, find_program};
use super::{INIT, check_screen, drivers};
use crate::config::Guest;

/// A temporary folder with these folders in it, and its path without links.
fn folder_with(folders: &[&str]) -> (TempDir, PathBuf) {
    let top = TempDir::new().unwrap();
    folders.iter().for_each(|folder| fs::create_dir_all(top.path().join(folder)).unwrap());
    let path = fs::canonicalize(&top).unwrap();
    (top, path)
}

fn write_program(path: &Path, bytes: &[u8]) {
    fs::write(path, bytes).unwrap();
    fs::set_permissions(path, fs::Permissions::from_mode(0o755)).unwrap();
}

fn unpack(initramfs: &Initramfs) -> TempDir {
    let (archive, folder) = (tempfile::NamedTempFile::new().unwrap(), TempDir::new().unwrap());
    fs::write(&archive, initramfs.to_bytes()).unwrap();
    let mut cpio = Command::new("cpio");
    let output = cpio.args(["-i", "--quiet", "-H", "newc", "-F"]).arg(archive.path()).current_dir(&folder).output();
    let output = output.expect("install cpio");
    assert!(output.status.success() && output.stderr.is_empty(), "{output:?}");
    folder
}

#[test]
fn cpio_reads_the_archive() {
    let mut initramfs = Initramfs::default();
    // Names and contents need each amount of padding.
    let files = (0..16).map(|index| (format!("a/b/{}", "é".repeat(4) + &"n".repeat(index)), vec![0xfe; index / 4]));
    files.clone().for_each(|(name, bytes)| initramfs.add(Path::new("/").join(name), Entry::File(bytes)));
    initramfs.add("/tmp", Entry::Folder(0o1777));
    initramfs.add("/a-link", Entry::Link("a/b".into()));
    let folder = unpack(&initramfs);
    let path = |name: &str| folder.path().join(name);
    files.for_each(|(name, bytes)| assert_eq!(fs::read(path(&name)).unwrap(), bytes));
    assert_eq!(fs::read_link(path("a-link")).unwrap(), Path::new("a/b"));
    assert_eq!(["tmp", "a"].map(|name| fs::metadata(path(name)).unwrap().mode()), [0o41777, 0o40755]);
}

#[test]
fn a_static_program_is_copied_with_the_way_to_it_and_nothing_else() {
    let (_top, top) = folder_with(&["real/bin", "real/passed", "real/unrelated"]);
    write_program(&top.join("real/bin/program"), INIT);
    fs::write(top.join("real/bin/neighbour"), "").unwrap();
    symlink("real/passed/../bin", top.join("bin")).unwrap();
    symlink("program", top.join("real/bin/alias")).unwrap();
    let root = Root::new(&Guest::default(), Some(&top.join("bin/alias"))).unwrap();
    assert!(root.read_only.is_empty() && root.writable.is_empty());
    let folder = unpack(&root.initramfs);
    let inside = folder.path().join(top.strip_prefix("/").unwrap());
    assert_eq!(fs::read(inside.join("bin/alias")).unwrap(), INIT);
    assert!(!inside.join("bin/neighbour").exists() && !inside.join("real/unrelated").exists());
}

#[test]
fn a_dynamic_program_or_a_script_gets_the_system_read_only() {
    let (_top, top) = folder_with(&[]);
    write_program(&top.join("script"), b"#!/bin/sh\n");
    for program in [std::env::current_exe().unwrap(), top.join("script")] {
        let guest = Guest { share: vec![program.parent().unwrap().into()], ..Guest::default() };
        let root = Root::new(&guest, Some(&program)).unwrap();
        assert!(root.writable.is_empty() && root.shares(&fs::canonicalize("/bin/sh").unwrap()));
        assert!(["/etc/passwd", "/home", "/root", "/var"].iter().all(|path| !root.shares(path.as_ref())));
    }
}

#[test]
fn a_name_is_looked_for_as_a_shell_does() {
    let (_top, top) = folder_with(&["first/tool", "second", "third"]);
    fs::write(top.join("second/tool"), "").unwrap();
    write_program(&top.join("third/tool"), b"");
    let search_path = std::env::join_paths(["first", "second", "third"].map(|folder| top.join(folder))).unwrap();
    assert_eq!(find_program("tool", &search_path), Some(top.join("third/tool")));
    assert_eq!(["other", "./tool", ""].map(|name| find_program(name, &search_path)), [None, None, None]);
}

#[test]
fn what_cannot_be_shared_safely_is_refused() {
    let (_top, top) = folder_with(&["out/inner"]);
    let refusal = |folder: PathBuf| Root::new(&Guest { share: vec![folder], ..Guest::default() }, None).err().unwrap();
    assert!(refusal("/".into()).to_string().contains("share the folders in /"));
    assert!(refusal(top.join("missing")).to_string().contains("missing: No such file"));
    let saves_at = |screen: &str| {
        let (share_writable, screen) = (vec![top.join("out")], Some(top.join(screen)));
        check_screen(&Guest { share_writable, screen, ..Guest::default() }).is_ok()
    };
    assert_eq!(["s.txt", "out/s.txt", "out/inner/s.txt"].map(saves_at), [true, false, false]);
}

#[test]
fn modules_of_the_right_release_follow_those_that_they_need() {
    let (_top, top) = folder_with(&["old"]);
    let module = |path: &str, name: &str, release: &str, dependencies: &str| {
        let mut file = Object::new(BinaryFormat::Elf, Architecture::X86_64, Endianness::Little);
        let section = file.add_section(Vec::new(), b".modinfo".into(), SectionKind::ReadOnlyData);
        let info = format!("depends={dependencies}\0name={name}\0vermagic={release} SMP\0");
        file.append_section_data(section, info.as_bytes(), 1);
        let bytes = file.write().unwrap();
        let bytes = if path.ends_with(".zst") { zstd::encode_all(&bytes[..], 1).unwrap() } else { bytes };
        fs::write(top.join(path), bytes).unwrap();
        top.join(path)
    };
    let files = [
        module("old/ring.ko", "ring", "5.0", ""),
        module("fs.ko", "fs", "6.0", "the-bus,ring"),
        module("the-bus.ko.zst", "the_bus", "6.0", "ring"),
        module("ring.ko", "ring", "6.0", ""),
        module("loop.ko", "loop", "6.0", "loop,lost"),
    ];
    let found = drivers::with_dependencies(&["fs", "ring"], &files, "6.0").unwrap();
    assert_eq!(Vec::from_iter(found.iter().map(|module| &module.name)), ["ring", "the_bus", "fs"]);
    assert!(found.iter().all(|module| module.release == "6.0" && module.bytes.starts_with(b"\x7fELF")));
    let error = drivers::with_dependencies(&["loop", "gone"], &files, "6.0").err().unwrap().to_string();
    assert!(error.contains("6.0 needs the modules lost, gone; give their folder with --kernel-modules"), "{error}");
}

#[test]
fn a_recording_is_refused_in_a_folder_that_the_guest_could_replace() {
    let folder = TempDir::new().unwrap();
    fs::create_dir_all(folder.path().join("shared/below")).unwrap();
    let guest = Guest { share_writable: vec![folder.path().join("shared")], ..Guest::default() };
    let is_allowed = |name: &str| super::check_recording(&guest, &folder.path().join(name)).is_ok();
    assert_eq!(["t.gflow", "shared/t.gflow", "shared/below/t.gflow"].map(is_allowed), [true, true, false]);
}
