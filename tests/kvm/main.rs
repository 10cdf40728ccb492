//! Tests that run guests, and so need KVM. docs/testing.md describes them.

#[macro_use]
mod harness;

mod bad_input;
mod boot;
mod calls;
mod captures;
mod changing_code;
mod control;
mod disk;
mod endings;
mod exceptions;
mod flow;
mod hostile;
mod instructions;
mod interruptions;
mod jumps;
mod library;
mod linux;
mod modules;
mod paging;
mod saturation;
mod sites;
mod vcpus;
mod zlib;

use harness::with_traps_too;

fn main() {
    let tests = [
        bad_input::tests(),
        boot::tests(),
        with_traps_too(calls::tests),
        with_traps_too(captures::tests),
        with_traps_too(changing_code::tests),
        control::tests(),
        disk::tests(),
        endings::tests(),
        exceptions::tests(),
        with_traps_too(flow::tests),
        hostile::tests(),
        with_traps_too(instructions::tests),
        interruptions::tests(),
        jumps::tests(),
        library::tests(),
        linux::tests(),
        with_traps_too(modules::tests),
        paging::tests(),
        with_traps_too(saturation::tests),
        sites::tests(),
        with_traps_too(vcpus::tests),
        with_traps_too(zlib::tests),
    ];
    libtest_mimic::run(&libtest_mimic::Arguments::from_args(), tests.into_iter().flatten().collect()).exit();
}
