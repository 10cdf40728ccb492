//! Every address space at every moment.
//!
//! The records of all vCPUs are in one list by time, and a moment is a count of them. Nothing here changes during
//! decoding, so each vCPU sees the others' mappings, and a decoder can go back without undoing anything.

use rustc_hash::{FxHashMap, FxHashSet};

use super::SidebandLog;
use crate::addr::{PhysAddr, VirtAddr};
use crate::recording::branches::{Function, Line, Section, SidebandEvent, Space};
use crate::text;
use crate::x86::{Bitness, MAX_INSTRUCTION};

/// How many forks back a process still finds its ancestors' mappings.
const MAX_ANCESTORS: usize = 256;
const SHARED: u32 = 0;

pub(crate) struct Spaces {
    /// Its records are in order of time.
    pub log: SidebandLog,
    images: Vec<Image>,
    /// Each space's images, oldest first. A process gets a new one at a fork and at an exec.
    images_by_space: FxHashMap<Space, Vec<u32>>,
    probed: FxHashSet<VirtAddr>,
}

#[derive(Default)]
struct Image {
    /// The moment at which it began, and the image that it began as a copy of.
    created: u32,
    parent: Option<u32>,
    /// Indices of records.
    maps: Vec<u32>,
    /// The same, by `n` and `addr >> n`, for mappings whose size has `n` bits.
    buckets: FxHashMap<(u32, u64), Vec<u32>>,
    size_classes: Vec<u32>,
}

/// All that decides which instruction an address holds. It stays equal while no mapping that it can see changes.
#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(crate) struct View {
    images: [Option<u32>; 3],
    moment: u32,
    bitness: Bitness,
}

impl View {
    pub fn bitness(&self) -> Bitness {
        self.bitness
    }
}

/// A section as one record placed it.
#[derive(Clone, Copy)]
pub(crate) struct Mapping<'a> {
    pub id: u32,
    pub start: VirtAddr,
    size: u64,
    /// The address of the section's first byte.
    base: VirtAddr,
    pub section: &'a Section,
}

impl<'a> Mapping<'a> {
    /// Its bytes from `addr` on.
    pub fn bytes(&self, addr: VirtAddr) -> &'a [u8] {
        let rest = self.section.bytes.get((addr - self.base) as usize..).unwrap_or_default();
        &rest[..rest.len().min(self.size.saturating_sub(addr - self.start) as usize)]
    }

    /// The function around `addr`, and where it starts.
    pub fn function(&self, addr: VirtAddr) -> Option<(VirtAddr, &'a Function)> {
        let (functions, offset) = (&self.section.functions, addr - self.base);
        let function = functions[..functions.partition_point(|it| it.offset as i64 <= offset as i64)].last()?;
        (offset.wrapping_sub(function.offset) < function.size).then_some((self.base + function.offset, function))
    }

    /// The functions that start in it.
    pub fn functions(self) -> impl Iterator<Item = (VirtAddr, &'a Function)> {
        let placed = self.section.functions.iter().map(move |function| (self.base + function.offset, function));
        placed.filter(move |(addr, _)| !self.bytes(*addr).is_empty())
    }

    pub fn line(&self, addr: VirtAddr) -> Option<&'a Line> {
        self.function(addr)?;
        let lines = &self.section.lines;
        lines[..lines.partition_point(|line| line.offset <= addr - self.base)].last()
    }

    /// `f` or `f+0x12`.
    pub fn label(&self, addr: VirtAddr) -> Option<String> {
        self.function(addr).map(|(start, function)| text::label(&function.name, addr - start))
    }
}

impl Spaces {
    pub fn new(mut log: SidebandLog) -> Self {
        log.records.sort_by_key(|record| record.time_ns);
        let (images_by_space, probed) = ([(Space::Shared, vec![SHARED])].into_iter().collect(), FxHashSet::default());
        let mut spaces = Self { log: SidebandLog::default(), images: vec![Image::default()], images_by_space, probed };
        for (index, record) in (0..).zip(&log.records) {
            match record.event {
                SidebandEvent::Map { space, start, size: size @ 1.., .. } => spaces.map(index, space, start, size),
                SidebandEvent::Fork { pid, parent } => {
                    let parent = spaces.image_of(Space::Process(parent), index);
                    spaces.begin(Space::Process(pid), index + 1, parent);
                }
                SidebandEvent::Exec { pid, .. } => _ = spaces.begin(Space::Process(pid), index + 1, None),
                SidebandEvent::Probed(addr) => _ = spaces.probed.insert(addr),
                _ => {}
            }
        }
        Self { log, ..spaces }
    }

