//! Which instructions do the same from a copy in a stub as in their own place.

use iced_x86::{CpuidFeature, FlowControl, Instruction, InstructionInfoFactory, Mnemonic, OpAccess, Register};

use super::guest::{Environment, GuestCode};
use super::obstacle::Obstacle;
use crate::addr::VirtAddr;
use crate::symbols::FrameRecord;
use crate::x86::{self, Bitness};

/// How far from rsp an operand is taken to be on the stack.
const MAX_FRAME: u64 = 4096;

/// Why `instruction` has to run where it is.
pub(super) fn obstacle(guest: &GuestCode, instruction: &Instruction) -> Option<Obstacle> {
    let (start, bitness) = (VirtAddr(instruction.ip()), guest.program.bitness());
    if start.page() != (start + (instruction.len().max(1) as u64 - 1)).page() {
        return Some("the instruction crosses a page");
    } else if instruction.flow_control() != FlowControl::Next {
        let is_direct = !instruction.is_jmp_near_indirect() && !instruction.is_call_near_indirect();
        let is_plain = is_direct && x86::is_emulated(instruction, bitness);
        return (!is_plain).then_some("the instruction is an indirect or special branch");
    } else if x86::step::is_tied_to_its_address(instruction) {
        return Some("the instruction changes or depends on the state of the machine");
    }
    let mut factory = InstructionInfoFactory::new();
    let info = factory.info(instruction);
    let mut is_harmless = is_plain_arithmetic(instruction);
    for operand in info.used_memory() {
        let (addr, size) = (VirtAddr(operand.displacement()), operand.memory_size().size());
        let is_read = matches!(operand.access(), OpAccess::Read | OpAccess::CondRead);
        let offset = if bitness == Bitness::Bits64 { addr.0 as i64 } else { (addr.0 as i32).into() };
        is_harmless &= match (operand.segment(), operand.base().full_register(), operand.index()) {
            (Register::GS, Register::None, Register::None) => {
                matches!(guest.environment, Ok(Environment::Linux { .. }))
            }
            (Register::FS | Register::GS, ..) => false,
            (_, Register::None, Register::None) if !is_read && guest.program.is_text(addr) => {
                return Some("the instruction writes to code");
            }
            (_, Register::None, Register::None) => guest.is_data(addr, size) && (is_read || guest.is_writable(addr)),
            (_, Register::RSP, Register::None) => offset.unsigned_abs() < MAX_FRAME,
            // In such a guest only functions with debug information get jumps, and that says what rbp holds.
            (_, Register::RBP, Register::None) if guest.has_own_tables() => {
                offset.unsigned_abs() < MAX_FRAME
                    && guest.program.frame_record(start) == Some(FrameRecord::AtFramePointer)
            }
            _ => false,
        };
    }
    // A handler of the guest's would see the address of the copy, and find no fix-up for it.
    (!is_harmless && guest.environment != Ok(Environment::VmmTables)).then_some("the instruction may fault")
}

/// Whether `instruction` can fault by nothing but its memory operand.
fn is_plain_arithmetic(instruction: &Instruction) -> bool {
    use CpuidFeature::*;
    let is_basic = |feature: &CpuidFeature| {
        matches!(feature, INTEL8086 | INTEL186 | INTEL386 | INTEL486 | X64 | CMOV | MULTIBYTENOP | CET_IBT | PAUSE)
    };
    let mut registers = (0..instruction.op_count()).map(|index| instruction.op_register(index));
    let has_plain_registers = registers.all(|register| register == Register::None || register.is_gpr());
    let special = {
        use Mnemonic::*;
        [Div, Idiv, Aam, Bound, Wait, Pushf, Pushfd, Pushfq]
    };
    let is_special = special.contains(&instruction.mnemonic());
    instruction.cpuid_features().iter().all(is_basic) && has_plain_registers && !is_special
}
