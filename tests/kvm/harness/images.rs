//! The built guests, and what binutils says about them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::sync::LazyLock;

use super::scaled;

static FOLDER: LazyLock<PathBuf> =
    LazyLock::new(|| std::env::var_os("GUESTFLOW_GUESTS").map_or_else(build, Into::into));

fn build() -> PathBuf {
    let folder = Path::new(env!("CARGO_TARGET_TMPDIR")).join(format!("guests-{}", scaled(100)));
    let make = Command::new("make")
        .args(["-s", "-j4", "-C", concat!(env!("CARGO_MANIFEST_DIR"), "/guest-tests")])
        .args([format!("OUT={}", folder.display()), format!("SCALE={}", scaled(100))])
        .status();
    assert!(make.is_ok_and(|status| status.success()), "cannot build the guests; scripts/test installs what they need");
    folder
}

/// A file that guest-tests/Makefile builds. A name without an extension means the ELF image.
pub fn built(name: &str) -> PathBuf {
    let path = FOLDER.join(name);
    if path.extension().is_some() { path } else { path.with_extension("elf") }
}

fn listing(guest: &str, kind: &str) -> String {
    fs::read_to_string(built(guest).with_extension(kind)).unwrap()
}

/// The address that nm gives for `name`.
#[track_caller]
pub fn symbol(guest: &str, name: &str) -> u64 {
    let symbols = listing(guest, "nm");
    let line = symbols.lines().find(|line| line.rsplit(' ').next() == Some(name));
    let (address, _) = line.and_then(|line| line.split_once(' ')).unwrap_or_else(|| panic!("{guest} has no {name}"));
    u64::from_str_radix(address, 16).unwrap()
}

/// The address and text of each instruction that objdump finds.
pub fn instructions(guest: &str) -> Vec<(u64, String)> {
    let parse = |line: &str| {
        let (address, text) = line.split_once(":\t")?;
        Some((u64::from_str_radix(address.trim(), 16).ok()?, text.trim().into()))
    };
    listing(guest, "dis").lines().filter_map(parse).collect()
}
