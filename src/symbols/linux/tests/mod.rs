//! A small kernel with hand-assembled tables, in the formats of several versions of Linux.

mod damage;
mod debian;
mod images;
mod modules;
mod programs;
mod tables;

use std::sync::Arc;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::tests::Workshop;
use crate::x86::graph::Departure;

/// A hundred times the major number, and the minor one.
const VERSIONS: [u32; 4] = [419, 601, 612, NEWEST];
const NEWEST: u32 = 703;
/// Its tables have layouts that no Linux has had.
const UNKNOWN: u32 = 900;

/// Builds `vmlinux`, the same without a symbol table as `guest`, and `module.ko`.
fn build(version: u32) -> Workshop {
    let shop = Workshop::new();
    shop.write("macros.s", include_str!("macros.s"));
    shop.write("kernel.s", include_str!("kernel.s"));
    shop.write("kernel.ld", include_str!("kernel.ld"));
    shop.write("module.s", include_str!("module.s"));
    let (kernel, module) = tables::btf();
    shop.write("btf", kernel);
    shop.write("module-btf", module);
    let assemble = format!("as --defsym VERSION={version}");
    let per_cpu: u64 = if version < 615 { 0 } else { 0xffff_ffff_8110_0000 };
    let link =
        format!("{assemble} kernel.s -o kernel.o && ld --defsym PER_CPU={per_cpu:#x} -T kernel.ld kernel.o -o vmlinux");
    shop.write("kallsyms", "");
    // As in the kernel's own build, the second link has the symbols of the first.
    let listing = shop.run(&format!("{link} && {LIST}"));
    let rodata = listing.lines().find(|line| line.ends_with(" __start_rodata")).unwrap();
    shop.write("kallsyms", tables::kallsyms(&listing, version, u64::from_str_radix(&rodata[..16], 16).unwrap()));
    shop.run(&format!("{link} && strip vmlinux -o guest && {assemble} module.s -o module.ko"));
    shop
}

/// The symbols of `vmlinux` that belong in its own table.
const LIST: &str = "nm -n vmlinux | grep -v ' [Aa] '";

fn load(shop: &Workshop) -> Arc<Program> {
    Arc::new(shop.load())
}

fn addr(program: &Program, name: &str) -> VirtAddr {
    program.named(name)[0].addr
}

/// The ways out of the function at `entry`, by address.
fn departures(program: &Program, entry: VirtAddr) -> Vec<Departure> {
    program.graph(entry, &Default::default()).unwrap().blocks.values().filter_map(|block| block.departure).collect()
}
