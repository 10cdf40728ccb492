//! One vCPU's view of the accesses to watched pages: it copies a page before, and compares afterwards.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use iced_x86::Instruction;

use super::table::{Pages, Piece, Watched, Watches};
use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::expr::MAX_CAPTURE;
use crate::probe::patch::View;
use crate::recording::Recorder;
use crate::sync::lock;
use crate::vm::Address;
use crate::x86::{Cpu, Memory, access, paging};

/// Bytes within one page: where they start, how many they are, and whether they are written.
pub(crate) type Touch = (PhysAddr, u64, bool);

#[derive(Clone)]
pub(crate) enum Accessor {
    /// With the registers before it.
    Instruction(Box<Cpu>),
    /// With the registers after it, since its start is not known.
    UnknownInstruction(Box<Cpu>),
    Device(Address),
}

/// One access to one watchpoint's bytes.
pub(crate) struct Hit {
    pub watched: Arc<Watched>,
    pub is_write: bool,
    /// Which of them, from its first.
    pub bytes: Range<u64>,
    /// All of a watchpoint that is shown whole, and else those that were accessed, unless they are too many.
    pub old_and_new: [Vec<u8>; 2],
    pub has_changed: bool,
    pub by: Accessor,
    /// When an instruction made it. A device may take too long for other records to wait.
    pub time_ns: Option<u64>,
}

/// Memory with some pages as they were.
struct Earlier<'a> {
    present: View<'a>,
    pages: BTreeMap<PhysAddr, Vec<u8>>,
}

impl Earlier<'_> {
    fn keep(&mut self, page: PhysAddr) {
        self.pages.entry(page).or_insert_with(|| {
            let mut bytes = vec![0; PAGE_SIZE as usize];
            self.present.read(page, &mut bytes);
            bytes
        });
    }

    /// The offsets within `piece` of its first byte that has changed and of the one after its last.
    fn changes(&self, piece: &Piece) -> Option<Range<u64>> {
        let mut present = vec![0; piece.size as usize];
        self.present.read(piece.start, &mut present);
        let earlier = &self.pages.get(&piece.start.page())?[piece.start.page_offset() as usize..];
        let differs = |index: &u64| earlier[*index as usize] != present[*index as usize];
        Some((0..piece.size).find(differs)?..(0..piece.size).rfind(differs)? + 1)
    }
}

impl Memory for Earlier<'_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        let Some(page) = self.pages.get(&addr.page()) else { return self.present.read(addr, bytes) };
        bytes.copy_from_slice(&page[addr.page_offset() as usize..][..bytes.len()]);
        true
    }

    fn write(&self, _: PhysAddr, _: &[u8]) -> bool {
        false
    }
}

pub(crate) struct Observer<'a> {
    watches: &'a Watches,
    recorder: &'a Recorder,
    vcpu: u32,
    /// Has the watched pages that the present step has opened.
    step: Earlier<'a>,
    hits: RefCell<Vec<Hit>>,
}

impl<'a> Observer<'a> {
    pub fn new(watches: &'a Watches, memory: View<'a>, recorder: &'a Recorder, vcpu: u32) -> Self {
        Self {
            watches,
            recorder,
            vcpu,
            step: Earlier { present: memory, pages: BTreeMap::new() },
            hits: RefCell::default(),
        }
    }

    pub fn is_active(&self) -> bool {
        self.watches.is_active()
    }

    pub fn is_watched(&self, page: PhysAddr) -> bool {
        self.watches.has_page(page)
    }

    pub fn has_hits(&self) -> bool {
        !self.hits.borrow().is_empty()
    }

    /// Hands each hit to `record`, in order of time. Until then, the later records of all vCPUs wait.
    pub fn take_hits(&self, record: impl FnMut(Hit)) {
        let mut hits = self.hits.take();
        hits.sort_by_key(|hit| hit.time_ns.unwrap_or(u64::MAX));
        hits.into_iter().for_each(record);
        self.recorder.expect_no_rows(self.vcpu);
    }

