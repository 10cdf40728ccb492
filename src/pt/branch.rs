//! Instructions as Intel PT sees them: by what a trace must say about where they lead.

use iced_x86::{Code, FlowControl, Instruction, Mnemonic, OpKind, Register};

/// How execution leaves an instruction.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Exit {
    Next,
    /// On to the next instruction, with a PIP packet.
    LoadCr3,
    /// On to the next instruction, with a PTW packet.
    PtWrite,
    Jump,
    Call,
    Conditional,
    IndirectJump,
    IndirectCall,
    Return,
    /// Far jumps and calls, system calls and software interrupts.
    Far,
    FarReturn,
    VmEntry,
}

impl Exit {
    pub fn is_branch(self) -> bool {
        !matches!(self, Self::Next | Self::LoadCr3 | Self::PtWrite)
    }

    /// Whether the code alone does not say where it leads.
    pub fn needs_trace(self) -> bool {
        self.is_branch() && !matches!(self, Self::Jump | Self::Call)
    }
}

/// An instruction's way out. Addresses are linear.
#[derive(Debug, Clone, Copy)]
pub(crate) struct Branch {
    pub exit: Exit,
    /// Where the next instruction starts.
    pub end: u64,
    /// The target of a direct branch, else `end`.
    pub target: u64,
}

impl Branch {
    /// `instruction`, wherever it was decoded, as it is at `addr`.
    pub fn of(instruction: &Instruction, addr: u64) -> Self {
        let distance = instruction.near_branch_target().wrapping_sub(instruction.next_ip());
        let distance = match instruction.op0_kind() {
            OpKind::NearBranch16 => Some(distance as i16 as u64),
            OpKind::NearBranch32 => Some(distance as i32 as u64),
            OpKind::NearBranch64 => Some(distance),
            _ => None,
        };
        let exit = match (instruction.flow_control(), instruction.mnemonic()) {
            (_, Mnemonic::Mov) if instruction.op0_register() == Register::CR3 => Exit::LoadCr3,
            (_, Mnemonic::Ptwrite) => Exit::PtWrite,
            (_, Mnemonic::Ret) => Exit::Return,
            (_, Mnemonic::Vmlaunch | Mnemonic::Vmresume) => Exit::VmEntry,
            (FlowControl::Next | FlowControl::Exception | FlowControl::XbeginXabortXend, _) => Exit::Next,
            _ if matches!(instruction.code(), Code::Into | Code::Vmmcall) => Exit::Next,
            (FlowControl::ConditionalBranch, _) => Exit::Conditional,
            (FlowControl::UnconditionalBranch, _) if distance.is_some() => Exit::Jump,
            (FlowControl::Call, _) if distance.is_some() => Exit::Call,
            _ if instruction.is_jmp_near_indirect() => Exit::IndirectJump,
            _ if instruction.is_call_near_indirect() => Exit::IndirectCall,
            (FlowControl::Return, _) => Exit::FarReturn,
            _ => Exit::Far,
        };
        let end = addr.wrapping_add(instruction.len() as u64);
        Self { exit, end, target: end.wrapping_add(distance.filter(|_| exit.is_branch()).unwrap_or(0)) }
    }

    /// Whether a later return may be compressed against it. A call of the next instruction only asks where the code is.
    pub fn pushes(&self) -> bool {
        self.exit == Exit::IndirectCall || self.exit == Exit::Call && self.target != self.end
    }
}

/// The newest return addresses, as many as the CPU keeps.
#[derive(Debug, Clone)]
pub(crate) struct Returns {
    addrs: [u64; Self::DEPTH],
    top: usize,
    count: usize,
}

impl Default for Returns {
    fn default() -> Self {
        Self { addrs: [0; Self::DEPTH], top: 0, count: 0 }
    }
}

impl Returns {
    const DEPTH: usize = 64;

    #[inline]
    pub fn push(&mut self, addr: u64) {
        self.top = (self.top + 1) % Self::DEPTH;
        self.addrs[self.top] = addr;
        self.count = Self::DEPTH.min(self.count + 1);
    }

    #[inline]
    pub fn pop(&mut self) -> Option<u64> {
        self.count = self.count.checked_sub(1)?;
        let addr = self.addrs[self.top % Self::DEPTH];
        self.top = (self.top + Self::DEPTH - 1) % Self::DEPTH;
        Some(addr)
    }

    pub fn clear(&mut self) {
        self.count = 0;
    }
}
