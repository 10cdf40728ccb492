//! guestflow beside the floors, QEMU + GDB, uftrace, perf and DuckDB, on the same guest work. docs/performance.md has the method.
//!
//! Arguments choose sections by name.

mod contenders;
mod jumps;
mod measure;
mod reading;
mod shop;
mod times;
mod tracing;

use shop::Shop;

type Section = (&'static str, fn(&Shop));

const SECTIONS: [Section; 16] = [
    ("traps", tracing::traps),
    ("exits", tracing::exits),
    ("peers", tracing::peers),
    ("jumps", jumps::jumps),
    ("calls", jumps::calls),
    ("times", times::times),
    ("kernels", jumps::kernels),
    ("branches", jumps::branches),
    ("bystanders", tracing::bystanders),
    ("watchpoints", tracing::watchpoints),
    ("breakpoints", tracing::breakpoints),
    ("events", tracing::events),
    ("scaling", tracing::scaling),
    ("queries", reading::queries),
    ("memory", reading::memory),
    ("sites", reading::sites),
];

fn main() {
    let chosen = Vec::from_iter(std::env::args().skip(1).filter(|argument| !argument.starts_with('-')));
    let shop = Shop::new();
    for (name, section) in SECTIONS {
        if chosen.is_empty() || chosen.iter().any(|choice| choice == name) {
            println!("\n{name}");
            section(&shop);
        }
    }
}
