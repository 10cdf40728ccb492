//! Probes in user space. Their patches lie in the page cache, so they follow what the kernel does with its pages.

use std::collections::BTreeMap;
use std::sync::{Arc, Mutex};

use super::guards::{Guard, Mapping};
use super::stopped::Stopped;
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::arm::Arming;
use crate::probe::notify::Images;
use crate::probe::plan::LoadedObject;
use crate::recording::ImageInfo;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::Pause;
use crate::x86::Memory;

const MAX_FILE_NAME: usize = 256;

#[derive(Clone, Copy)]
pub(super) enum Use {
    /// Maps pages of a file, for the fault that its first argument describes.
    Map,
    /// Reads the file that is its first argument.
    Read,
    /// Reads the file that its first argument points to.
    ReadRequest,
    /// Takes the folio that is its second argument out of the cache.
    Evict,
    /// Has copied the second folio to the first, which replaces it.
    Migrate,
    /// Starts or ends writing the folio to its disk.
    WriteBack(bool),
}

/// The first three are essential; kernels differ in which of the others they have.
pub(super) const STOPS: &[(&str, Use)] = &[
    ("filemap_map_pages", Use::Map),
    ("finish_fault", Use::Map),
    ("filemap_unaccount_folio", Use::Evict),
    ("folio_migrate_flags", Use::Migrate),
    ("__folio_start_writeback", Use::WriteBack(true)),
    ("folio_end_writeback", Use::WriteBack(false)),
    ("filemap_read", Use::ReadRequest),
    ("shmem_file_read_iter", Use::ReadRequest),
    ("do_splice", Use::Read),
    ("do_splice_direct", Use::Read),
    ("splice_file_to_pipe", Use::Read),
    ("vfs_copy_file_range", Use::Read),
];

/// A page of the cache that has sites.
#[derive(Clone)]
struct Frame {
    /// The program, and the page's address as that was linked.
    name: String,
    page: VirtAddr,
    /// The file's `address_space`.
    cache: VirtAddr,
    is_being_written: bool,
}

/// Offsets in the kernel's structures.
struct Layout {
    fault_area: u64,
    fault_flags: u64,
    area_start: u64,
    area_end: u64,
    area_flags: u64,
    area_page: u64,
    area_file: u64,
    file_cache: u64,
    file_entry: u64,
    entry_name: u64,
    page_head: u64,
    page_size: u64,
    /// The variable that holds the address of the first `struct page`.
    pages: VirtAddr,
}

pub(super) struct Programs {
    pause: Arc<Pause>,
    arming: Arc<Arming>,
    images: Images,
    layout: Layout,
    /// It changes under a hold, and its lock is never kept while waiting for one.
    frames: Mutex<BTreeMap<PhysAddr, Frame>>,
}

impl Programs {
    /// Fails with the name of a symbol or a member that is needed, and that the kernel lacks.
    pub fn new(kernel: &Program, pause: Arc<Pause>, arming: Arc<Arming>, images: Images) -> Result<Self, String> {
        let address = |name: &str| kernel.address(name).ok_or_else(|| name.to_owned());
        let member =
            |structure, path| kernel.member_offset(structure, path).ok_or_else(|| format!("{structure}.{path}"));
        STOPS[..3].iter().try_for_each(|(name, _)| address(name).map(drop))?;
        let area = |path| member("vm_area_struct", path);
        let layout = Layout {
            fault_area: member("vm_fault", "vma")?,
            fault_flags: member("vm_fault", "flags")?,
            area_start: area("vm_start")?,
            area_end: area("vm_end")?,
            area_flags: area("vm_flags")?,
            area_page: area("vm_pgoff")?,
            area_file: area("vm_file")?,
            file_cache: member("file", "f_mapping")?,
            file_entry: member("file", "f_path.dentry")?,
            entry_name: member("dentry", "d_name.name")?,
            page_head: member("page", "compound_head").or_else(|_| member("page", "compound_info"))?,
            page_size: kernel.struct_size("page").filter(|size| (1..PAGE_SIZE).contains(size)).ok_or("struct page")?,
            pages: address("vmemmap_base")?,
        };
        Ok(Self { pause, arming, images, layout, frames: Mutex::default() })
    }

