//! A small guest in memory, with the parts of a session that need no KVM.

use std::sync::{Arc, LazyLock};

use super::arm::Arming;
use super::hook::LiveModule;
use super::notify::Warnings;
use super::patch::{Patches, View};
use super::places::Places;
use super::plan::{self, JumpAnalysis, LoadedObject, ProbePlan};
use super::watch::{Observer, Watches};
use crate::addr::{PhysAddr, VirtAddr};
use crate::config::{Config, Guest, Module, Probe};
use crate::recording::{Header, Recorder};
use crate::symbols::Program;
use crate::symbols::tests::Workshop;
use crate::vm::{self, GuestTraits, Layout, Pause, Ram, TrapInstruction};
use crate::x86::{self, Cpu, Memory};

/// Each function, and its instructions.
const FUNCTIONS: [(&str, &str); 13] = [
    ("_start", ".globl _start; ret"),
    ("leaf", "lea (%rdi, %rsi), %rax; leaf_end: ret"),
    ("outer", "call leaf; inc %rax; ret"),
    ("tail", "inc %rdi; jmp leaf"),
    ("count_down", "dec %rdi; jnz count_down; ret"),
    ("branch", "test %rdi, %rdi; branch_jump: jz branch_end; inc %rsi; branch_end: ret"),
    // With no label inside, a jump can cover it.
    ("sum", "lea (%rdi, %rsi), %rax; ret"),
    ("passes", "push $9; call spoils; pop %rax; ret"),
    ("spoils", "movq $0, 8(%rsp); ret"),
    ("spins", "jmp spins"),
    ("dispatch", "jmp *%rdx"),
    (
        "odd",
        "nop; copied: popcnt (%rdi), %rax; privileged: wrmsr; stores: mov %al, (%rdi); enables: sti
        loads_ss: mov %eax, %ss; halts: hlt; names_pit: and $0x40, %al; handler: ret; .balign 4096, 0x90",
    ),
    ("far", "mov $7, %eax; ret"),
];

static BUILT: LazyLock<(Arc<Program>, Guest)> = LazyLock::new(|| {
    let shop = build();
    (Program::load(&shop.guest()).unwrap().into(), Guest { memory: 8 << 20, ..shop.guest() })
});

fn build() -> Workshop {
    let shop = Workshop::new();
    let define =
        |(name, code)| format!(".balign 16, 0x90; .type {name}, @function; {name}: {code}; .size {name}, . - {name}\n");
    shop.write("guest.s", String::from_iter(FUNCTIONS.map(define)));
    shop.link("-no-pie guest.s");
    shop
}

pub(super) struct Fixture {
    pub program: Arc<Program>,
    pub layout: Arc<Layout>,
    pub pause: Pause,
    pub recorder: Arc<Recorder>,
    pub patches: Arc<Patches>,
    pub places: Arc<Places>,
    pub warnings: Warnings,
    pub arming: Arming,
    pub watches: Watches,
    /// As if the guest's entry point had just been called.
    start: Cpu,
}

impl Fixture {
    pub fn new() -> Self {
        Self::with(TrapInstruction::Int3, &[])
    }

    pub fn with(trap: TrapInstruction, idt_loads: &[&str]) -> Self {
        let (program, guest) = (BUILT.0.clone(), &BUILT.1);
        let layout = Arc::new(Layout::new(guest, &program.image, GuestTraits::default()).unwrap());
        let ram = Arc::new(Ram::new(&layout.regions(), layout.write_protected()).unwrap());
        let start = vm::load(guest, &program.image, &layout, &ram, false).unwrap().cpus.remove(0);
        let idt_loads = idt_loads.iter().map(|name| at(name)).collect();
        let patches = Arc::new(Patches::new(ram, layout.clone(), trap, idt_loads));
        let recorder =
            Arc::new(Recorder::create(None, Header { cpus: 1, ..Header::default() }, Box::new(|| ())).unwrap());
        recorder.start_clock();
        let places = Arc::new(Places::new(program.clone(), recorder.clone()));
        let warnings = Warnings::new(recorder.clone(), places.clone());
        let arming = Arming::new(patches.clone(), recorder.clone(), places.clone(), true);
        let watches = Watches::new(patches.ram.clone(), recorder.clone());
        Self { watches, program, layout, pause: Pause::default(), recorder, patches, places, warnings, arming, start }
    }

