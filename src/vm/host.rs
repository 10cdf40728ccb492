//! What this host's KVM does, found by trying it on a tiny guest.

use std::fmt;
use std::sync::OnceLock;
use std::time::{Duration, Instant};

use super::{Console, Event, GuestTraits, Options, TrapInstruction, Vcpu, Vm};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Guest, Ring};
use crate::error::{Result, bail};
use crate::image::{Image, Protocol, Segment};
use crate::x86::tables;

/// How an `int3` reaches the VMM.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Route {
    DebugExit,
    EmulationFailure,
    /// The host hands #BP to the guest, and an `out` at the gate exits.
    Gate,
}

impl fmt::Display for Route {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::DebugExit => "debug-exit",
            Self::EmulationFailure => "emulation-failure",
            Self::Gate => "gate",
        })
    }
}

/// How the host treats a guest in one ring.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Behaviour {
    pub route: Route,
    pub has_hardware_breakpoints: bool,
    /// From the guest to the VMM and back, by `route`.
    pub exit_cost: Duration,
}

impl Behaviour {
    /// Whether KVM runs the guest in its instruction emulator, as PVM does in ring 0.
    pub fn emulates_guest(&self) -> bool {
        self.route == Route::EmulationFailure
    }

    /// The trap that reaches the VMM from a guest that `has_own_idt`, or from one that has not.
    pub fn trap_instruction(&self, has_own_idt: bool) -> TrapInstruction {
        if has_own_idt && self.route != Route::DebugExit { TrapInstruction::Out } else { TrapInstruction::Int3 }
    }
}

/// Tests the host, once per process and ring.
pub(crate) fn behaviour(ring: Ring) -> Result<Behaviour> {
    static FOUND: [OnceLock<Result<Behaviour>>; 2] = [const { OnceLock::new() }; 2];
    FOUND[usize::from(ring == Ring::User)].get_or_init(|| test(ring)).clone()
}

fn test(ring: Ring) -> Result<Behaviour> {
    const START: u64 = 0x10_0000;
    const BREAKPOINT: u64 = START + 2;
    let bytes = vec![0xcc, 0x90, 0x90, 0xcc]; // int3; nop; nop; int3
    let (virt, phys, size) = (VirtAddr(START), PhysAddr(START), bytes.len() as u64);
    let segment = Segment { virt, phys, size, bytes, executable: true, writable: true, file_offset: 0 };
    let image = Image { path: "self-test".into(), ..Image::new(Protocol::Elf64, START, vec![segment]) };
    let guest = Guest { memory: 2 << 20, ring, ..Guest::default() };
    let console = Console::new(std::io::sink());
    let vm = Vm::without_vcpus(&guest, &image, GuestTraits::default(), Options::default(), console)?;
    let mut vcpu = Vcpu::new(&vm, vm.boot(&guest, &image)?.0.remove(0), 0)?;
    let run_from = |vcpu: &mut Vcpu<'_>, rip: u64| {
        let started = Instant::now();
        vcpu.cpu.rip = rip;
        vcpu.run_raw(false).map(|event| (event, started.elapsed()))
    };
    let route = match vcpu.run_raw(false)? {
        Event::Breakpoint => Route::DebugExit,
        Event::Blocked(blocked) if blocked.is_emulation_failure => Route::EmulationFailure,
        Event::Exception { vector: tables::BREAKPOINT, .. } => Route::Gate,
        other => bail!("this host's KVM answers int3 with {other:?}, so guestflow cannot trace on it"),
    };
    let mut costs = [Duration::ZERO; 7];
    for cost in &mut costs {
        *cost = run_from(&mut vcpu, START)?.1;
    }
    costs.sort();
    vcpu.set_breakpoints([VirtAddr(BREAKPOINT)])?;
    let has_hardware_breakpoints =
        matches!(run_from(&mut vcpu, START + 1)?.0, Event::Debug { .. }) && vcpu.cpu.rip == BREAKPOINT;
    let behaviour = Behaviour { route, has_hardware_breakpoints, exit_cost: costs[costs.len() / 2] };
    tracing::debug!(?ring, ?behaviour, "tested the host");
    Ok(behaviour)
}

/// The host, for a recording's header and for `doctor`.
pub(crate) fn describe() -> Vec<(String, String)> {
    let system = rustix::system::uname();
    let host = [system.sysname(), system.release(), system.machine()].map(|part| part.to_string_lossy()).join(" ");
    let leaves = (0x8000_0002..=0x8000_0004).map(std::arch::x86_64::__cpuid);
    let brand = leaves.flat_map(|leaf| [leaf.eax, leaf.ebx, leaf.ecx, leaf.edx]);
    let brand = Vec::from_iter(brand.flat_map(u32::to_le_bytes).take_while(|byte| *byte != 0));
    let cpu = String::from_utf8_lossy(&brand).trim().into();
    vec![("host".into(), host), ("cpu".into(), cpu), ("kvm".into(), super::kvm::module().into())]
}
