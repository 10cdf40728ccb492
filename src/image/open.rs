//! Recognising what kind of image a file is.

use std::fs;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};

use super::media::{Bootable, Medium};
use super::multiboot::Header;
use super::{Elf, Image, Protocol, Segment, Target, firmware, limine, linux, pe, relocate};
use crate::addr::PhysAddr;
use crate::config::{CpuMode, Firmware, Guest};
use crate::error::{Context, Result, bail};
use crate::files;

/// The largest image or symbol file. A CD or a disk may have any size.
pub(crate) const MAX_FILE: u64 = 2 << 30;
/// A larger file without a header is taken for a disk, and not read whole.
const ONLY_A_DISK: u64 = 64 << 20;
/// Where a position-independent image is loaded.
const PIE_BASE: u64 = 0x40_0000;

impl Image {
    /// The guest's image, and the ELF file that describes it, if any: its own, or one that is packed inside.
    pub fn open(guest: &Guest) -> Result<(Self, Vec<u8>)> {
        if guest.image.as_os_str().is_empty() {
            return Ok((without_image(guest)?, Vec::new()));
        }
        let (image, file) = match recognise_medium(guest)? {
            Some(image) => (image, Vec::new()),
            None => recognise(guest, files::read(&guest.image, MAX_FILE)?).context(guest.image.display())?,
        };
        Ok((Self { path: guest.image.clone(), ..image }, file))
    }

    /// A program that the guest loads by itself, where it was linked, and the ELF or PE file that describes it.
    pub fn as_linked(file: Vec<u8>) -> Result<(Self, Vec<u8>)> {
        if linux::holds_linux(&file) {
            return linux::from_bzimage(&file);
        } else if pe::is_pe(&file) {
            return Ok((pe::parse(&file)?.0, file));
        }
        let elf = Elf::parse(&file)?;
        let header = Header::version_1(&file).ok().flatten().or_else(|| Header::version_2(&file).ok().flatten());
        let image = match header {
            _ if linux::is_vmlinux(&elf) => return linux::from_vmlinux(elf, file),
            // A kernel may have a header for one loader, and be started at its ELF entry point by another.
            Some(header) if !limine::is_kernel(&elf) => header.load(&file)?,
            // A library or a driver may have no entry point.
            _ => {
                let (protocol, entry) = match elf.physical_entry() {
                    0x500..0x1_0000 if !elf.is_position_independent && !elf.has_function_at_entry(&file) => {
                        (Protocol::Flat(CpuMode::Real), elf.physical_entry())
                    }
                    _ if elf.is_64 => (Protocol::Elf64, elf.virtual_entry()),
                    entry => (Protocol::Flat(CpuMode::Protected), entry),
                };
                Self { build_id: elf.build_id, ..Self::new(protocol, entry, elf.segments) }
            }
        };
        Ok((image, file))
    }
}

/// As on a real machine, the firmware starts, and looks for something to boot in the drives.
fn without_image(guest: &Guest) -> Result<Image> {
    let asked = guest.firmware.as_ref();
    let suitable = |path: &PathBuf, kind: fn(&Medium) -> Result<Bootable>| {
        let firmware = kind(&Medium::open(path)?).and_then(|bootable| bootable.choose(asked));
        Ok((path.clone(), firmware.context(path.display())?))
    };
    let cds = guest.cdroms.iter().map(|path| suitable(path, Medium::as_cd));
    let drives = cds.chain(guest.disks().map(|path| suitable(path, Medium::as_disk)));
    match (asked, drives.reduce(|first: Result<_>, next| first.or_else(|error| next.map_err(|_| error)))) {
        // The user's own firmware may boot anything, and UEFI's shell is of use with any disk.
        (Some(own @ Firmware::File(_)), _) | (Some(own), None) => firmware::open(own, Target::Anything),
        (Some(Firmware::Uefi), _) if guest.cdroms.is_empty() => firmware::open(&Firmware::Uefi, Target::Anything),
        (_, Some(drive)) => {
            let (path, firmware) = drive?;
            Ok(Image { path, ..firmware::open(&firmware, Target::FirstDrive)? })
        }
        (None, None) => bail!("no guest image was given; name one on the command line, or as `image` under [guest]"),
    }
}

/// The firmware that boots the guest's image, if that is a CD or a disk.
fn recognise_medium(guest: &Guest) -> Result<Option<Image>> {
    let (path, kind) = (&guest.image, fs::metadata(&guest.image).map(|found| found.file_type()));
    if guest.flat.is_some() || !kind.is_ok_and(|kind| kind.is_file() || kind.is_block_device()) {
        return Ok(None);
    }
    let medium = Medium::open(path)?;
    let head = medium.read(0, 33 << 10);
    // GRUB's core, which follows the boot sector of its disk, has a Multiboot header too.
    let is_flat_kernel = Header::version_1(&head)
        .is_ok_and(|header| header.is_some_and(|header| header.has_addresses()))
        && !medium.has_partitions()
        && !medium.is_cd();
    let has_own_header = Elf::is_elf(&head) || pe::is_pe(&head) || linux::is_bzimage(&head) || is_flat_kernel;
    let may_be_kernel = [Header::version_1, Header::version_2].iter().any(|find| !matches!(find(&head), Ok(None)));
    let (bootable, target) = if has_own_header {
        return Ok(None);
    } else if medium.is_cd() || has_extension(path, "iso") && !(medium.is_disk() && medium.size > 64 << 10) {
        (medium.as_cd(), Target::Cdrom(path.clone()))
    } else if medium.is_disk() || medium.is_qcow2() || medium.size > ONLY_A_DISK && !may_be_kernel {
        (medium.as_disk(), Target::Disk(path.clone()))
    } else {
        return Ok(None);
    };
    let firmware = bootable.and_then(|bootable| bootable.choose(guest.firmware.as_ref())).context(path.display())?;
    firmware::open(&firmware, target).map(Some)
}

