//! PE/COFF files: EFI applications and drivers.

use object::read::pe::{ImageNtHeaders, ImageOptionalHeader, PeFile};
use object::{FileKind, LittleEndian as LE, pe};

use super::{Image, Protocol, Segment};
use crate::config::CpuMode;
use crate::error::{Error, Result, bail};

const MAX_SECTIONS: usize = 256;

pub(crate) fn is_pe(file: &[u8]) -> bool {
    matches!(FileKind::parse(file), Ok(FileKind::Pe32 | FileKind::Pe64))
}

fn truncated<E>(_: E) -> Error {
    Error::new("the PE file is truncated or damaged; copy or build it again")
}

/// The file at the addresses that it was linked for, and the subsystem that it runs in.
pub(super) fn parse(file: &[u8]) -> Result<(Image, u16)> {
    match FileKind::parse(file).map_err(truncated)? {
        FileKind::Pe32 => read::<pe::ImageNtHeaders32>(file),
        _ => read::<pe::ImageNtHeaders64>(file),
    }
}

fn read<H: ImageNtHeaders>(file: &[u8]) -> Result<(Image, u16)> {
    let parsed = PeFile::<H>::parse(file).map_err(truncated)?;
    let (header, sections) = (parsed.nt_headers().optional_header(), parsed.section_table());
    let protocol = match parsed.nt_headers().file_header().machine.get(LE) {
        pe::IMAGE_FILE_MACHINE_AMD64 => Protocol::Elf64,
        pe::IMAGE_FILE_MACHINE_I386 => Protocol::Flat(CpuMode::Protected),
        pe::IMAGE_FILE_MACHINE_ARM64 => bail!("it was built for another architecture, AArch64; build it for x86-64"),
        other => bail!("it was built for another architecture, PE machine {other:#x}; build it for x86-64"),
    };
    let (mut segments, mut unclaimed) = (Vec::new(), file.len());
    for section in sections.iter().take(MAX_SECTIONS) {
        let (bytes, flags) = (section.pe_data(file).map_err(truncated)?, section.characteristics.get(LE));
        unclaimed = unclaimed.checked_sub(bytes.len()).ok_or_else(|| truncated(()))?;
        let start = header.image_base().wrapping_add(section.virtual_address.get(LE).into());
        let segment = Segment::flat(start, bytes, section.virtual_size.get(LE).into())?;
        let executable = flags & (pe::IMAGE_SCN_CNT_CODE | pe::IMAGE_SCN_MEM_EXECUTE) != 0;
        segments.push(Segment { executable, file_offset: section.pointer_to_raw_data.get(LE).into(), ..segment });
    }
    let entry = header.image_base().wrapping_add(header.address_of_entry_point().into());
    Ok((Image::new(protocol, entry, segments), header.subsystem()))
}

/// Refuses a file that OVMF would not start. Other firmware may be for 32-bit code.
pub(super) fn check_application(file: &[u8], is_for_ovmf: bool) -> Result<()> {
    let (image, subsystem) = parse(file)?;
    if !(pe::IMAGE_SUBSYSTEM_EFI_APPLICATION..=pe::IMAGE_SUBSYSTEM_EFI_RUNTIME_DRIVER).contains(&subsystem) {
        bail!("this PE file is not for EFI; link it with /subsystem:efi_application");
    } else if is_for_ovmf && image.protocol != Protocol::Elf64 {
        bail!(
            "it was built for another architecture, 32-bit x86; build it for x86-64, or give 32-bit firmware with --firmware FILE"
        );
    }
    Ok(())
}
