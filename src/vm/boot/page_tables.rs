//! The page tables of a guest that starts in long mode.

use crate::addr::{PAGE_SIZE, PhysAddr, VirtAddr};
use crate::error::{Result, bail};
use crate::image::Image;
use crate::vm::Ram;
use crate::vm::layout::{HIGH_RAM, LARGE_PAGE, Layout, OWN_LOG};
use crate::x86::paging::entry::{ACCESSED, DIRTY, FRAME, LARGE, NO_EXECUTE, PRESENT, USER, WRITABLE};
use crate::x86::{Cpu, paging};

/// A root, and the three tables that lead to a log.
const MAX_TABLES_PER_VCPU: u64 = 4;
/// Already marked, so that no access has to be left to the CPU just to mark it.
const OPEN: u64 = PRESENT | WRITABLE | USER | ACCESSED;
const READ_ONLY: u64 = OPEN & !WRITABLE;

/// Maps the low 4 GiB and all RAM to themselves and each segment at its virtual address, and returns each vCPU's root.
pub(super) fn build(image: &Image, layout: &Layout, ram: &Ram, has_jumps: bool) -> Result<Vec<PhysAddr>> {
    let (room, name) = (layout.page_tables(), image.path.display());
    let mut tables = Tables::new(room.start);
    tables.map(VirtAddr(0), PhysAddr(0), ram.end().max(HIGH_RAM).0, OPEN);
    for range in layout.mapped_read_only() {
        tables.map(VirtAddr(range.start.0), range.start, range.end - range.start, READ_ONLY);
    }
    // A call through a null pointer then crashes at once, with its caller on top of the stack.
    *tables.entry(VirtAddr(0), 0) |= if layout.image_has_page_zero { 0 } else { NO_EXECUTE };
    for vcpu in 0..layout.vcpus {
        *tables.entry(VirtAddr(layout.stack_guard(vcpu).0), 0) = 0;
    }
    let (code, code_address) = (layout.generated_code(), layout.generated_code_address());
    let is_taken = |addr: VirtAddr| addr.0 < ram.end().max(HIGH_RAM).0 || !paging::is_canonical(&Cpu::default(), addr);
    if has_jumps && !is_taken(code_address) && !is_taken(code_address + (code.end - code.start)) {
        tables.map(code_address, code.start, code.end - code.start, OPEN);
    }
    for segment in image.segments.iter().filter(|segment| segment.virt.0 != segment.phys.0) {
        let (virt, phys, end) = (segment.virt, segment.phys, segment.virt + segment.size);
        if virt.page_offset() != phys.page_offset() {
            bail!(
                "{name} wants {phys} mapped at {virt}, which lies differently within its page; align the segment to 4K"
            );
        } else if ![virt, end].iter().all(|addr| paging::is_canonical(&Cpu::default(), *addr)) {
            bail!("{name} has a segment at {virt}, which is not a canonical address; link it elsewhere");
        } else if virt.0 < layout.area().end.0 && layout.area().start.0 < end.0 {
            bail!("{name} has a segment at {virt}, where the stacks lie just past the end of RAM; change --memory");
        }
        tables.map(virt.page(), phys.page(), segment.size + virt.page_offset(), OPEN);
        let table_count = tables.list.len() as u64 + MAX_TABLES_PER_VCPU * u64::from(layout.vcpus);
        if table_count * PAGE_SIZE > room.end - room.start {
            bail!("{name} needs too many page tables; align its large segments to 2M");
        }
    }
    let mut roots = vec![room.start; layout.vcpus as usize];
    // A guest that never looks at cr3 cannot tell that each vCPU has a root of its own.
    let shared = tables.list[0];
    for vcpu in (0..layout.vcpus).filter(|_| has_jumps && shared[(OWN_LOG.0 >> 39) as usize] == 0) {
        if vcpu > 0 {
            tables.root = tables.list.len();
            tables.list.push(shared);
        }
        tables.map(OWN_LOG, layout.log(vcpu), layout.log_size(), OPEN);
        roots[vcpu as usize] = room.start + tables.root as u64 * PAGE_SIZE;
    }
    ram.load(room.start, &tables.bytes())?;
    Ok(roots)
}

/// Tables that lie one after another, the first root first.
pub(super) struct Tables {
    base: PhysAddr,
    list: Vec<[u64; 512]>,
    root: usize,
}

impl Tables {
    pub fn new(base: PhysAddr) -> Self {
        Self { base, list: vec![[0; 512]], root: 0 }
    }

    pub fn bytes(&self) -> Vec<u8> {
        self.list.as_flattened().iter().flat_map(|entry| entry.to_le_bytes()).collect()
    }

    pub fn map(&mut self, virt: VirtAddr, phys: PhysAddr, size: u64, rights: u64) {
        let mut done = 0;
        while done < size {
            let (virt, phys) = (virt + done, phys + done);
            let is_large = (virt.0 | phys.0).is_multiple_of(LARGE_PAGE) && size - done >= LARGE_PAGE;
            *self.entry(virt, is_large.into()) = phys.0 | rights | DIRTY | if is_large { LARGE } else { 0 };
            done += if is_large { LARGE_PAGE } else { PAGE_SIZE };
        }
    }

    /// The entry for `virt` at `level`, 0 being the last. Tables on the way are made, and a large page is split.
    fn entry(&mut self, virt: VirtAddr, level: u32) -> &mut u64 {
        let index = |level: u32| (virt.0 >> (12 + 9 * level) & 511) as usize;
        let mut table = self.root;
        for above in (level + 1..4).rev() {
            let old = self.list[table][index(above)];
            if old & (PRESENT | LARGE) != PRESENT {
                self.list[table][index(above)] = (self.base.0 + self.list.len() as u64 * PAGE_SIZE) | OPEN;
                let part_of_old = |page| if old == 0 { 0 } else { (old & !LARGE) + page as u64 * PAGE_SIZE };
                self.list.push(std::array::from_fn(part_of_old));
            }
            table = ((PhysAddr(self.list[table][index(above)] & FRAME) - self.base) / PAGE_SIZE) as usize;
        }
        &mut self.list[table][index(level)]
    }
}
