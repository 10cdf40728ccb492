//! Images from the real linker, checked against binutils.

#[cfg(feature = "kvm")]
mod damage;
mod media;
mod protocols;

use super::*;
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{CpuMode, Guest};
use crate::error::Result;
use crate::symbols::tests::{Workshop, assert_refused};

/// An input for gcc that makes a program a Multiboot image.
pub(crate) fn multiboot(shop: &Workshop) -> &'static str {
    shop.write("multiboot.s", ".section .init, \"a\"; .align 4; .long 0x1badb002, 0, -0x1badb002");
    "multiboot.s"
}

/// Eight bytes to skip, then 48 to load at 0x10_0000: padding, the header, and code. Then more to skip.
pub(crate) fn with_address_fields() -> Vec<u8> {
    let header = [0x1bad_b002u32, 1 << 16, 0xe451_4ffe, 0x10_0004, 0x10_0000, 0x10_0030, 0x10_2000, 0x10_0024];
    [vec![1; 8], vec![2; 4], header.map(u32::to_le_bytes).concat(), vec![0xf4; 12], vec![3; 8]].concat()
}

fn load(guest: &Guest) -> Result<Image> {
    Ok(Image::open(guest)?.0)
}

const HIGH_HALF: &str =
    "ENTRY(_start) SECTIONS { . = 0xc0100000; .text : AT(0x100000) { *(.init) *(.text) } .bss : { *(.bss) } }";

#[test]
fn segments_and_build_id_agree_with_readelf() {
    let shop = Workshop::new();
    let image = shop.gcc("lines.c -Wl,--build-id").image;
    let expected = shop.run("readelf -lW guest | awk '$1 == \"LOAD\" { print $3, $4, $5, $6, $8 == \"E\" }'");
    let found = image.segments.iter().map(|Segment { virt, phys, bytes, size, executable, .. }| {
        format!("{:#018x} {:#018x} {:#08x} {size:#08x} {}\n", virt.0, phys.0, bytes.len(), u8::from(*executable))
    });
    assert_eq!(found.collect::<String>(), expected);
    assert_eq!((image.protocol, image.entry), (Protocol::Elf64, shop.nm("_start").0));
    assert!(shop.run("readelf -n guest").contains(&format!("Build ID: {}\n", image.build_id.unwrap())));
}

#[test]
fn a_position_independent_image_is_relocated() {
    let shop = Workshop::new();
    for (flags, section) in [("-static-pie", ".rela.dyn"), ("-pie -Wl,-z,pack-relative-relocs", ".relr.dyn")] {
        shop.run(&format!("gcc -nostdlib -fPIE {flags} flow.c -o guest"));
        assert!(shop.run("readelf -r guest").contains(section));
        let program = shop.load();
        let moved = |name| shop.nm(name) + 0x40_0000;
        let pointers = Vec::from_iter(
            program.code(moved("handlers")).chunks(8).take(4).map(crate::bytes::little_endian).map(VirtAddr),
        );
        assert_eq!(pointers, ["work", "warn", "work", "warn"].map(moved));
        assert_eq!((program.image.entry, program.named("work")[0].addr), (moved("_start").0, moved("work")));
    }
}

#[test]
fn boot_headers_decide_the_protocol() {
    let shop = Workshop::new();
    shop.write("start.s", ".globl _start; _start: hlt");
    shop.write(
        "pvh.s",
        ".section .note.Xen, \"a\", @note; .align 4; .long 4, 4, 18; .asciz \"Xen\"; .long pvh; .text; pvh: hlt",
    );
    let image = shop.gcc("start.s pvh.s").image;
    assert_eq!((image.protocol, image.entry), (Protocol::Pvh, shop.nm("pvh").0));
    assert_eq!(shop.gcc(&format!("start.s pvh.s {}", multiboot(&shop))).image.protocol, Protocol::Multiboot);
    shop.write("high.ld", HIGH_HALF);
    for class in ["-m32", "-m64"] {
        let program = shop.gcc(&format!("{class} -T high.ld -Wl,--build-id=none start.s multiboot.s"));
        let (virt, phys) = (shop.nm("_start"), shop.nm("_start").0 - 0xc000_0000);
        assert_eq!((program.image.protocol, program.image.entry), (Protocol::Multiboot, phys));
        assert_eq!([virt, VirtAddr(phys)].map(|addr| program.physical(addr)), [Some(PhysAddr(phys)); 2]);
        assert_eq!(program.code(VirtAddr(phys)), [0xf4]);
    }
}