fn has_extension(path: &Path, wanted: &str) -> bool {
    path.extension().is_some_and(|extension| extension.eq_ignore_ascii_case(wanted))
}

fn recognise(guest: &Guest, file: Vec<u8>) -> Result<(Image, Vec<u8>)> {
    let (asked, is_bzimage) = (guest.firmware.as_ref(), linux::is_bzimage(&file));
    let image = match (guest.flat, asked) {
        _ if file.is_empty() => bail!("the file is empty; rebuild the image"),
        (Some(mode), None) => flat(mode, guest.load_address, &file)?,
        (None, None) if linux::holds_linux(&file) => return linux::from_bzimage(&file),
        (None, None) if is_bzimage && linux::has_32_bit_entry(&file) => linux::from_other(&file)?,
        (None, _) if is_bzimage && (matches!(asked, None | Some(Firmware::Bios)) || !pe::is_pe(&file)) => {
            linux::check_setup(&file)?;
            firmware::open(asked.unwrap_or(&Firmware::Bios), Target::Setup(file.clone()))?
        }
        (None, _) if pe::is_pe(&file) && Header::version_1(&file)?.is_none_or(|it| !it.has_addresses()) => {
            if asked == Some(&Firmware::Bios) {
                bail!("a BIOS cannot start an EFI application; use --firmware uefi");
            }
            pe::check_application(&file, !matches!(asked, Some(Firmware::File(_))))?;
            firmware::open(asked.unwrap_or(&Firmware::Uefi), Target::Application(file.clone()))?
        }
        (_, Some(_)) => {
            bail!(
                "firmware boots an ISO, a disk, an EFI application or a bzImage, and this is none; leave out --firmware, or put it on an ISO with grub-mkrescue"
            )
        }
        (None, None) if Elf::is_elf(&file) => return recognise_elf(file),
        (None, None) => recognise_raw(&guest.image, &file)?,
    };
    Ok((image, Vec::new()))
}

fn recognise_raw(path: &Path, file: &[u8]) -> Result<Image> {
    if let Some(header) = Header::version_1(file)?.map_or_else(|| Header::version_2(file), |it| Ok(Some(it)))? {
        header.load(file)
    } else if firmware::is_rom(file) {
        firmware::open(&Firmware::File(path.into()), Target::Anything)
    } else {
        bail!(
            "it has nothing to boot: no ELF, PE, Linux or Multiboot header, no ISO volume, and no 55 AA at the end of its first sector; for a flat binary, add --flat real|protected|long"
        )
    }
}

fn flat(mode: CpuMode, load_address: Option<PhysAddr>, file: &[u8]) -> Result<Image> {
    let start = load_address.map_or(if mode == CpuMode::Real { 0x7c00 } else { 0x10_0000 }, |addr| addr.0);
    let segment = Segment::flat(start, file, file.len() as u64)?;
    let end = start + segment.size;
    match mode {
        CpuMode::Real if end > 1 << 20 => {
            bail!("real-mode code must lie below 1 MiB, but this ends at {end:#x}; lower the load address")
        }
        CpuMode::Protected if end > 1 << 32 => {
            bail!("protected-mode code must lie below 4 GiB, but this ends at {end:#x}; lower the load address")
        }
        _ => Ok(Image::new(Protocol::Flat(mode), start, vec![segment])),
    }
}

/// A kernel may offer several protocols. Scripts rely on which one wins, so the order must stay.
fn recognise_elf(file: Vec<u8>) -> Result<(Image, Vec<u8>)> {
    let version_1 = Header::version_1(&file)?;
    if let Some(header) = version_1.filter(Header::has_addresses) {
        return Ok((header.load(&file)?, file));
    }
    let mut elf = Elf::parse(&file)?;
    let image = if elf.dynamic(object::elf::DT_NEEDED).is_some() {
        bail!("this is a dynamically linked program, which needs an operating system; link it with -static -nostdlib");
    } else if linux::is_vmlinux(&elf) {
        return linux::from_vmlinux(elf, file);
    } else if let Some(header) = version_1 {
        header.load(&file)?
    } else if let Some(entry) = elf.pvh_entry {
        Image::from_elf(Protocol::Pvh, entry, elf)?
    } else if limine::is_kernel(&elf) {
        Image { file: file.clone(), ..limine::load(elf)? }
    } else if let Some(header) = Header::version_2(&file)? {
        Image { file: file.clone(), ..header.load(&file)? }
    } else if !elf.is_64 {
        bail!("a 32-bit ELF needs a Multiboot header in its first 8 KiB, or a PVH note; add one, or build for x86-64");
    } else {
        if elf.is_position_independent {
            let is_low = elf.segments.iter().any(|segment| segment.virt.0 < PIE_BASE);
            elf.move_by(if is_low { PIE_BASE } else { 0 })?;
            relocate::apply(&mut elf)?;
        }
        Image::from_elf(Protocol::Elf64, elf.entry, elf)?
    };
    Ok((image, file))
}
