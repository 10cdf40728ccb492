//! Following the search as the guest runs, and arming the probes of what it finds.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::{Arc, Mutex};

use super::candidates::{Candidates, MAX_EXITS, Search};
use super::verify::{self, Comparison, Piece, Placement};
use crate::addr::{PhysAddr, VirtAddr};
use crate::error::Result;
use crate::probe::arm::{Arming, Instance};
use crate::probe::hook::{Hook, LiveModule};
use crate::probe::notify::Images;
use crate::probe::patch::{Patches, View};
use crate::probe::places::Places;
use crate::symbols::Program;
use crate::sync::lock;
use crate::vm::{Access, Hold, Pause, Reason};
use crate::x86::{Cpu, Memory, paging};

pub(crate) struct Finder {
    pause: Arc<Pause>,
    patches: Arc<Patches>,
    arming: Arc<Arming>,
    places: Arc<Places>,
    images: Images,
    /// Its lock is never kept while waiting for a hold.
    state: Mutex<State>,
}

struct State {
    search: Search,
    closed: BTreeMap<PhysAddr, Access>,
    /// What is known of each program, in their order.
    outcomes: Vec<Outcome>,
    running: Vec<Running>,
}

#[derive(Clone)]
enum Outcome {
    NotSeen,
    /// Code that starts like it has run, and differs at this address.
    Differs(VirtAddr),
    /// At these addresses, the last time.
    Found(Arc<Program>),
}

/// One copy of a program that has run, for as long as it has memory.
struct Running {
    linked: Arc<Program>,
    placed: Arc<Program>,
    pieces: Vec<Piece>,
    differences: BTreeSet<VirtAddr>,
}

impl Running {
    fn instance(&self) -> Instance<'_> {
        let locate = |addr: VirtAddr| {
            let addr = addr.back(self.placed.image.shift);
            let piece = self.pieces.get(self.pieces.partition_point(|piece| piece.code.end <= addr))?;
            let is_as_in_file = self.differences.range(addr..addr + 4).next().is_none();
            (piece.code.contains(&addr) && is_as_in_file).then(|| piece.start + (addr - piece.code.start))
        };
        Instance { linked: &self.linked, placed: &self.placed, has_run: true, locate: Box::new(locate) }
    }
}

impl Finder {
    /// It looks for those that the program of `places` lists.
    pub fn new(
        pause: Arc<Pause>,
        patches: Arc<Patches>,
        arming: Arc<Arming>,
        places: Arc<Places>,
        images: Images,
    ) -> Self {
        let programs = &places.program.guest_loaded;
        let search = Search::new(programs.iter().map(|program| Candidates::new(program)).collect());
        let state = State {
            search,
            closed: BTreeMap::new(),
            outcomes: vec![Outcome::NotSeen; programs.len()],
            running: Vec::new(),
        };
        Self { pause, patches, arming, places, images, state: state.into() }
    }

    fn programs(&self) -> &[Arc<Program>] {
        &self.places.program.guest_loaded
    }

    pub fn is_searching(&self) -> bool {
        lock(&self.state).search.programs.iter().any(Option::is_some)
    }

    /// The guest has read from a drive.
    pub fn loaded(&self) {
        lock(&self.state).search.loaded();
    }

    /// Looks for programs on the pages that have been `written` since the last time.
    pub fn search(&self, written: &BTreeSet<PhysAddr>) -> Result<()> {
        let has_changed = {
            let State { search, running, closed, .. } = &mut *lock(&self.state);
            let is_running = |addr: PhysAddr| {
                let mut pieces = running.iter().flat_map(|running| &running.pieces);
                pieces.any(|piece| addr - piece.start < piece.code.end - piece.code.start)
            };
            search.update(&*self.patches.ram, written, &is_running);
            self.wanted_pages(search) != *closed
        };
        if has_changed { self.close_pages(&self.pause.hold(), &mut lock(&self.state)) } else { Ok(()) }
    }

    fn wanted_pages(&self, search: &mut Search) -> BTreeMap<PhysAddr, Access> {
        search.pages().into_iter().filter(|(page, _)| self.patches.is_guest_ram(*page)).collect()
    }

    fn close_pages(&self, _: &Hold<'_>, state: &mut State) -> Result<()> {
        let wanted = self.wanted_pages(&mut state.search);
        for page in wanted.keys().chain(state.closed.keys()) {
            self.patches.ram.restrict(*page, Reason::AwaitedCode, wanted.get(page).copied().unwrap_or(Access::All))?;
        }
        state.closed = wanted;
        Ok(())
    }

