//! CDs and disks, and which kinds of firmware can boot them. They may be huge, so only a few sectors are read.

use std::fs::File;
use std::io::{Seek, SeekFrom};
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::bytes::little_endian;
use crate::config::Firmware;
use crate::error::{Context, Result, bail};
use crate::units;

const SECTOR: u64 = 512;
const CD_SECTOR: u64 = 2048;
const FIRST_DESCRIPTOR: u64 = 16;
const MAX_DESCRIPTORS: u64 = 32;
/// Where a boot sector's code ends, and its table of partitions begins.
const BOOT_CODE: usize = 440;
const PARTITIONS: u64 = 446;

pub(super) struct Medium {
    file: File,
    pub size: u64,
}

/// The kinds of firmware that find something to start.
#[derive(Clone, Copy, Default)]
pub(super) struct Bootable {
    by_bios: bool,
    by_uefi: bool,
}

impl Bootable {
    /// The firmware that was `asked` for, or else the one that suits.
    pub fn choose(self, asked: Option<&Firmware>) -> Result<Firmware> {
        match asked {
            Some(Firmware::Bios) if !self.by_bios => bail!("it has no boot code for a BIOS; use --firmware uefi"),
            Some(Firmware::Uefi) if !self.by_uefi => {
                bail!("it has no EFI system partition or image; use --firmware bios")
            }
            Some(firmware) => Ok(firmware.clone()),
            None => Ok(if self.by_bios { Firmware::Bios } else { Firmware::Uefi }),
        }
    }
}

impl Medium {
    pub fn open(path: &Path) -> Result<Self> {
        let attempt = format!("cannot read {}", path.display());
        let mut file = File::open(path).context(&attempt)?;
        Ok(Self { size: file.seek(SeekFrom::End(0)).context(&attempt)?, file })
    }

    /// Past the end there are zeros.
    pub fn read(&self, start: u64, length: u64) -> Vec<u8> {
        let mut bytes = vec![0; length as usize];
        let _ = self.file.read_exact_at(&mut bytes[..self.size.saturating_sub(start).min(length) as usize], start);
        bytes
    }

    fn require(&self, size: u64) -> Result<()> {
        if size > self.size {
            let [found, stated] = [self.size, size].map(units::size);
            bail!("it is truncated: it has {found} of its {stated}; copy or build it again");
        }
        Ok(())
    }

    pub fn is_cd(&self) -> bool {
        self.read(FIRST_DESCRIPTOR * CD_SECTOR + 1, 5) == b"CD001"
    }

    /// By ISO 9660's volume descriptors, and El Torito's boot catalog.
    pub fn as_cd(&self) -> Result<Bootable> {
        if !self.is_cd() {
            bail!("it has no ISO 9660 volume, so it is truncated or no CD image; copy or build it again");
        }
        let (mut bootable, sectors) = (Bootable::default(), FIRST_DESCRIPTOR..FIRST_DESCRIPTOR + MAX_DESCRIPTORS);
        self.require((FIRST_DESCRIPTOR + 1) * CD_SECTOR)?;
        for descriptor in sectors.map(|sector| self.read(sector * CD_SECTOR, CD_SECTOR)) {
            match descriptor[0] {
                1 => self.require(little_endian(&descriptor[80..84]) * little_endian(&descriptor[128..130]))?,
                0 if descriptor[7..].starts_with(b"EL TORITO") => {
                    let catalog = self.read(little_endian(&descriptor[71..75]) * CD_SECTOR, CD_SECTOR);
                    // The validation entry and each section's header name a platform.
                    for header in catalog.chunks(32).filter(|entry| matches!(entry[0], 1 | 0x90 | 0x91)) {
                        bootable.by_bios |= header[1] == 0;
                        bootable.by_uefi |= header[1] == 0xef;
                    }
                }
                0xff => break,
                _ => {}
            }
        }
        if !bootable.by_bios && !bootable.by_uefi {
            bail!(
                "this ISO has nothing to boot on a PC; make it with grub-mkrescue, or add a boot image with xorriso -b or -e"
            );
        }
        Ok(bootable)
    }

    pub fn is_disk(&self) -> bool {
        self.read(510, 2) == [0x55, 0xaa]
    }

    pub fn is_qcow2(&self) -> bool {
        self.read(0, 4) == b"QFI\xfb"
    }

    pub fn has_partitions(&self) -> bool {
        let table = self.read(PARTITIONS, 64);
        // A boot sector may have code where the table would be.
        let is_table = self.is_disk() && table.chunks(16).all(|entry| entry[0] & 0x7f == 0);
        is_table && table.chunks(16).any(|entry| entry[4] != 0)
    }

    pub fn as_disk(&self) -> Result<Bootable> {
        if self.is_qcow2() {
            bail!("this is a qcow2 disk; convert it with `qemu-img convert -O raw`");
        } else if !self.is_disk() {
            bail!("this disk has nothing to boot: its first sector does not end in 55 AA; install a boot loader on it");
        }
        let (first, second) = (self.read(0, SECTOR), self.read(SECTOR, SECTOR));
        let has_partitions = self.has_partitions();
        if second.starts_with(b"EFI PART") {
            let last_sector = little_endian(&second[32..40]);
            self.require(last_sector.saturating_add(1).saturating_mul(SECTOR))?;
        }
        let is_efi_volume = self.has_efi_folder(&first);
        // The tools that make a FAT volume give it boot code that starts nothing.
        let has_stub = is_efi_volume && [&b"MTOO"[..], b"mkfs", b"mkdo"].contains(&&first[3..7]);
        let by_bios = !has_stub && first[..BOOT_CODE].iter().any(|byte| *byte != 0);
        if !by_bios && !has_partitions && !is_efi_volume {
            bail!("this disk has nothing to boot: it has no boot code and no partitions; install a boot loader on it");
        }
        Ok(Bootable { by_bios, by_uefi: has_partitions || is_efi_volume })
    }

    /// Whether the whole disk is a FAT volume, with what UEFI looks for near the start of its root folder.
    fn has_efi_folder(&self, boot_sector: &[u8]) -> bool {
        let field = |at: usize, size: usize| little_endian(&boot_sector[at..at + size]);
        let (table_size, clusters_before_root) = match field(22, 2) {
            0 => (field(36, 4), field(44, 4).saturating_sub(2)),
            size => (size, 0),
        };
        let root = field(14, 2) + field(16, 1) * table_size + clusters_before_root * field(13, 1);
        let entries = self.read(root * field(11, 2), 16 << 10);
        entries.chunks(32).any(|entry| entry.starts_with(b"EFI        ") || entry.starts_with(b"STARTUP NSH"))
    }
}
