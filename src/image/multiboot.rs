//! The headers of Multiboot 1 and 2.

use super::{Elf, Image, Protocol, Segment, VideoMode};
use crate::bytes::little_endian;
use crate::error::{Result, bail};

const MAGIC: u32 = 0x1bad_b002;
const MAGIC_2: u32 = 0xe852_50d6;
const WANTS_VIDEO_MODE: u32 = 1 << 2;
const HAS_ADDRESSES: u32 = 1 << 16;

/// What a header of either version asks of the loader.
#[derive(Clone, Copy)]
pub(super) struct Header {
    pub protocol: Protocol,
    /// In the file.
    offset: usize,
    /// Those of the header, of the start and the end of the loaded bytes, and of the end of the zeros after them.
    addresses: Option<[u32; 4]>,
    entry: Option<u32>,
    video_mode: Option<VideoMode>,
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

fn required<const N: usize>(file: &[u8], offset: usize) -> Result<[u32; N]> {
    let Some(words) = words(file, offset) else {
        bail!("its Multiboot header is truncated; copy or build the image again")
    };
    Ok(words)
}

impl Header {
    fn new(protocol: Protocol, offset: usize) -> Self {
        Self { protocol, offset, addresses: None, entry: None, video_mode: None }
    }

    pub fn version_1(file: &[u8]) -> Result<Option<Self>> {
        let Some((offset, [_, flags, _])) = search(file, MAGIC, 8 << 10) else { return Ok(None) };
        let mut header = Self::new(Protocol::Multiboot, offset);
        if flags & HAS_ADDRESSES != 0 {
            let [addresses @ .., entry] = required::<5>(file, offset + 12)?;
            (header.addresses, header.entry) = (Some(addresses), Some(entry));
        }
        if let Some([0, width, height]) = words(file, offset + 32).filter(|_| flags & WANTS_VIDEO_MODE != 0) {
            header.video_mode = Some(VideoMode::near(width, height));
        }
        Ok(Some(header))
    }

    pub fn version_2(file: &[u8]) -> Result<Option<Self>> {
        const IS_OPTIONAL: u32 = 1 << 16;
        const LAST_KNOWN_TAG: u32 = 10;
        const TEXT_MODE: [u32; 3] = [80, 25, 0];
        let Some((offset, [_, architecture, length, _])) = search(file, MAGIC_2, 32 << 10) else { return Ok(None) };
        if architecture != 0 {
            bail!("its Multiboot 2 header is for another architecture, number {architecture}; use 0, for i386");
        }
        let (mut header, mut tag) = (Self::new(Protocol::Multiboot2, offset), offset + 16);
        while tag < offset + length as usize {
            let [kind, size] = required(file, tag)?;
            match kind & 0xffff {
                0 => break,
                _ if size < 8 => bail!("a tag of its Multiboot 2 header is damaged; align each tag to 8 bytes"),
                2 => header.addresses = Some(required(file, tag + 8)?),
                3 => header.entry = Some(required::<1>(file, tag + 8)?[0]),
                5 => match required(file, tag + 8)? {
                    TEXT_MODE => {}
                    [width, height, _] => header.video_mode = Some(VideoMode::near(width, height)),
                },
                other if other > LAST_KNOWN_TAG && kind & IS_OPTIONAL == 0 => {
                    bail!(
                        "its Multiboot 2 header requires the unknown tag {other}; align each tag to 8 bytes, or mark it optional"
                    )
                }
                _ => {}
            }
            tag += (size as usize).next_multiple_of(8);
        }
        Ok(Some(header))
    }

    pub fn has_addresses(&self) -> bool {
        self.addresses.is_some()
    }

    /// Loads `file` as the header's address fields say, or else as ELF.
    pub fn load(self, file: &[u8]) -> Result<Image> {
        let image = match (self.addresses, self.entry) {
            (Some(addresses), Some(entry)) => self.load_by(addresses, entry.into(), file)?,
            (Some(_), None) => bail!("its Multiboot 2 header has an address tag but no entry address tag; add one"),
            _ if !Elf::is_elf(file) => {
                bail!(
                    "its Multiboot header has no address fields and it is not ELF; set bit 16 of the flags and add them, or in version 2 an address tag"
                )
            }
            (None, entry) => {
                let mut elf = Elf::parse(file)?;
                elf.entry = entry.map_or(elf.entry, u64::from);
                Image::from_elf(self.protocol, elf.physical_entry(), elf)?
            }
        };
        Ok(Image { video_mode: self.video_mode, ..image })
    }

    fn load_by(self, addresses: [u32; 4], entry: u64, file: &[u8]) -> Result<Image> {
        let [header, start, end, bss_end] = addresses.map(u64::from);
        let start = if addresses[1] == u32::MAX { header.saturating_sub(self.offset as u64) } else { start };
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
        let Ok(elf) = Elf::parse(file) else { return Ok(Image::new(self.protocol, entry, vec![whole])) };
        Ok(Image { build_id: elf.build_id, ..Image::new(self.protocol, entry, divide(whole, elf.segments)) })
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
            pieces.push(Segment { virt: part.virt + lead, phys, bytes, size, ..whole });
            whole.size = offset;
        }
    }
    pieces.extend((whole.size > 0).then_some(whole));
    pieces.reverse();
    pieces
}
