//! The relocations of a position-independent image.

use object::{LittleEndian as LE, elf, pod, read::elf::RelrIterator};

use super::{Elf, bytes_at};
use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::error::{Error, Result, bail};

const DT_RELRSZ: u32 = 35;
const DT_RELR: u32 = 36;

/// Makes the pointers in `image` fit the place that it was moved to.
pub(super) fn apply(image: &mut Elf) -> Result<()> {
    let shift = image.shift;
    for relocation in table::<elf::Rela64<LE>>(image, elf::DT_RELA, elf::DT_RELASZ)? {
        match relocation.r_type(LE, false) {
            elf::R_X86_64_NONE => {}
            elf::R_X86_64_RELATIVE => {
                *word(image, relocation.r_offset.get(LE))? =
                    shift.wrapping_add_signed(relocation.r_addend.get(LE)).to_le_bytes();
            }
            other => bail!("its relocation of type {other} needs a dynamic linker; link it with -static -no-pie"),
        }
    }
    let packed = table::<elf::Relr64<LE>>(image, DT_RELR, DT_RELRSZ)?;
    // The iterator adds to these without checking.
    if packed.iter().map(|entry| entry.0.get(LE)).any(|entry| entry % 2 == 0 && entry > u64::MAX - (1 << 20)) {
        return Err(damaged());
    }
    for linked in RelrIterator::<elf::FileHeader64<LE>>::new(LE, &packed) {
        let pointer = word(image, linked)?;
        *pointer = little_endian(pointer).wrapping_add(shift).to_le_bytes();
    }
    Ok(())
}

fn damaged() -> Error {
    Error::new("its relocations lie outside its segments; rebuild the image")
}

fn table<T: pod::Pod>(image: &Elf, start_tag: u32, size_tag: u32) -> Result<Vec<T>> {
    let Some((start, size @ 1..)) = image.dynamic(start_tag).zip(image.dynamic(size_tag)) else {
        return Ok(Vec::new());
    };
    let bytes = bytes_at(&image.segments, VirtAddr(start) + image.shift).and_then(|bytes| bytes.get(..size as usize));
    bytes.and_then(|bytes| pod::slice_from_all_bytes(bytes).ok()).map(<[T]>::to_vec).ok_or_else(damaged)
}

/// The pointer that was linked at `linked`.
fn word(image: &mut Elf, linked: u64) -> Result<&mut [u8; 8]> {
    let addr = VirtAddr(linked) + image.shift;
    let mut segments = image.segments.iter_mut();
    segments
        .find_map(|segment| segment.bytes.get_mut((addr - segment.virt) as usize..)?.first_chunk_mut())
        .ok_or_else(damaged)
}
