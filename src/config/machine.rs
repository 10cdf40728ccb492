//! The kinds of machine, firmware and disk controller.

use std::path::{Path, PathBuf};

/// A set of devices.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum Machine {
    /// A serial port, interrupt controllers and one virtio disk. It runs no firmware.
    Micro,
    /// A small PC, with PCI, IDE, VGA and a keyboard.
    Pc,
}

impl Machine {
    pub(crate) const NAMES: &[(&str, Self)] = &[("micro", Self::Micro), ("pc", Self::Pc)];
}

/// What runs from the reset vector.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub enum Firmware {
    /// The distribution's SeaBIOS.
    Bios,
    /// The distribution's OVMF.
    Uefi,
    /// A ROM image, whose end is put at 4 GiB.
    File(PathBuf),
}

impl Firmware {
    /// Anything but the two names is a path from `folder`.
    pub(crate) fn parse(text: &str, folder: &Path) -> Self {
        match text.trim().to_ascii_lowercase().as_str() {
            "bios" => Self::Bios,
            "uefi" => Self::Uefi,
            _ => Self::File(folder.join(text)),
        }
    }
}

/// Where a PC's disks are attached.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
#[non_exhaustive]
pub enum DiskBus {
    /// The two IDE channels, which they share with the CD drives.
    Ide,
    /// A virtio block device on PCI for each.
    Virtio,
}

impl DiskBus {
    pub(crate) const NAMES: &[(&str, Self)] = &[("ide", Self::Ide), ("virtio", Self::Virtio)];
}