    /// As if `name` had just been called with these arguments.
    pub fn cpu(&self, name: &str, arguments: &[u64]) -> Cpu {
        use iced_x86::Register::{RDI, RDX, RSI};
        let mut cpu = Cpu { rip: at(name).0, ..self.start.clone() };
        [RDI, RSI, RDX].into_iter().zip(arguments).for_each(|(register, value)| cpu.set(register, *value));
        cpu
    }

    pub fn observer(&self) -> Observer<'_> {
        Observer::new(&self.watches, View(&self.patches), &self.recorder, 0)
    }

    pub fn plan(&self, module: &Module) -> plan::ModulePlan {
        let analysis = JumpAnalysis::new(&Config::new(BUILT.1.clone()), &self.program);
        plan::plan_module(module, &analysis.into(), &BUILT.1).unwrap()
    }

    pub fn enable(&self, module: Module) -> Arc<LiveModule> {
        let module = self.arming.add_module(self.plan(&module));
        self.arming.enable(&self.pause.hold(), &module).unwrap();
        module
    }

    pub fn probe(&self, probe: Probe) -> Arc<LiveModule> {
        self.enable(Module::new("test").probe(probe))
    }

    /// Enables `probe` after a `change` that the planner would make for other code than this.
    pub fn probe_changed(&self, probe: Probe, change: impl FnOnce(&mut ProbePlan)) {
        let mut plan = self.plan(&Module::new("test").probe(probe));
        change(&mut plan.probes[0]);
        self.arming.enable(&self.pause.hold(), &self.arming.add_module(plan)).unwrap();
    }

    /// Enables `probe` in the user program `tool`, which has the guest's own code.
    pub fn probe_in_program(&self, probe: Probe) {
        let program = Program::load_user(&build().path("guest")).unwrap().into();
        let object = LoadedObject { name: "tool".into(), program, kind: plan::ObjectKind::UserProgram };
        self.probe_changed(probe, |plan| plan.object = Some(object.into()));
    }

    /// As when the guest first runs the page of `name`.
    pub fn fetch(&self, name: &str) {
        let due = self.patches.pages_due(&[at(name).page()], &[]);
        self.arming.mark_armed(&self.patches.patch_pages(&self.pause.hold(), &due).unwrap());
    }

    /// The bytes of code that differ from the image, each as `label` or `label+offset`.
    pub fn changed(&self) -> Vec<String> {
        let start = VirtAddr(at("_start").0);
        let (image, mut raw) = (self.program.code(start), vec![0; self.program.code(start).len()]);
        assert!(self.patches.ram.read(at("_start"), &mut raw));
        let label = |addr: VirtAddr| {
            let symbol = self.program.symbols().iter().filter(|it| it.addr <= addr).max_by_key(|it| it.addr).unwrap();
            crate::text::label(&symbol.name, addr - symbol.addr)
        };
        (0..raw.len()).filter(|index| raw[*index] != image[*index]).map(|index| label(start + index as u64)).collect()
    }

    /// The byte at `addr` as the CPU sees it, and as the guest is meant to.
    pub fn byte(&self, addr: PhysAddr) -> [u8; 2] {
        let (mut raw, mut own) = ([0], [0]);
        assert!(self.patches.ram.read(addr, &mut raw) && View(&self.patches).read(addr, &mut own));
        [raw[0], own[0]]
    }

    /// Carries out the instruction at rip.
    pub fn emulate(&self, cpu: &mut Cpu) {
        let view = View(&self.patches);
        assert!(x86::emulate(&x86::fetch(cpu, &view).0, cpu, &view).is_some());
    }
}

/// The address of a label. The guest is mapped to itself.
pub(super) fn at(name: &str) -> PhysAddr {
    PhysAddr(BUILT.0.address(name).unwrap().0)
}
