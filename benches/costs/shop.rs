//! A temporary folder, and the programs that are built in it.

use std::path::{Path, PathBuf};
use std::process::Command;

use tempfile::TempDir;

use crate::measure::run;

pub const SOURCES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/costs/programs");

pub struct Shop(TempDir);

pub struct Guest {
    pub elf: PathBuf,
    /// On each vCPU.
    pub calls: u64,
    pub entry: u64,
}

impl Shop {
    pub fn new() -> Self {
        // The recordings are to be on a disk, which the system's temporary folder may not be.
        let shop = Self(TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
        shop.run("gcc", &["-O2", "-o", "floor", &format!("{SOURCES}/floor.c")]);
        shop.run("gcc", &["-O2", "-shared", "-fPIC", "-o", "count_exits.so", &format!("{SOURCES}/count_exits.c")]);
        shop
    }

    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn command(&self, program: &str, args: &[&str]) -> Command {
        let mut command = Command::new(program);
        command.current_dir(&self.0).args(args);
        command
    }

    pub fn guestflow(&self, args: &[&str]) -> Command {
        self.command(env!("CARGO_BIN_EXE_guestflow"), args)
    }

    pub fn run(&self, program: &str, args: &[&str]) -> String {
        run(&mut self.command(program, args)).stdout
    }

    pub fn gcc(&self, arguments: &str) {
        self.run("gcc", &Vec::from_iter(arguments.split_whitespace()));
    }

    /// A build of programs/guest.c. `variant` is one of the macros that it names, or `PLAIN`.
    pub fn guest(&self, variant: &str, calls: u64) -> Guest {
        self.build("guest.c", variant, calls)
    }

    /// A build of programs/requests.c with these further `flags`, under a name of its own.
    pub fn requests(&self, name: &str, flags: &str, calls: u64) -> Guest {
        self.build(&format!("requests.c -g {flags}"), name, calls)
    }

    fn build(&self, source: &str, variant: &str, calls: u64) -> Guest {
        let name = format!("{variant}-{calls}");
        self.gcc(&format!(
            "-O2 -D{variant} -DCALLS={calls}ul -mgeneral-regs-only -fno-pic -nostdlib -static -no-pie {SOURCES}/{source} \
             -fno-asynchronous-unwind-tables -Wl,-e,entry,-Ttext-segment=0xff000,--build-id=none -o {name}"
        ));
        let symbols = self.run("nm", &[&name]);
        let entry = symbols.lines().find_map(|line| line.strip_suffix(" T entry")).unwrap();
        Guest { elf: self.path(name), calls, entry: u64::from_str_radix(entry, 16).unwrap() }
    }
}
