//! Compiles the guest of `guestflow demo`, so that no binary has to be kept in the source.

use std::env;
use std::path::Path;
use std::process::Command;

const SOURCE: &str = "images/demo/guest.c";
const FLAGS: &str = "-g -O1 -ffreestanding -nostdlib -static -fno-pie -no-pie -fno-stack-protector -fcf-protection=none \
                     -mgeneral-regs-only -Wl,--build-id";

fn main() {
    println!("cargo::rerun-if-changed={SOURCE}");
    if env::var_os("CARGO_FEATURE_KVM").is_none() {
        return;
    }
    let output = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join("demo.elf");
    let status = Command::new("gcc").args(FLAGS.split_whitespace()).arg(SOURCE).arg("-o").arg(output).status();
    assert!(status.is_ok_and(|status| status.success()), "gcc could not build {SOURCE}; install gcc for x86-64");
}