    /// Whether `instruction` is about to access a watchpoint's own bytes.
    pub fn is_concerned_with(&self, instruction: &Instruction, cpu: &Cpu) -> bool {
        let touches = touches(instruction, cpu, None, &self.step);
        overlaps(&lock(&self.watches.pages), &touches).next().is_some()
    }

    /// Runs `act`, which says whether it has made the `touches`. It must not wait for a hold.
    pub fn observe<T>(&self, touches: &[Touch], by: &Accessor, act: impl FnOnce() -> (bool, T)) -> T {
        self.observe_by(touches, || by.clone(), act)
    }

    fn observe_by<T>(&self, touches: &[Touch], by: impl FnOnce() -> Accessor, act: impl FnOnce() -> (bool, T)) -> T {
        let pages = self.is_active().then(|| lock(&self.watches.pages));
        let Some(pages) = pages.filter(|pages| overlaps(pages, touches).next().is_some()) else { return act().1 };
        let mut earlier = Earlier { present: self.step.present, pages: BTreeMap::new() };
        touches.iter().for_each(|(addr, ..)| earlier.keep(addr.page()));
        let (has_touched, result) = act();
        if has_touched {
            self.add_hits(overlaps(&pages, touches), &earlier, by());
        }
        result
    }

    /// Runs `emulate`, which carries out `instruction` or declines.
    pub fn observe_emulation<T>(
        &self,
        instruction: &Instruction,
        cpu: &mut Cpu,
        emulate: impl FnOnce(&mut Cpu) -> Option<T>,
    ) -> Option<T> {
        // The end of a step accounts for the pages that it has opened.
        if !self.is_active() || !self.step.pages.is_empty() {
            return emulate(cpu);
        }
        let (touches, before) = (touches(instruction, cpu, None, &self.step), cpu.clone());
        self.observe_by(
            &touches,
            || Accessor::Instruction(before.into()),
            || {
                let outcome = emulate(cpu);
                (outcome.is_some(), outcome)
            },
        )
    }

    /// A step, which has the other vCPUs held, is about to open `pages`.
    pub fn keep(&mut self, pages: impl IntoIterator<Item = PhysAddr>) {
        pages.into_iter().filter(|page| self.watches.has_page(*page)).for_each(|page| self.step.keep(page));
    }

    /// Finds what the step has done: by the operands of its `instruction`, if that has run, and by what else has changed.
    pub fn end_step(&mut self, instruction: Option<&Instruction>, before: Cpu, after: &Cpu) {
        if self.step.pages.is_empty() {
            return;
        }
        let touches = instruction.map(|it| touches(it, &before, Some(after), &self.step)).unwrap_or_default();
        let pages = lock(&self.watches.pages);
        let opened = self.step.pages.keys().filter_map(|page| pages.get(page)).flatten();
        let changed = opened.filter_map(|piece| Some((piece, self.step.changes(piece)?, true)));
        self.add_hits(overlaps(&pages, &touches).chain(changed), &self.step, Accessor::Instruction(before.into()));
        self.step.pages.clear();
    }

    /// Guest memory, for a `device` if there is one.
    pub fn memory_for(&self, device: Option<Address>) -> impl Memory {
        ForDevice { observer: self, device }
    }

