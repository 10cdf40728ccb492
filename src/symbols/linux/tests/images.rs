//! Unpacking kernels and recovering their symbols.

use super::{LIST, NEWEST, UNKNOWN, VERSIONS, addr, build, load, tables};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Guest, Text};
use crate::image::{self, Protocol};
use crate::symbols::linux::kallsyms;
use crate::symbols::tests::{Workshop, assert_refused};
use crate::symbols::{Program, Want};

pub const COMPRESSORS: [&str; 4] = ["gzip -9", "xz --check=crc32 --x86 --lzma2=dict=1MiB", "lz4 -l -9", "zstd -19"];

/// A bzImage of `guest`. The kernel's build appends the size to what the compressor gives.
pub fn packed(shop: &Workshop, compressor: &str) -> Vec<u8> {
    shop.run(&format!("{compressor} -c < guest > packed"));
    tables::bzimage(&[shop.read("packed"), (shop.read("guest").len() as u32).to_le_bytes().into()].concat())
}

#[test]
fn a_bzimage_loads_as_the_kernel_inside() {
    let shop = build(NEWEST);
    let plain = load(&shop);
    assert_eq!((plain.image.protocol, plain.image.entry), (Protocol::Linux, 0x100_0000));
    for compressor in COMPRESSORS {
        let (file, guest) = (packed(&shop, compressor), Guest::new(shop.path("vmlinuz")));
        shop.write("vmlinuz", &file);
        let program = Program::load(&guest).unwrap();
        assert_eq!((program.image.protocol, program.image.entry), (Protocol::Linux, 0x100_0000));
        assert_eq!(program.image.setup_header, file[0x1f1..0x26c]);
        assert_eq!(program.code(addr(&program, "_stext")), plain.code(addr(&plain, "_stext")));
        shop.write("vmlinuz", &file[..file.len() - 40]);
        assert_refused(Program::load(&guest), &["vmlinuz", "truncated"]);
    }
    shop.write("guest", tables::bzimage(b"BZh91AY&SY"));
    assert_refused(Program::load(&shop.guest()), &["gzip, xz, lz4 or zstd"]);
}

#[test]
fn unpacking_stops_at_the_limit() {
    let shop = Workshop::new();
    for compressor in ["gzip -1", "xz -0", "lz4 -l", "zstd"] {
        shop.run(&format!("head -c 9M /dev/zero | {compressor} -c > packed"));
        assert_eq!(image::unpack(&shop.read("packed"), 9 << 20).unwrap().len(), 9 << 20);
        assert_refused(image::unpack(&shop.read("packed"), 1 << 20), &["limit of 1M"]);
    }
}

#[test]
fn tables_with_many_markers_and_long_names_are_read_back() {
    const RODATA: u64 = 0xffff_ffff_8200_0000;
    for version in VERSIONS {
        let line = |index: u64| {
            let addr = if index < 5 && version < 615 { index * 8 } else { 0xffff_ffff_8100_0000 + index / 2 * 16 };
            format!("{addr:016x} t vfs_{index}{}\n", "x".repeat(index as usize % 300))
        };
        let listing: String = (0..1001).map(line).collect();
        let decoy = b"0\x001\x002\x003\x004\x005\x006\x007\x008\x009\0decoy\0\0\0\0\0\0\0".to_vec();
        let table = tables::kallsyms(&listing, version, RODATA + decoy.len() as u64);
        let found = kallsyms::recover((VirtAddr(RODATA), &[decoy, table].concat())).unwrap().into_iter().map(|entry| {
            format!("{:016x} {} {}\n", entry.addr.0, char::from(entry.letter), String::from_utf8(entry.name).unwrap())
        });
        assert_eq!(found.collect::<String>(), listing);
    }
}

#[test]
fn symbols_agree_with_nm_and_globs_match_functions_alone() {
    for (version, file) in VERSIONS.map(|version| (version, "guest")).into_iter().chain([(NEWEST, "vmlinux")]) {
        let shop = build(version);
        let program = Program::load(&Guest::new(shop.path(file))).unwrap();
        for line in shop.run(LIST).lines() {
            assert_eq!(format!("{:016x}", addr(&program, &line[19..]).0), line[..16]);
        }
        let sites = program.sites(&Text::new("*"), Want { functions: true, ..Want::default() }).unwrap();
        let labels = Vec::from_iter(sites.iter().filter_map(|site| program.label(*site)));
        assert_eq!(labels, ["vfs_read", "vfs_write", "wide", "wide.isra.0", "twice", "on_irq_stack"]);
        assert_eq!(program.unused_tables().next(), None);
        assert_eq!(program.named("vfs_read")[0].range().end, addr(&program, "__pfx_vfs_write"));

        // A per-CPU symbol is an offset, at which there is nothing.
        assert_eq!((program.label(VirtAddr(8)), program.code(VirtAddr(8))), (None, &[][..]));
        assert_eq!(program.physical(VirtAddr(0xffff_ffff_8110_0008)), Some(PhysAddr(0x110_0008)));
    }
}

#[test]
fn tables_of_unknown_layout_are_named_and_left_unused() {
    let program = load(&build(UNKNOWN));
    let sections = Vec::from_iter(program.unused_tables().map(|note| note.split('`').nth(1).unwrap().to_owned()));
    assert_eq!(sections, [".orc_unwind", "__bug_table", ".altinstructions"]);
    assert!(!program.knows_all_edges() && program.alternative_layout().is_none());
    // In an older format, the rows would say that no call leads to any function.
    assert!(program.sites(&Text::new("vfs_*"), Want::default()).is_ok());
}

#[test]
fn the_size_of_an_alternative_is_found_without_btf() {
    let layouts = VERSIONS.map(|version| load(&build(version)).alternative_layout().map(|it| (it.size, it.member)));
    assert_eq!(layouts, [(13, 10), (12, 10), (14, 12), (14, 12)].map(Some));
}