    /// Gives the guard that the function needs, if any.
    pub fn reached(&self, what: Use, at: Stopped<'_>) -> Result<Option<Guard>> {
        match what {
            Use::Map => return Ok(self.mapping(at).map(|mapping| Guard { maps: Some(mapping), ..Guard::default() })),
            Use::Read | Use::ReadRequest => {
                let file = if matches!(what, Use::Read) { Some(at.argument(0)) } else { at.pointer(at.argument(0)) };
                let cache = file.and_then(|file| at.pointer(file + self.layout.file_cache));
                let unpatched = self.frames_where(|_, frame| Some(frame.cache) == cache);
                return Ok((!unpatched.is_empty()).then(|| Guard { unpatched, ..Guard::default() }));
            }
            Use::Evict | Use::Migrate => {
                let moved_by = (at.argument(0) - at.argument(1)) as i64 / self.layout.page_size as i64;
                for old in self.frames_of(at, at.argument(1)) {
                    let new = old + (moved_by as u64).wrapping_mul(PAGE_SIZE);
                    self.move_frame(old, matches!(what, Use::Migrate).then_some(new), at)?;
                }
            }
            Use::WriteBack(starts) => {
                for addr in self.frames_of(at, at.argument(0)) {
                    let hold = self.pause.hold();
                    let was =
                        lock(&self.frames).get_mut(&addr).map(|it| std::mem::replace(&mut it.is_being_written, starts));
                    if was == Some(!starts) {
                        at.memory.0.keep_unpatched(&hold, &[addr], starts)?;
                    }
                }
            }
        }
        Ok(None)
    }

    /// Takes the sites away from the frame `old`, and gives them to its `copy` if there is one.
    fn move_frame(&self, old: PhysAddr, copy: Option<PhysAddr>, at: Stopped<'_>) -> Result<()> {
        let (hold, ram, mut bytes) = (self.pause.hold(), &at.memory.0.ram, [0; PAGE_SIZE as usize]);
        let Some(frame) = lock(&self.frames).remove(&old) else { return Ok(()) };
        self.arming.forget(&hold, old..old + PAGE_SIZE)?;
        // The kernel's copy has the patches in it.
        if let Some(new) = copy.filter(|new| ram.read(old, &mut bytes) && ram.load(*new, &bytes).is_ok()) {
            self.arming.arm_page(&hold, &frame.name, frame.page, new)?;
            lock(&self.frames).insert(new, frame);
        } else if !lock(&self.frames).values().any(|other| other.name == frame.name) {
            drop(hold);
            self.arming.object(&frame.name, false).inspect(|object| self.images.unloaded(at.vcpu, &describe(object)));
        }
        Ok(())
    }

    fn frames_where(&self, chosen: impl Fn(PhysAddr, &Frame) -> bool) -> Vec<PhysAddr> {
        lock(&self.frames).iter().filter(|(addr, frame)| chosen(**addr, frame)).map(|(addr, _)| *addr).collect()
    }

    fn frames_of(&self, at: Stopped<'_>, folio: VirtAddr) -> Vec<PhysAddr> {
        let Some(first) = at.pointer(self.layout.pages) else { return Vec::new() };
        self.frames_where(|addr, _| {
            let page = first + addr.0 / PAGE_SIZE * self.layout.page_size;
            at.number(page + self.layout.page_head, 8).is_some_and(|link| head(page, link) == folio)
        })
    }