    /// Makes one hit of all that was read of a watchpoint, and one of all that was written.
    fn add_hits<'p>(&self, overlaps: impl Iterator<Item = Overlap<'p>>, earlier: &Earlier<'_>, by: Accessor) {
        let mut merged = BTreeMap::<_, (&Arc<Watched>, Range<u64>, bool)>::new();
        for (piece, bytes, is_write) in overlaps {
            let has_changed = is_write && earlier.changes(piece).is_some();
            let bytes = piece.offset + bytes.start..piece.offset + bytes.end;
            let all = merged.entry((is_write, piece.watched.key())).or_insert((&piece.watched, bytes.clone(), false));
            (all.1, all.2) = (all.1.start.min(bytes.start)..all.1.end.max(bytes.end), all.2 || has_changed);
        }
        let hits = &mut *self.hits.borrow_mut();
        for ((is_write, _), (watched, bytes, has_changed)) in merged {
            let whole = watched
                .hook()
                .and_then(|hook| hook.watch())
                .filter(|watch| watch.is_shown_whole())
                .map(|watch| 0..watch.size);
            let shown = whole.unwrap_or(bytes.clone());
            let old = read(watched, &shown, earlier);
            let new = if is_write { read(watched, &shown, &earlier.present) } else { old.clone() };
            let time_ns = match by {
                Accessor::Device(_) => None,
                _ if hits.last().is_some_and(|hit| hit.time_ns.is_some()) => Some(self.recorder.now()),
                _ => Some(self.recorder.expect_rows(self.vcpu)),
            };
            let (watched, by) = (watched.clone(), by.clone());
            hits.push(Hit { watched, is_write, bytes, old_and_new: [old, new], has_changed, by, time_ns });
        }
    }
}

/// Some bytes of a piece, counted from its first, and whether they are written.
type Overlap<'p> = (&'p Piece, Range<u64>, bool);

fn overlaps<'p>(pages: &'p Pages, touches: &[Touch]) -> impl Iterator<Item = Overlap<'p>> {
    touches.iter().flat_map(|&(addr, size, is_write)| {
        pages.get(&addr.page()).into_iter().flatten().filter_map(move |piece| {
            let (start, end) = (addr.max(piece.start), (addr + size).min(piece.start + piece.size));
            let is_seen = start < end && (is_write || piece.watched.sees_reads());
            is_seen.then(|| (piece, start - piece.start..end - piece.start, is_write))
        })
    })
}

fn touches(instruction: &Instruction, before: &Cpu, after: Option<&Cpu>, memory: &impl Memory) -> Vec<Touch> {
    let pieces = access::made(instruction, before, after).into_iter().flat_map(|access| {
        let located = move |(start, size)| Some((paging::translate(before, memory, start)?, size, access.is_write));
        paging::pieces(access.start, access.size).map_while(located)
    });
    pieces.collect()
}

/// The bytes of `watched` at these offsets.
fn read(watched: &Watched, offsets: &Range<u64>, memory: &impl Memory) -> Vec<u8> {
    let size = Some(offsets.end - offsets.start).filter(|size| *size <= MAX_CAPTURE as u64).unwrap_or(0);
    let (first, mut bytes) = (VirtAddr(watched.address), Vec::new());
    for (addr, size) in paging::pieces(first + offsets.start, size) {
        let (frame, known) =
            (watched.pieces[((addr.page() - first.page()) / PAGE_SIZE) as usize].0.page(), bytes.len());
        bytes.resize(known + size as usize, 0);
        memory.read(frame + addr.page_offset(), &mut bytes[known..]);
    }
    bytes
}

struct ForDevice<'o, 'a> {
    observer: &'o Observer<'a>,
    device: Option<Address>,
}

impl ForDevice<'_, '_> {
    fn access(&self, touch: Touch, act: impl FnOnce(View<'_>) -> bool) -> bool {
        let memory = self.observer.step.present;
        let Some(device) = self.device else { return act(memory) };
        self.observer.observe(&[touch], &Accessor::Device(device), || {
            let is_done = act(memory);
            (is_done, is_done)
        })
    }
}

impl Memory for ForDevice<'_, '_> {
    fn read(&self, addr: PhysAddr, bytes: &mut [u8]) -> bool {
        self.access((addr, bytes.len() as u64, false), |memory| memory.read(addr, bytes))
    }

    fn write(&self, addr: PhysAddr, bytes: &[u8]) -> bool {
        self.access((addr, bytes.len() as u64, true), |memory| memory.write(addr, bytes))
    }
}
