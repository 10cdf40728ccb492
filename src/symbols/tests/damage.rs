//! Damaged images and symbol files are refused or read, but never panic or hang.

use std::ops::Range;

use fastrand::Rng;
use object::{Object, ObjectSection};

use super::Workshop;
use crate::config::{Guest, Text};
use crate::expr::types::Shape;
use crate::fields::TypeLayout;
use crate::symbols::{Program, Site, Want};
use crate::x86::Cpu;
use crate::x86::paging::tests::{Ram, long_mode};

const ROUNDS: u64 = 400;

/// The parts of `file` to aim at: most of an ELF file is padding.
pub(crate) fn targets(file: &[u8]) -> Vec<Range<usize>> {
    let mut parts = vec![0..file.len().min(400), file.len().saturating_sub(1200)..file.len()];
    if let Ok(elf) = object::File::parse(file) {
        let ranges = elf.sections().filter_map(|section| section.file_range()).filter(|(_, size)| *size > 0);
        parts.extend(ranges.map(|(start, size)| start as usize..(start + size) as usize));
    }
    parts
}

/// `file` with a few changes in one of its `parts`, and now and then cut short.
pub(crate) fn damage(file: &[u8], parts: &[Range<usize>], rng: &mut Rng) -> Vec<u8> {
    let (mut damaged, part) = (file.to_vec(), rng.choice(parts).unwrap());
    for _ in 0..rng.u32(1..8) {
        let edges = [0, 1, u64::MAX, u64::MAX - 15, 1 << 63, 1 << 31, rng.u64(..)];
        let (at, edge) = (rng.usize(part.clone()), rng.choice(edges).unwrap());
        match rng.u8(..3) {
            0 => damaged[at] ^= 1 << rng.u8(..8),
            1 => damaged[at] = rng.u8(..),
            _ => damaged[at & !7..].iter_mut().zip(edge.to_le_bytes()).for_each(|(byte, new)| *byte = new),
        }
    }
    damaged.truncate(if rng.u8(..16) == 0 { rng.usize(..file.len()) } else { file.len() });
    damaged
}

fn ask_everything(program: &Program, ram: &Ram) {
    for at in ["*", "*+*", "_start+4", "0x401003", "calls.c:17", "flow.c:16", "nothing"] {
        let _ = program.sites(&Text::new(at), Want::default());
    }
    for at in ["twice", "u_cloned", "calls.c:58", "inner"] {
        for site in program.resolve(&Text::new(at), Want::default(), None).into_iter().flat_map(|found| found.sites) {
            let _ = (program.signature_at(&site), program.local(&site, "v1"), program.symbol_for(&site, "sink"));
        }
    }
    program.table_instructions();
    for name in ["struct request", "request", "sink"] {
        let _ = (program.outline(name), program.type_named(None, name, 0).map(|id| TypeLayout::of(program, id)));
        program.scattered_global(&Site::new(program.entry()), name, true);
    }
    program.member_offset("task", "times.high");
    for addr in program.symbols().iter().map(|symbol| symbol.addr).chain([program.entry()]) {
        program.blocks(addr);
        let _ = (program.locate(addr + 4), program.label(addr + 4), program.physical(addr));
        program.unwind(&Cpu { rip: (addr + 4).0, ..long_mode(0) }, ram, 8);
        for parameter in program.signature(addr).into_iter().flat_map(|signature| signature.parameters) {
            let types = program.types().unwrap();
            if let Shape::Pointer(Some(target)) = types.describe(parameter.ty).shape {
                let _ = (types.describe(target), types.name(parameter.ty));
            }
        }
    }
}

/// Damages the file `name` again and again, and calls `load` each time.
pub(in crate::symbols) fn fuzz_loading(shop: &Workshop, name: &str, load: impl Fn() -> crate::Result<Program>) {
    let (intact, ram) = (shop.read(name), Ram::with(8, &[]));
    let mut loaded = 0;
    for seed in 0..ROUNDS {
        shop.write(name, damage(&intact, &targets(&intact), &mut Rng::with_seed(seed)));
        let attempt = std::panic::AssertUnwindSafe(|| load().map(|program| ask_everything(&program, &ram)));
        loaded += u64::from(std::panic::catch_unwind(attempt).unwrap_or_else(|_| panic!("with seed {seed}")).is_ok());
    }
    assert!(0 < loaded && loaded < ROUNDS, "{loaded} of {ROUNDS} loaded");
}

#[test]
fn damaged_images() {
    let shop = Workshop::new();
    let multiboot = format!("-static -m32 -O2 flow.c {}", crate::image::tests::multiboot(&shop));
    let packed = "-static-pie -Wl,-z,pack-relative-relocs -O2 -gz flow.c";
    for build in [
        "-static -O2 calls.c",
        "-static -fno-exceptions classes.cc",
        "-static-pie -gdwarf-4 -Wl,--defsym=secret=0 types.c",
        packed,
        &multiboot,
    ] {
        shop.run(&format!("gcc -g -nostdlib -fdebug-prefix-map=$PWD=. {build} -o guest"));
        fuzz_loading(&shop, "guest", || Program::load(&shop.guest()));
    }
    shop.write("guest", crate::image::tests::with_address_fields());
    fuzz_loading(&shop, "guest", || Program::load(&shop.guest()));
}

#[test]
fn damaged_symbol_files() {
    let shop = Workshop::new();
    shop.link("-g -fdebug-prefix-map=$PWD=. -O2 flow.c && nm -S guest > map && cp guest full && strip guest");
    for name in ["map", "full"] {
        fuzz_loading(&shop, name, || Program::load(&Guest { symbols: Some(shop.path(name)), ..shop.guest() }));
    }
}
