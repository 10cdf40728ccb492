//! Where a jump is safe in a guest's code, whatever the probe.

mod guest;
mod movable;
mod needs;
mod spans;

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;

use self::guest::GuestCode;
pub(crate) use self::guest::{Environment, Obstacle, first_obstacle};
pub(crate) use self::needs::{Load, Needs, Read, ReadKind, Timing};
pub(crate) use self::spans::{JUMP_LENGTH, Span};
use super::scope::Input;
use crate::addr::VirtAddr;
use crate::config::Config;
use crate::expr::Expr;
use crate::symbols::{Program, SymbolKind};
use crate::sync::lock;
use crate::vm::host;
use crate::x86::{self, Bitness};

/// A site that a jump can serve.
#[derive(Clone)]
pub(crate) struct Jump {
    pub span: Arc<Span>,
    pub needs: Arc<Needs>,
    /// A hit is not paired with another, so the stub may filter and count it by itself.
    pub is_independent: bool,
}

pub(crate) struct JumpAnalysis {
    pub guest: GuestCode,
    pub vcpus: u32,
    /// The host emulates the guest, so a stub takes several times as long as a trap.
    pub are_slow: bool,
    /// By the function, for those that have been looked at.
    spans: Mutex<FxHashMap<VirtAddr, Spans>>,
}

type Spans = Result<Vec<Arc<Span>>, Obstacle>;

impl JumpAnalysis {
    pub fn new(config: &Config, program: &Arc<Program>) -> Self {
        Self {
            guest: GuestCode::new(config, program),
            vcpus: config.guest.cpus,
            are_slow: false,
            spans: Mutex::default(),
        }
    }

    /// The same for this machine, if it has a KVM to ask.
    pub fn on_this_host(config: &Config, program: &Arc<Program>) -> Self {
        let is_emulated = host::behaviour(config.guest.ring).is_ok_and(|host| host.emulates_guest());
        let are_wanted_anyway = std::env::var_os("GUESTFLOW_SLOW_JUMPS").is_some_and(|set| set == "1");
        Self { are_slow: is_emulated && !are_wanted_anyway, ..Self::new(config, program) }
    }

    /// The span for a jump that evaluates `condition` at `addr`.
    pub fn span_for(&self, addr: VirtAddr, condition: &Expr<Input>) -> Result<Arc<Span>, Obstacle> {
        Needs::default().add_expr(condition, Timing::Other, &self.guest).and_then(|()| self.span(addr))
    }

    /// The span with the instruction at `addr`.
    pub(super) fn span(&self, addr: VirtAddr) -> Result<Arc<Span>, Obstacle> {
        let program = &self.guest.program;
        let function = program.sized_function(addr).filter(|symbol| symbol.kind == SymbolKind::Function);
        let function = function.filter(|_| program.is_in_image(addr)).ok_or("it is in no function of the image")?;
        let mut known = lock(&self.spans);
        let spans = known.entry(function.addr).or_insert_with(|| spans::cut(&self.guest, function));
        let spans = spans.as_ref().map_err(|obstacle| *obstacle)?;
        let span = spans.get(spans.partition_point(|span| span.range().end <= addr));
        span.filter(|span| span.addrs().any(|own| own == addr)).cloned().ok_or_else(|| {
            let instruction = x86::decode(program.code(addr), addr.0, Bitness::Bits64);
            movable::obstacle(&self.guest, &instruction).unwrap_or("no five bytes around it can be moved")
        })
    }
}
