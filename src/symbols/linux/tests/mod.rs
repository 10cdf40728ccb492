//! A small kernel with hand-assembled tables, in the formats of Linux 6.1 and of 6.12.

mod damage;
mod debian;
mod images;
mod programs;
mod tables;

use std::sync::Arc;

use crate::addr::VirtAddr;
use crate::symbols::Program;
use crate::symbols::tests::Workshop;
use crate::x86::graph::Departure;

const FORMATS: [bool; 2] = [false, true];

/// Builds `vmlinux`, the same without a symbol table as `guest`, and `module.ko`.
fn build(is_new: bool) -> Workshop {
    let shop = Workshop::new();
    shop.write("macros.s", include_str!("macros.s"));
    shop.write("kernel.s", include_str!("kernel.s"));
    shop.write("kernel.ld", include_str!("kernel.ld"));
    shop.write("module.s", include_str!("module.s"));
    let (kernel, module) = tables::btf();
    shop.write("btf", kernel);
    shop.write("module-btf", module);
    let assemble = format!("as --defsym NEW={}", u8::from(is_new));
    let link = format!("{assemble} kernel.s -o kernel.o && ld -T kernel.ld kernel.o -o vmlinux");
    shop.write("kallsyms", "");
    // As in the kernel's own build, the second link has the symbols of the first.
    shop.write("kallsyms", tables::kallsyms(&shop.run(&format!("{link} && {LIST}")), is_new));
    shop.run(&format!("{link} && strip vmlinux -o guest && {assemble} module.s -o module.ko"));
    shop
}

/// The symbols of `vmlinux` that belong in its own table.
const LIST: &str = "nm -n vmlinux | grep -v ' [Aa] '";

fn load(shop: &Workshop) -> Arc<Program> {
    Arc::new(Program::load(&shop.guest()).unwrap())
}

fn addr(program: &Program, name: &str) -> VirtAddr {
    program.named(name)[0].addr
}

/// The ways out of the function at `entry`, by address.
fn departures(program: &Program, entry: VirtAddr) -> Vec<Departure> {
    program.graph(entry, &Default::default()).unwrap().blocks.values().filter_map(|block| block.departure).collect()
}
