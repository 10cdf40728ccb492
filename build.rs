//! Compiles the guest of `guestflow demo` and the init of host commands, so that no binary has to be kept in the source.

use std::env;
use std::path::Path;
use std::process::Command;

const FLAGS: &str = "-O1 -ffreestanding -nostdlib -static -fno-pie -no-pie -fno-stack-protector -fcf-protection=none \
                     -mgeneral-regs-only -Wl,--build-id";

fn main() {
    compile("images/demo/guest.c", "-g", "demo.elf");
    compile("src/tracer/host_command/init.c", "-s", "init.elf");
}

fn compile(source: &str, flag: &str, name: &str) {
    println!("cargo::rerun-if-changed={source}");
    if env::var_os("CARGO_FEATURE_KVM").is_none() {
        return;
    }
    let output = Path::new(&env::var_os("OUT_DIR").expect("cargo sets OUT_DIR")).join(name);
    let status = Command::new("gcc").args(FLAGS.split_whitespace()).args([flag, source, "-o"]).arg(output).status();
    let fix = "install gcc for x86-64 and Linux's headers";
    assert!(status.is_ok_and(|status| status.success()), "gcc could not build {source}; {fix}");
}