    /// The guest has had an exit for one of `pages`. True if all memory is due a search, since it may have copied a program.
    pub fn touched(&self, pages: &[PhysAddr]) -> Result<bool> {
        self.drop_overwritten(pages)?;
        let blamed = {
            let State { search, closed, .. } = &mut *lock(&self.state);
            // If none of them is protected, the cause is one that KVM does not name, such as a page table.
            let is_unexplained = pages.iter().all(|page| self.patches.ram.allowed(*page) == Access::All);
            let blamed = BTreeSet::from_iter(closed.keys().copied().filter(|it| is_unexplained || pages.contains(it)));
            if blamed.is_empty() || blamed.iter().any(|page| closed[page] == Access::None) {
                blamed.iter().for_each(|page| search.count_exits(*page, 1));
                return Ok(!blamed.is_empty());
            }
            search.written(&blamed);
            blamed
        };
        self.search(&blamed).map(|()| false)
    }

    /// Leaves `page` open, as long as no other copy turns up on it.
    pub fn give_up(&self, page: PhysAddr) -> Result<()> {
        if !lock(&self.state).closed.contains_key(&page) {
            return Ok(());
        }
        let hold = self.pause.hold();
        let state = &mut *lock(&self.state);
        state.search.count_exits(page, MAX_EXITS);
        self.close_pages(&hold, state)
    }

    /// Takes the sites from those of `pages` that the guest has given to other uses. Linux says so itself.
    pub fn drop_overwritten(&self, pages: &[PhysAddr]) -> Result<()> {
        let is_gone = |linked: &Program, piece: &Piece| {
            !linked.is_linux()
                && pages.contains(&piece.start.page())
                && verify::is_gone(linked, piece, &View(&self.patches))
        };
        if !lock(&self.state).running.iter().any(|it| it.pieces.iter().any(|piece| is_gone(&it.linked, piece))) {
            return Ok(());
        }
        let hold = self.pause.hold();
        let all = &mut lock(&self.state).running;
        for Running { linked, pieces, .. } in all.iter_mut() {
            for Piece { code, start, .. } in pieces.extract_if(.., |piece| is_gone(linked, piece)) {
                self.arming.forget(&hold, start..start + (code.end - code.start))?;
            }
        }
        all.retain(|running| !running.pieces.is_empty());
        Ok(())
    }

    /// Gives the program that `cpu` has just been found to run, now with its probes.
    pub fn recognise(&self, vcpu: u32, cpu: &Cpu) -> Result<Option<Arc<Program>>> {
        let Some(pc) = paging::translate(cpu, &View(&self.patches), cpu.pc()) else { return Ok(None) };
        let matches = |state: &State| {
            let all = state.search.programs.iter().enumerate().filter_map(|(index, it)| Some((index, it.as_ref()?)));
            let shifts =
                all.flat_map(|(index, it)| it.shifts(&*self.patches.ram).into_iter().map(move |shift| (index, shift)));
            Vec::from_iter(shifts.filter_map(|(index, shift)| {
                let program = &self.programs()[index];
                Some((index, shift, program.image.linked_at(pc.back(shift)).filter(|addr| program.is_text(*addr))?))
            }))
        };
        if matches(&lock(&self.state)).is_empty() {
            return Ok(None);
        }
        let hold = self.pause.hold();
        let (mut state, mut found) = (lock(&self.state), None);
        for (index, shift, addr) in matches(&state) {
            let Some(candidates) = state.search.programs[index].as_mut().filter(|_| found.is_none()) else { continue };
            let is_late = candidates.start(shift) != pc;
            candidates.remove(shift);
            found = self.adopt(&hold, &mut state, index, addr, cpu, None)?;
            if let Some(placed) = found.as_ref().filter(|placed| is_late && placed.is_text(placed.entry())) {
                let (name, place) =
                    (placed.file_name(), self.programs()[index].label(addr).unwrap_or_else(|| addr.to_string()));
                self.images
                    .recorder
                    .note(format!("{name} was first seen running at {place}, so any earlier hits in it are missing"));
            }
        }
        self.close_pages(&hold, &mut state)?;
        drop((state, hold));
        found.iter().for_each(|placed| self.images.loaded(vcpu, &placed.image.describe()));
        Ok(found)
    }

    /// The same for `cpu` at a copy of the trap of `hook`, as after a fork. It takes the copied traps away.
    pub fn recognise_copy(&self, hook: &Hook, cpu: &Cpu) -> Result<Option<Arc<Program>>> {
        let is_its =
            |program: &Arc<Program>| hook.probe.object.as_ref().is_some_and(|it| Arc::ptr_eq(&it.program, program));
        let Some(index) = self.programs().iter().position(is_its) else { return Ok(None) };
        let addr = hook.point.stop.back(lock(&hook.probe.planner).program.image.shift);
        let hold = self.pause.hold();
        let state = &mut *lock(&self.state);
        let found = self.adopt(&hold, state, index, addr, cpu, Some(self.patches.trap.opcode()))?;
        let start = state.running.last().filter(|_| found.is_some()).into_iter().flat_map(|it| &it.pieces);
        let shifts = Vec::from_iter(
            start.filter_map(|piece| Some(piece.start - self.programs()[index].physical(piece.code.start)?)),
        );
        state.search.programs[index].iter_mut().for_each(|it| shifts.iter().for_each(|shift| it.remove(*shift)));
        self.close_pages(&hold, state).map(|()| found)
    }

