//! Where a jump is safe in a guest's code, whatever the probe.

mod guest;
mod jump_space;
mod movable;
mod needs;
mod obstacle;
mod spans;
mod stack_walk;

use std::sync::{Arc, Mutex, OnceLock, Weak};

use rustc_hash::FxHashMap;

pub(crate) use self::guest::{Environment, GuestCode};
pub(crate) use self::jump_space::JumpSpace;
pub(crate) use self::needs::{Load, Needs, Read, ReadKind, Timing};
pub(crate) use self::obstacle::{Obstacle, first_obstacle};
pub(crate) use self::spans::{JUMP_LENGTH, Span};
pub(crate) use self::stack_walk::StackWalk;
use super::scope::Input;
use crate::addr::VirtAddr;
use crate::config::{Config, Subject};
use crate::expr::Expr;
use crate::symbols::{ChainEnds, Program, SymbolKind};
use crate::sync::lock;
use crate::x86;

/// A stub compares each return address of a stack with the bounds of so many functions at most.
const MAX_CHAIN_ENDS: usize = 16;

/// Most spans get no site, so they are forgotten once more functions than this have been looked at.
const MAX_CUT_FUNCTIONS: usize = 256;

/// A site that a jump can serve.
#[derive(Clone)]
pub(crate) struct Jump {
    pub span: Arc<Span>,
    pub needs: Arc<Needs>,
    /// A hit is not paired with another, so the stub may filter and count it by itself.
    pub is_independent: bool,
}

/// Of one program in one run.
pub(crate) struct JumpAnalysis {
    pub guest: Arc<GuestCode>,
    pub vcpus: u32,
    /// The host emulates the guest, so a stub takes several times as long as a trap.
    pub are_slow: bool,
    has_branch_trace: bool,
    has_watchpoint: bool,
    /// By the function, for those that have been looked at lately.
    spans: Mutex<FxHashMap<VirtAddr, Spans>>,
    chain_ends: OnceLock<Option<Arc<ChainEnds>>>,
    /// The same for the modules and programs that probes lie in.
    objects: Mutex<Vec<Weak<Self>>>,
}

type Spans = Result<Vec<Arc<Span>>, Obstacle>;

impl JumpAnalysis {
    pub fn new(config: &Config, program: &Arc<Program>) -> Self {
        let mut probes = config.modules.iter().filter(|module| module.enabled).flat_map(|module| &module.probes);
        Self {
            guest: GuestCode::new(&config.guest, program).into(),
            vcpus: config.guest.cpus,
            are_slow: false,
            has_branch_trace: config.flow.is_some(),
            has_watchpoint: probes.any(|probe| probe.subject == Subject::Memory),
            spans: Mutex::default(),
            chain_ends: OnceLock::new(),
            objects: Mutex::default(),
        }
    }

    /// The same for this machine, if it has a KVM to ask.
    pub fn on_this_host(config: &Config, program: &Arc<Program>) -> Self {
        #[cfg(feature = "kvm")]
        let is_emulated = crate::vm::host::behaviour(config.guest.ring).is_ok_and(|host| host.emulates_guest());
        #[cfg(not(feature = "kvm"))]
        let is_emulated = false;
        let are_wanted_anyway = std::env::var_os("GUESTFLOW_SLOW_JUMPS").is_some_and(|set| set == "1");
        Self { are_slow: is_emulated && !are_wanted_anyway, ..Self::new(config, program) }
    }

    /// The same for `program`, which is this one's or comes into its guest later.
    pub(super) fn within(self: &Arc<Self>, program: &Arc<Program>) -> Arc<Self> {
        let mut objects = lock(&self.objects);
        objects.retain(|object| object.strong_count() > 0);
        let mut known = [self.clone()].into_iter().chain(objects.iter().filter_map(Weak::upgrade));
        if let Some(known) = known.find(|known| Arc::ptr_eq(&known.guest.program, program)) {
            return known;
        }
        let (guest, (spans, chain_ends, others)) =
            (self.guest.of_object(program, self.vcpus).into(), Default::default());
        let new = Arc::new(Self { guest, spans, chain_ends, objects: others, ..**self });
        objects.push(Arc::downgrade(&new));
        new
    }

    /// Why no probe or breakpoint in this program can be a jump, if that is so.
    pub fn allows_probes(&self) -> Result<(), Obstacle> {
        first_obstacle([
            // Generated code has accesses of its own, and would make the guest's from another address.
            (self.has_watchpoint, "the run has a watchpoint"),
            // The traps of one source could lie under any jump, and the other would trace the generated code.
            (self.has_branch_trace, "the run has a branch trace"),
        ])?;
        self.guest.environment.map(drop)
    }

    /// Whether the software branch trace can be by jumps. It could not place an interrupt between two logged branches.
    pub fn allows_branches(&self) -> bool {
        self.guest.environment == Ok(Environment::VmmTables) && !self.has_watchpoint && !self.are_slow
    }

    /// Whether stubs may come to run in the VMM's memory.
    pub fn needs_vmm_memory(&self) -> bool {
        self.allows_probes().is_ok() && !self.guest.has_own_tables() || self.allows_branches()
    }

    /// Whether they may in the guest's own.
    pub fn has_jump_space(&self) -> bool {
        self.guest.has_own_tables() || self.guest.program.guest_loaded.iter().any(|program| JumpSpace::is_in(program))
    }

    /// Adds to `needs` what it takes to find so many `frames` of the stack at `addr`.
    pub(super) fn add_stack(&self, needs: &mut Needs, addr: VirtAddr, frames: usize) -> Result<(), Obstacle> {
        const FRAMELESS: Obstacle = "it has a `stack`, and the guest was built without -fno-omit-frame-pointer";
        let program = &self.guest.program;
        first_obstacle([(program.is_linux(), "a stack of Linux's is read from a stopped vCPU")])?;
        let ends = self.chain_ends.get_or_init(|| program.chain_ends(MAX_CHAIN_ENDS).map(Arc::new));
        let walk = StackWalk::plan(program, addr, frames, ends.clone().ok_or(FRAMELESS)?)?;
        needs.add_stack(walk, &self.guest)
    }

    /// The span for a jump that evaluates `condition` at `addr`.
    pub fn span_for(&self, addr: VirtAddr, condition: &Expr<Input>) -> Result<Arc<Span>, Obstacle> {
        self.allows_probes()?;
        Needs::default().add_expr(condition, Timing::Other, &self.guest).and_then(|()| self.span(addr))
    }

    /// The span with the instruction at `addr`.
    pub fn span(&self, addr: VirtAddr) -> Result<Arc<Span>, Obstacle> {
        let program = &self.guest.program;
        let function = program.sized_function(addr).filter(|symbol| symbol.kind == SymbolKind::Function);
        let function = function.filter(|_| program.is_in_image(addr)).ok_or("it is in no function of the image")?;
        let mut known = lock(&self.spans);
        if known.len() > MAX_CUT_FUNCTIONS {
            known.clear();
        }
        let spans = known.entry(function.addr).or_insert_with(|| spans::cut(&self.guest, function));
        let spans = spans.as_ref().map_err(|obstacle| *obstacle)?;
        let span = spans.get(spans.partition_point(|span| span.range().end <= addr));
        span.filter(|span| span.addrs().any(|own| own == addr)).cloned().ok_or_else(|| {
            let instruction = x86::decode(program.code(addr), addr.0, program.bitness());
            movable::obstacle(&self.guest, &instruction).unwrap_or("no five bytes around it can be moved")
        })
    }
}