#[test]
fn multiboot_address_fields_place_the_image() {
    let (shop, file) = (Workshop::new(), with_address_fields());
    shop.write("guest", &file);
    let image = load(&shop.guest()).unwrap();
    let [Segment { phys, bytes, size, .. }] = &image.segments[..] else { panic!() };
    assert_eq!((image.entry, phys.0, &bytes[..], *size), (0x10_0024, 0x10_0000, &file[8..56], 0x2000));
    shop.write("guest", &file[..50]);
    assert_refused(load(&shop.guest()), &["truncated"]);

    shop.write("high.ld", HIGH_HALF);
    shop.write("fields.s", ".long 0x1badb002, 1 << 16, 0xe4514ffe, 1 << 20, 1 << 20, 0x100021, 0x108000, 0x100020; .globl _start; _start: hlt");
    let program = shop.gcc("-m32 -T high.ld -Wl,--build-id=none fields.s");
    assert_eq!(program.physical(shop.nm("_start")), Some(PhysAddr(0x10_0020)));
    assert_eq!(program.image.segments.iter().map(|segment| segment.size).sum::<u64>(), 0x8000);
}

#[test]
fn flat_binaries_must_be_within_reach_of_their_mode() {
    let shop = Workshop::new();
    shop.write("guest", [0xf4; 2]);
    let flat =
        |mode, addr: Option<u64>| load(&Guest { flat: Some(mode), load_address: addr.map(PhysAddr), ..shop.guest() });
    assert_eq!([CpuMode::Real, CpuMode::Long].map(|mode| flat(mode, None).unwrap().entry), [0x7c00, 0x10_0000]);
    assert_eq!(flat(CpuMode::Real, Some(0xf_fffe)).unwrap().segments[0].phys, PhysAddr(0xf_fffe));
    assert_refused(flat(CpuMode::Real, Some(0xf_ffff)), &["1 MiB"]);
    assert_refused(flat(CpuMode::Protected, Some(1 << 32)), &["4 GiB"]);
    assert_refused(flat(CpuMode::Long, Some(u64::MAX)), &["address space"]);
}

#[test]
fn each_bad_image_gets_its_cause_in_one_line() {
    let shop = Workshop::new();
    shop.link("lines.c");
    for (command, cause) in [
        (": > bad", "empty"),
        ("head -c 10 guest > bad", "truncated"),
        ("head -c 4100 guest > bad", "truncated"),
        ("head -c -1 guest > bad", "truncated"),
        ("cp lines.c bad", "--flat real|protected|long"),
        ("{ head -c 514 guest | tr -c 0 0; echo HdrS; } > bad", "bzImage"),
        ("{ head -c 18 guest; printf '\\267'; tail -c +20 guest; } > bad", "AArch64"),
        ("gcc -m32 -nostdlib -static lines.c -o bad", "Multiboot header"),
        ("gcc -c lines.c -o bad", "object file"),
        ("echo 'int main() {}' | gcc -xc - -o bad", "dynamically linked"),
        ("gcc -nostdlib -static -Wl,-e,1 lines.c -o bad", "entry point"),
        ("truncate -s 2147483649 bad", "2G"),
        ("rm bad", "cannot read"),
    ] {
        shop.run(command);
        assert_refused(load(&Guest::new(shop.path("bad"))), &["bad", cause]);
    }
    assert_refused(load(&Guest::default()), &["no guest image"]);
}
