//! The Multiboot header.

use super::{Elf, Image, Protocol, Segment};
use crate::bytes::little_endian;
use crate::error::{Result, bail};

const MAGIC: u32 = 0x1bad_b002;
const MAGIC_2: u32 = 0xe852_50d6;
const HAS_ADDRESSES: u32 = 1 << 16;

#[derive(Clone, Copy)]
pub(super) struct Header {
    /// In the file.
    offset: usize,
    flags: u32,
}

fn words<const N: usize>(file: &[u8], offset: usize) -> Option<[u32; N]> {
    let bytes = file.get(offset..offset + 4 * N)?;
    Some(std::array::from_fn(|index| little_endian(&bytes[4 * index..][..4]) as u32))
}

/// Where `N` words start with `magic` and sum to zero.
fn search<const N: usize>(file: &[u8], magic: u32, within: usize) -> Option<(usize, [u32; N])> {
    let mut candidates = (0..within).step_by(4).map_while(|offset| Some((offset, words::<N>(file, offset)?)));
    candidates.find(|(_, words)| words[0] == magic && words.iter().copied().fold(0, u32::wrapping_add) == 0)
}

pub(super) fn refuse_version_2(file: &[u8]) -> Result<()> {
    if search::<4>(file, MAGIC_2, 32 << 10).is_some() {
        bail!("a Multiboot 2 image is not supported; add a Multiboot 1 header or a PVH note");
    }
    Ok(())
}

impl Header {
    pub fn find(file: &[u8]) -> Option<Self> {
        search(file, MAGIC, 8 << 10).map(|(offset, [_, flags, _])| Self { offset, flags })
    }

    pub fn has_addresses(&self) -> bool {
        self.flags & HAS_ADDRESSES != 0
    }

    /// Loads `file` as the header's address fields say.
    pub fn load(self, file: &[u8]) -> Result<Image> {
        let Some([header, start, end, bss_end, entry]) = words(file, self.offset + 12).map(|all| all.map(u64::from))
        else {
            bail!("its Multiboot header is truncated; copy or build the image again");
        };
        let skipped = header.checked_sub(start).and_then(|lead| self.offset.checked_sub(lead as usize));
        let Some(rest) = skipped.filter(|_| end == 0 || end > start).map(|skipped| &file[skipped..]) else {
            bail!("its Multiboot address fields contradict each other; check header_addr, load_addr and load_end_addr");
        };
        let Some(bytes) = (if end == 0 { Some(rest) } else { rest.get(..(end - start) as usize) }) else {
            bail!("the file is truncated: it ends before its Multiboot load_end_addr; copy or build it again");
        };
        if entry.wrapping_sub(start) >= bytes.len() as u64 {
            bail!("its entry point {entry:#x} is not in the loaded bytes; check the Multiboot entry_addr");
        }
        let whole = Segment::flat(start, bytes, bss_end.saturating_sub(start).max(bytes.len() as u64))?;
        let Ok(elf) = Elf::parse(file) else { return Ok(Image::new(Protocol::Multiboot, entry, vec![whole])) };
        Ok(Image { build_id: elf.build_id, ..Image::new(Protocol::Multiboot, entry, divide(whole, elf.segments)) })
    }
}

/// Cuts `whole` where the ELF segments in it start, so that each piece has the virtual address it was linked for.
fn divide(mut whole: Segment, mut linked: Vec<Segment>) -> Vec<Segment> {
    linked.sort_by_key(|part| part.phys);
    let mut pieces = Vec::new();
    for part in linked.iter().rev() {
        // A segment may start before `whole` does, with the ELF header.
        let phys = part.phys.max(whole.phys);
        let (Some(offset), Some(lead)) = (whole.physical_offset_of(phys), part.physical_offset_of(phys)) else {
            continue;
        };
        let size = whole.size - offset;
        if (part.virt + lead).0.checked_add(size).is_some() {
            let bytes = whole.bytes.split_off(whole.bytes.len().min(offset as usize));
            pieces.push(Segment { virt: part.virt + lead, phys, bytes, size, executable: true, file_offset: 0 });
            whole.size = offset;
        }
    }
    pieces.extend((whole.size > 0).then_some(whole));
    pieces.reverse();
    pieces
}
