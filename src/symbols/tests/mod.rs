//! Programs built by real compilers, checked against binutils and against running them.

pub(crate) mod damage;
mod graphs;
mod names;
mod running;
mod sites;
pub(crate) mod stepper;
mod types;

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::process::Command;

use super::{Program, Want};
use crate::addr::VirtAddr;
use crate::config::{Guest, Text};

const INPUTS: [(&str, &str); 6] = [
    ("calls.c", include_str!("inputs/calls.c")),
    ("classes.cc", include_str!("inputs/classes.cc")),
    ("flow.c", include_str!("inputs/flow.c")),
    ("lines.c", include_str!("inputs/lines.c")),
    ("scalars.rs", include_str!("inputs/scalars.rs")),
    ("types.c", include_str!("inputs/types.c")),
];

/// A folder to build in, which holds the inputs.
pub(crate) struct Workshop(tempfile::TempDir);

impl Workshop {
    pub fn new() -> Self {
        let shop = Self(tempfile::tempdir().unwrap());
        for (name, text) in INPUTS {
            shop.write(name, text);
        }
        shop
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn write(&self, name: &str, contents: impl AsRef<[u8]>) {
        std::fs::write(self.path(name), contents).unwrap();
    }

    pub fn read(&self, name: &str) -> Vec<u8> {
        std::fs::read(self.path(name)).unwrap()
    }

    /// What a shell command prints.
    pub fn run(&self, command: &str) -> String {
        let output = Command::new("sh").args(["-c", command]).current_dir(self.0.path()).output().unwrap();
        assert!(output.status.success(), "{command}: {}", String::from_utf8_lossy(&output.stderr));
        String::from_utf8(output.stdout).unwrap()
    }

    /// Builds `guest` with no C library.
    pub fn link(&self, arguments: &str) {
        self.run(&format!("gcc -nostdlib -ffreestanding -fno-stack-protector -static -o guest {arguments}"));
    }

    pub fn guest(&self) -> Guest {
        Guest::new(self.path("guest"))
    }

    pub fn load(&self) -> Program {
        Program::load(&self.guest()).unwrap()
    }

    pub fn gcc(&self, arguments: &str) -> Program {
        self.link(arguments);
        self.load()
    }

    pub fn rustc(&self, level: u8) -> Program {
        let link = "-C relocation-model=static -C link-arg=-nostdlib -C link-arg=-static";
        self.run(&format!("rustc --edition 2024 -g -C opt-level={level} -C panic=abort {link} -o guest scalars.rs"));
        self.load()
    }

    /// The address that `nm` gives a symbol of `guest`.
    pub fn nm(&self, name: &str) -> VirtAddr {
        VirtAddr(hex(&self.run(&format!("nm guest | grep ' {name}$'"))))
    }

    /// Each instruction of `guest` as `objdump` shows it.
    fn objdump(&self) -> BTreeMap<VirtAddr, String> {
        let listing = self.run("objdump -d --no-show-raw-insn guest");
        let lines = listing.lines().filter_map(|line| line.split_once(":\t"));
        lines.map(|(addr, text)| (VirtAddr(hex(addr)), text.into())).collect()
    }
}

/// The number that `text` starts with.
fn hex(text: &str) -> u64 {
    u64::from_str_radix(text.split_whitespace().next().unwrap().trim_start_matches("0x"), 16).unwrap()
}

fn sites(program: &Program, at: &str) -> Vec<VirtAddr> {
    program.sites(&Text::new(at), Want::default()).unwrap()
}

#[track_caller]
pub(crate) fn assert_refused<T>(result: crate::Result<T>, words: &[&str]) {
    let message = result.err().unwrap_or_else(|| panic!("accepted, instead of {words:?}")).to_string();
    assert!(words.iter().all(|word| message.contains(word)) && !message.contains('\n'), "{message}");
}