    /// Where the fault that is being served lies, if that is in the code of a probed program.
    fn mapping(&self, at: Stopped<'_>) -> Option<Mapping> {
        const WRITE: u64 = 1;
        const EXECUTABLE: u64 = 4;
        let (layout, fault) = (&self.layout, at.argument(0));
        let area = at.pointer(fault + layout.fault_area)?;
        at.number(area + layout.area_flags, 8).filter(|flags| flags & EXECUTABLE != 0)?;
        // A write gets a private copy, which is not in the cache.
        at.number(fault + layout.fault_flags, 4).filter(|flags| flags & WRITE == 0)?;
        let file = at.pointer(area + layout.area_file)?;
        let name = at.text(at.pointer(at.pointer(file + layout.file_entry)? + layout.entry_name)?, MAX_FILE_NAME);
        self.arming.object(&name, false)?;
        let start = at.pointer(area + layout.area_start)?;
        let size = at.pointer(area + layout.area_end)? - start;
        let file_offset = at.number(area + layout.area_page, 8)?.wrapping_mul(PAGE_SIZE);
        Some(Mapping { name, cache: at.pointer(file + layout.file_cache)?, start, size, file_offset })
    }

    /// Arms the pages of `mapping` that are mapped by now.
    pub fn arm(&self, mapping: &Mapping, at: Stopped<'_>) -> Result<()> {
        let name = &mapping.name;
        let Some(object) = self.arming.object(name, false) else { return Ok(()) };
        let segments = object.program.image.segments.iter().filter(|segment| segment.executable);
        let pages = self.arming.probed_pages(name);
        for (segment, page) in segments.flat_map(|segment| pages.iter().map(move |page| (segment, *page))) {
            let start = page.max(segment.virt);
            let Some(offset) = segment.offset_of(start).filter(|_| start.page() == page) else { continue };
            let code = segment.bytes.get(offset as usize..).unwrap_or_default();
            let code = &code[..code.len().min((PAGE_SIZE - start.page_offset()) as usize)];
            let Some(in_file) = object.program.file_offset(start) else { continue };
            let distance = in_file.wrapping_sub(mapping.file_offset);
            let addr = mapping.start + distance;
            let Some(frame) = at.physical(addr).filter(|_| distance < mapping.size).map(PhysAddr::page) else {
                continue;
            };
            if lock(&self.frames).contains_key(&frame) {
                continue;
            } else if at.bytes(addr, code.len()) != code {
                let note =
                    format!("the guest ran a `{name}` that differs from the file given; such code was not probed");
                self.images.recorder.note(note);
                continue;
            }
            let is_first = self.frames_where(|_, frame| frame.name == *name).is_empty();
            let hold = self.pause.hold();
            let new = Frame { name: name.clone(), page, cache: mapping.cache, is_being_written: false };
            if lock(&self.frames).insert(frame, new).is_none() {
                self.arming.arm_page(&hold, name, page, frame)?;
            }
            drop(hold);
            if is_first {
                self.images.loaded(at.vcpu, &describe(&object));
            }
        }
        Ok(())
    }
}

/// The first `struct page` of the folio that `page` is in. In the later ones, `link` has its lowest bit set.
fn head(page: VirtAddr, link: u64) -> VirtAddr {
    // The rest is the first page's address or, since Linux 7.1, may be a mask that gives it. No page lies as high as that.
    let rest = link & !1;
    match link & 1 {
        0 => page,
        _ if rest.leading_ones() >= 32 => VirtAddr(page.0 & rest),
        _ => VirtAddr(rest),
    }
}

fn describe(object: &LoadedObject) -> ImageInfo {
    ImageInfo { name: object.name.clone(), ..object.program.image.describe() }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tail_page_leads_to_its_head_by_a_pointer_or_by_a_mask() {
        let (first, fourth) = (VirtAddr(0xffff_ea00_0004_0100), VirtAddr(0xffff_ea00_0004_01c0));
        assert_eq!(head(fourth, 0xffff_ea00_0004_0101), first);
        assert_eq!(head(fourth, 0xffff_ffff_ffff_ff01), first);
        // Any other page has a list's pointer there.
        assert_eq!(head(fourth, first.0), fourth);
    }
}
