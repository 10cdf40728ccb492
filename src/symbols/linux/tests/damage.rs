//! Damaged kernels and modules are refused or read, but never panic or hang.

use super::images::{COMPRESSORS, packed};
use super::{NEWEST, VERSIONS, build, load};
use crate::config::Guest;
use crate::symbols::Program;
use crate::symbols::tests::damage::fuzz_loading;

#[test]
fn damaged_kernels() {
    for version in [VERSIONS[1], NEWEST] {
        let shop = build(version);
        fuzz_loading(&shop, "guest", || Program::load(&shop.guest()));
    }
}

#[test]
fn damaged_payloads() {
    let shop = build(NEWEST);
    for compressor in COMPRESSORS {
        shop.write("vmlinuz", packed(&shop, compressor));
        fuzz_loading(&shop, "vmlinuz", || Program::load(&Guest::new(shop.path("vmlinuz"))));
    }
}

#[test]
fn damaged_modules() {
    let shop = build(NEWEST);
    let kernel = load(&shop);
    fuzz_loading(&shop, "module.ko", || Program::load_module(&shop.path("module.ko"))?.place_anywhere(&kernel));
}