    /// Arms the probes of the program at `index`, if it is what `cpu` runs and `addr` is where.
    fn adopt(
        &self,
        hold: &Hold<'_>,
        state: &mut State,
        index: usize,
        addr: VirtAddr,
        cpu: &Cpu,
        trap: Option<u8>,
    ) -> Result<Option<Arc<Program>>> {
        let (linked, recorder) = (&self.programs()[index], &self.images.recorder);
        let comparison = Comparison { program: linked, cpu, memory: &View(&self.patches), trap };
        let placement = match comparison.place(addr) {
            Ok(placement) => placement,
            Err(addr) => {
                if matches!(state.outcomes[index], Outcome::NotSeen) {
                    state.outcomes[index] = Outcome::Differs(addr);
                }
                return Ok(None);
            }
        };
        placement.copied_traps.iter().for_each(|(addr, byte)| _ = self.patches.ram.write(*addr, &[*byte]));
        let (name, is_user) = (linked.file_name(), cpu.ring() == 3);
        let placed = match &state.outcomes[index] {
            Outcome::Found(placed) if placed.image.shift == placement.slide => placed.clone(),
            earlier => {
                if matches!(earlier, Outcome::Found(_)) {
                    recorder.note(format!("{name} ran at more than one address, and was probed only at the latest"));
                    state.running.retain(|running| !Arc::ptr_eq(&running.linked, linked));
                }
                self.place(linked, &comparison, &placement, is_user)?
            }
        };
        tracing::info!(
            "found {name} at {}, physically {:#x} from where it was linked",
            placed.image.describe().base,
            placement.shift
        );
        if placement.is_partly_mapped {
            recorder.note(format!("some code of {name} had no memory when it started, and was not probed"));
        }
        let running = Running {
            linked: linked.clone(),
            placed: placed.clone(),
            pieces: placement.pieces,
            differences: placement.differences,
        };
        self.arming.arm_instance(hold, &Instance { has_run: addr != linked.entry(), ..running.instance() }, None);
        if is_user {
            // A fork's copy of a page is noticed by its traps.
            let pages = Vec::from_iter(running.pieces.iter().map(|piece| piece.start.page()));
            self.arming.mark_armed(&self.patches.patch_pages(hold, &pages)?);
        } else {
            state.search.programs[index] = None;
        }
        state.running.push(running);
        state.outcomes[index] = Outcome::Found(placed.clone());
        Ok(Some(placed))
    }

    /// `linked` at its new addresses, which get its names unless it `is_user`: other programs have the same ones.
    fn place(
        &self,
        linked: &Arc<Program>,
        comparison: &Comparison<'_, impl Memory>,
        placement: &Placement,
        is_user: bool,
    ) -> Result<Arc<Program>> {
        let placed = match (placement.slide, placement.shift) {
            (0, shift) if shift == 0 || is_user => linked.clone(),
            (slide, shift) => linked.placed(slide, shift, |segment| comparison.fetch(segment, placement))?.into(),
        };
        self.images.recorder.add_image(placed.image.describe());
        if !is_user {
            let overlaps = |other: &Arc<Program>| other.text().iter().any(|text| placed.is_text(text.start));
            let replaced = self.places.modules().into_iter().filter(overlaps);
            replaced.for_each(|other| self.places.set_module(&other.file_name(), None));
            self.places.set_module(&placed.file_name(), Some(placed.clone()));
            self.places.record_symbols(&placed);
        }
        Ok(placed)
    }

    /// Gives the probes of a new `module` their sites in the programs that are running already.
    pub fn arm(&self, hold: &Hold<'_>, module: &LiveModule) {
        lock(&self.state).running.iter().for_each(|it| self.arming.arm_instance(hold, &it.instance(), Some(module)));
    }

    /// Notes the programs that were never found.
    pub fn finish(&self) {
        for (program, outcome) in self.programs().iter().zip(&lock(&self.state).outcomes) {
            let why = match outcome {
                Outcome::Found(_) => continue,
                Outcome::NotSeen => "the run ended before the guest started it, or the guest has another build".into(),
                Outcome::Differs(addr) => {
                    let place = program.label(*addr).unwrap_or_else(|| addr.to_string());
                    format!("the guest's differs from it at {place}; give the file of the same build")
                }
            };
            self.images.recorder.note(format!("{} was not probed: {why}", program.file_name()));
        }
    }
}
