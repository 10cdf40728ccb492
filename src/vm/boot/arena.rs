//! Finding room for a kernel's modules and for what its loader tells it.

use std::ops::Range;
use std::path::Path;

use crate::addr::{PAGE_SIZE, PhysAddr};
use crate::config::Guest;
use crate::error::{Result, bail};
use crate::files;
use crate::image::Image;
use crate::vm::Ram;
use crate::vm::layout::{CONVENTIONAL_END, EXTENDED_START, Layout};

/// Start, length and E820 type of each range.
pub(super) fn memory_map(layout: &Layout) -> impl Iterator<Item = (u64, u64, u64)> {
    const USABLE: u64 = 1;
    const RESERVED: u64 = 2;
    let mut ranges = vec![(PhysAddr(0)..CONVENTIONAL_END, USABLE), (CONVENTIONAL_END..EXTENDED_START, RESERVED)];
    ranges.extend(layout.guest_ram().into_iter().map(|ram| (ram.start.max(EXTENDED_START)..ram.end, USABLE)));
    ranges.insert(3, (layout.area(), RESERVED));
    ranges.into_iter().map(|(range, kind)| (range.start.0, range.end - range.start, kind))
}

/// Whether the image leaves these bytes alone.
pub(super) fn is_free(image: &Image, addr: PhysAddr, length: usize) -> bool {
    image.segments.iter().all(|segment| segment.phys + segment.size <= addr || addr + length as u64 <= segment.phys)
}

/// Hands out memory upwards.
pub(super) struct Arena<'a> {
    pub ram: &'a Ram,
    pub free: Range<PhysAddr>,
}

pub(super) struct Module {
    pub start: u64,
    pub size: u64,
    pub path: String,
    /// Empty, or a space and more.
    pub arguments: String,
}

impl<'a> Arena<'a> {
    /// The low RAM above `image`.
    pub fn above(image: &Image, layout: &Layout, ram: &'a Ram) -> Self {
        let ends = image.segments.iter().map(|segment| segment.phys + segment.size);
        Self { ram, free: ends.fold(EXTENDED_START, PhysAddr::max)..layout.area().start }
    }

    /// Room that holds zeros.
    pub fn reserve(&mut self, size: u64, alignment: u64) -> Result<u64> {
        let start = self.free.start.0.next_multiple_of(alignment);
        self.free.start = PhysAddr(start.saturating_add(size));
        if self.free.start > self.free.end {
            bail!("the guest's modules and boot information do not fit in its RAM; raise --memory");
        }
        Ok(start)
    }

    pub fn put(&mut self, bytes: &[u8], alignment: u64) -> Result<u64> {
        let start = self.reserve(bytes.len() as u64, alignment)?;
        self.ram.load(PhysAddr(start), bytes).map(|()| start)
    }

    pub fn put_text(&mut self, text: &str) -> Result<u64> {
        self.put(&[text.as_bytes(), &[0]].concat(), 1)
    }

    pub fn put_modules(&mut self, guest: &Guest) -> Result<Vec<Module>> {
        let put = |module: &std::path::PathBuf| {
            // The path is the longest part before a space that names a file, since a folder's name may hold spaces too.
            let text = module.to_string_lossy();
            let shorter = text.rmatch_indices(' ').map(|(space, _)| Path::new(&text[..space]));
            let path = std::iter::once(module.as_path()).chain(shorter).find(|path| path.is_file()).unwrap_or(module);
            let (bytes, path) = (files::read(path, guest.memory)?, path.to_string_lossy().into_owned());
            let arguments = text[path.len()..].into();
            Ok(Module { start: self.put(&bytes, PAGE_SIZE)?, size: bytes.len() as u64, path, arguments })
        };
        guest.initrd.iter().map(put).collect()
    }
}
