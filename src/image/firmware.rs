//! Firmware: finding the distribution's, placing its ROM, and what it is to boot.

use std::path::{Path, PathBuf};

use super::{Image, Protocol, Segment, Startup, Target};
use crate::config::Firmware;
use crate::error::{Context, Result, bail};
use crate::files;

/// The ROM ends where the local APIC and KVM's own pages begin.
const MAX_ROM: u64 = 16 << 20;
const ROM_UNIT: usize = 64 << 10;
const RESET_VECTOR: u64 = 0xffff_fff0;
/// So much of the ROM's end is also seen just below 1 MiB.
const LOW_ALIAS: usize = 128 << 10;

/// A file that distributions install: their packages, and its paths below /usr/share.
struct Stock {
    name: &'static str,
    packages: &'static str,
    paths: &'static [&'static str],
}

const SEABIOS: Stock = Stock {
    name: "SeaBIOS",
    packages: "seabios",
    paths: &["seabios/bios-256k.bin", "qemu/bios-256k.bin", "seabios/bios.bin"],
};
const VGA_BIOS: Stock = Stock {
    name: "SeaBIOS's VGA BIOS",
    packages: "seabios (seavgabios-bin on Fedora)",
    paths: &["seabios/vgabios-stdvga.bin", "seavgabios/vgabios-stdvga.bin", "qemu/vgabios-stdvga.bin"],
};
const OVMF: Stock = Stock {
    name: "OVMF",
    packages: "ovmf (edk2-ovmf on Fedora and Arch)",
    paths: &[
        "ovmf/OVMF.fd",
        "OVMF/OVMF_CODE_4M.fd",
        "OVMF/OVMF_CODE.fd",
        "edk2/x64/OVMF.4m.fd",
        "qemu/ovmf-x86_64.bin",
    ],
};

impl Stock {
    fn find(&self) -> Result<PathBuf> {
        let listed = std::env::var_os("XDG_DATA_DIRS").filter(|listed| !listed.is_empty());
        // A desktop's list may leave out the system's folder, so that always comes last.
        let folders = listed.iter().flat_map(std::env::split_paths).chain(["/usr/share".into()]);
        self.find_in(folders)
    }

    fn find_in(&self, folders: impl IntoIterator<Item = PathBuf>) -> Result<PathBuf> {
        let mut paths = folders.into_iter().flat_map(|folder| self.paths.iter().map(move |path| folder.join(path)));
        let Some(path) = paths.find(|path| path.is_file()) else {
            bail!("{} is not installed; install the package {}, or give --firmware FILE", self.name, self.packages)
        };
        Ok(path)
    }
}

/// Whether `file` has the size of a ROM, and at the reset vector an instruction that firmware starts with.
pub(super) fn is_rom(file: &[u8]) -> bool {
    let is_start = |code: &[u8]| matches!(code, [0xe9..=0xeb, ..] | [0x90, 0x90, ..] | [0x0f, 0x09 | 0x20, ..]);
    has_rom_size(file) && is_start(&file[file.len() - 16..])
}

fn has_rom_size(file: &[u8]) -> bool {
    !file.is_empty() && file.len().is_multiple_of(ROM_UNIT) && file.len() as u64 <= MAX_ROM
}

/// The image that is `firmware`, which is to boot `target`.
pub(super) fn open(firmware: &Firmware, target: Target) -> Result<Image> {
    let path = match firmware {
        Firmware::Bios => SEABIOS.find()?,
        Firmware::Uefi => OVMF.find()?,
        Firmware::File(path) => path.clone(),
    };
    let rom =
        files::read(&path, MAX_ROM).map_err(|error| error.with_fix("--firmware takes bios, uefi or a ROM image"))?;
    let vga_bios = match firmware {
        Firmware::Bios => Some(VGA_BIOS.find()?),
        Firmware::Uefi => None,
        Firmware::File(_) => VGA_BIOS.find().ok(),
    };
    let vga_bios = vga_bios.map(|path| files::read(&path, MAX_ROM)).transpose()?;
    let startup = Startup { target, vga_bios, is_stock: !matches!(firmware, Firmware::File(_)) };
    Ok(Image { startup: Some(startup), ..place(&rom, &path).context(path.display())? })
}

fn place(rom: &[u8], path: &Path) -> Result<Image> {
    if !has_rom_size(rom) {
        bail!("a firmware image has a multiple of 64K bytes, and this has {}; give the whole ROM", rom.len());
    }
    let ending_at = |end: u64, bytes: &[u8]| Segment::flat(end - bytes.len() as u64, bytes, bytes.len() as u64);
    let low = ending_at(1 << 20, &rom[rom.len().saturating_sub(LOW_ALIAS)..])?;
    let segments = vec![low, ending_at(1 << 32, rom)?];
    Ok(Image { path: path.into(), ..Image::new(Protocol::Firmware, RESET_VECTOR, segments) })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn missing_firmware_names_its_package() {
        let folder = tempfile::tempdir().unwrap();
        let message = OVMF.find_in([folder.path().into()]).unwrap_err().to_string();
        assert!(
            ["OVMF is not installed", "package ovmf", "--firmware"].iter().all(|it| message.contains(it)),
            "{message}"
        );
        std::fs::create_dir(folder.path().join("qemu")).unwrap();
        std::fs::write(folder.path().join("qemu/bios-256k.bin"), []).unwrap();
        assert_eq!(SEABIOS.find_in([folder.path().into()]).unwrap(), folder.path().join("qemu/bios-256k.bin"));
    }
}