    fn begin(&mut self, space: Space, created: u32, parent: Option<u32>) -> u32 {
        let image = self.images.len() as u32;
        self.images.push(Image { created, parent, ..Image::default() });
        self.images_by_space.entry(space).or_default().push(image);
        image
    }

    fn map(&mut self, index: u32, space: Space, start: VirtAddr, size: u64) {
        let space = if let Space::Paging(root) = space { Space::Paging(root.page()) } else { space };
        let image = self.image_of(space, index).unwrap_or_else(|| self.begin(space, index, None));
        let (image, class) = (&mut self.images[image as usize], (size.ilog2() + 1).min(63));
        image.maps.push(index);
        for bucket in start.0 >> class..=start.0.saturating_add(size - 1) >> class {
            image.buckets.entry((class, bucket)).or_default().push(index);
        }
        if !image.size_classes.contains(&class) {
            image.size_classes.push(class);
        }
    }

    fn image_of(&self, space: Space, moment: u32) -> Option<u32> {
        let images = self.images_by_space.get(&space)?;
        images[..images.partition_point(|image| self.images[*image as usize].created <= moment)].last().copied()
    }

    /// What a CPU sees once `moment` records have passed.
    pub fn view(&self, moment: u32, pid: Option<u32>, cr3: Option<u64>, bitness: Bitness) -> View {
        let spaces = [pid.map(Space::Process), cr3.map(|cr3| Space::Paging(PhysAddr(cr3).page())), Some(Space::Shared)];
        let images = spaces.map(|space| self.image_of(space?, moment));
        let last_change = |image: &u32| {
            let image = &self.images[*image as usize];
            before(&image.maps, moment).last().map_or(image.created, |index| index + 1)
        };
        View { images, moment: images.iter().flatten().map(last_change).max().unwrap_or(0), bitness }
    }

    /// The mapping that the record of this index made.
    pub fn mapping(&self, id: u32) -> Option<Mapping<'_>> {
        static NO_CODE: Section =
            Section { name: String::new(), bytes: Vec::new(), functions: Vec::new(), lines: Vec::new() };
        let SidebandEvent::Map { start, size, code, offset, .. } = self.log.records.get(id as usize)?.event else {
            return None;
        };
        let section = self.log.sections.get(&code).map_or(&NO_CODE, |section| section);
        Some(Mapping { id, start, size, base: start.back(offset), section })
    }

    pub fn find(&self, view: &View, addr: VirtAddr) -> Option<Mapping<'_>> {
        let ancestors = |image: &u32| {
            let parent = |(image, moment): &(&Image, u32)| {
                Some((&self.images[image.parent? as usize], image.created.min(*moment)))
            };
            std::iter::successors(Some((&self.images[*image as usize], view.moment)), parent).take(MAX_ANCESTORS)
        };
        view.images.iter().flatten().flat_map(ancestors).find_map(|(image, moment)| {
            let newest_of = |class: &u32| {
                let candidates = before(image.buckets.get(&(*class, addr.0 >> class))?, moment).iter().rev();
                candidates.filter_map(|id| self.mapping(*id)).find(|mapping| addr - mapping.start < mapping.size)
            };
            image.size_classes.iter().filter_map(newest_of).max_by_key(|mapping| mapping.id)
        })
    }

    /// The mapping at `addr`, and as many bytes from there as an instruction may have, with their count.
    pub fn fetch(&self, view: &View, addr: VirtAddr) -> Option<(u32, [u8; MAX_INSTRUCTION], usize)> {
        let (first, mut bytes, mut count) = (self.find(view, addr)?, [0; MAX_INSTRUCTION], 0);
        let mut more = first.bytes(addr);
        while !more.is_empty() {
            let taken = more.len().min(MAX_INSTRUCTION - count);
            bytes[count..][..taken].copy_from_slice(&more[..taken]);
            count += taken;
            let next = Some(addr + count as u64).filter(|_| count < MAX_INSTRUCTION);
            more = next.and_then(|next| Some(self.find(view, next)?.bytes(next))).unwrap_or_default();
        }
        (count > 0).then_some((first.id, bytes, count))
    }

    pub fn is_probed(&self, addr: VirtAddr) -> bool {
        self.probed.contains(&addr)
    }
}

fn before(indices: &[u32], moment: u32) -> &[u32] {
    &indices[..indices.partition_point(|index| *index < moment)]
}
