//! The registers that a debugger gets: their description, and their bytes in its order.

use std::fmt::Write;

use iced_x86::Register as Iced;

use crate::addr::VirtAddr;
use crate::bytes::little_endian;
use crate::expr::Expr;
use crate::probe::plan::Input;
use crate::vm::Registers;
use crate::x86::{Bitness, Cpu, Memory, Register, Segment, flags, tables};

const CORE: &str = "org.gnu.gdb.i386.core";
const SSE: &str = "org.gnu.gdb.i386.sse";
const SEGMENTS: &str = "org.gnu.gdb.i386.segments";
const SYSTEM: &str = "guestflow.system";

/// Where `fxsave` has these.
const STATUS: usize = 2;
const TAGS: usize = 4;
const STACK: usize = 32;
const XMM: usize = 160;
/// The other x87 registers in GDB's order, each with its place there and its size.
const X87_CONTROL: [(&str, usize, usize); 8] = [
    ("fctrl", 0, 2),
    ("fstat", STATUS, 2),
    ("ftag", TAGS, 1),
    ("fiseg", 12, 4),
    ("fioff", 8, 4),
    ("foseg", 20, 4),
    ("fooff", 16, 4),
    ("fop", 6, 2),
];
/// From bit 0.
const FLAGS: &str = "CF - PF - AF - ZF SF TF IF DF OF - - NT - RF VM AC VIF VIP ID";
/// The name of each view of an SSE register, the type of its elements, and their number.
const LANES: [(&str, &str, u32); 6] = [
    ("v4_float", "ieee_single", 4),
    ("v2_double", "ieee_double", 2),
    ("v16_int8", "int8", 16),
    ("v8_int16", "int16", 8),
    ("v4_int32", "int32", 4),
    ("v2_int64", "int64", 2),
];

#[derive(Clone, Copy)]
enum Home {
    Cpu(Register),
    /// The offset and the size in what `fxsave` stores.
    Floats(usize, usize),
    KernelGsBase,
}

struct Entry {
    feature: &'static str,
    name: String,
    size: usize,
    type_name: &'static str,
    home: Home,
}

pub(super) struct RegisterFile {
    pub bitness: Bitness,
    /// By their numbers.
    entries: Vec<Entry>,
}

impl RegisterFile {
    pub fn new(bitness: Bitness) -> Self {
        let (general, word, vectors) = match bitness {
            Bitness::Bits64 => ("rax rbx rcx rdx rsi rdi rbp rsp r8 r9 r10 r11 r12 r13 r14 r15 rip", 8, 16),
            _ => ("eax ecx edx ebx esp ebp esi edi eip", 4, 8),
        };
        let named = |feature, names: &'static str, size| {
            names.split(' ').map(move |name| {
                let type_name = match &name[1..] {
                    "ip" => "code_ptr",
                    "sp" | "bp" => "data_ptr",
                    "flags" => "flags",
                    _ if size == 8 => "int64",
                    _ => "int32",
                };
                let home = Register::named(name).map_or(Home::KernelGsBase, Home::Cpu);
                Entry { feature, name: name.into(), size, type_name, home }
            })
        };
        let float = |feature, name: String, type_name, offset, size: usize| Entry {
            feature,
            name,
            size: size.max(4),
            type_name,
            home: Home::Floats(offset, size),
        };
        let mut entries = Vec::from_iter(named(CORE, general, word).chain(named(CORE, "eflags cs ss ds es fs gs", 4)));
        entries.extend((0..8).map(|index| float(CORE, format!("st{index}"), "i387_ext", STACK + 16 * index, 10)));
        entries.extend(X87_CONTROL.map(|(name, offset, size)| float(CORE, name.into(), "int", offset, size)));
        entries.extend((0..vectors).map(|index| float(SSE, format!("xmm{index}"), "vec128", XMM + 16 * index, 16)));
        entries.push(float(SSE, "mxcsr".into(), "int", 24, 4));
        // GDB aborts if it finds that feature in a 32-bit target that it takes for Linux.
        entries.extend(named(if word == 8 { SEGMENTS } else { SYSTEM }, "fs_base gs_base", word));
        entries.extend(named(SYSTEM, "k_gs_base cs_base ss_base ds_base es_base cr0 cr2 cr3 cr4 cr8 efer", word));
        Self { bitness, entries }
    }

    /// GDB's target description, which LLDB reads too.
    pub fn description(&self) -> String {
        let architecture = match self.bitness {
            Bitness::Bits16 => "<architecture>i8086</architecture><osabi>none</osabi>",
            Bitness::Bits32 => "<architecture>i386</architecture>",
            Bitness::Bits64 => "<architecture>i386:x86-64</architecture>",
        };
        let mut xml = format!(r#"<?xml version="1.0"?><target version="1.0">{architecture}"#);
        for entries in self.entries.chunk_by(|one, next| one.feature == next.feature) {
            let _ = write!(xml, r#"<feature name="{}">{}"#, entries[0].feature, types(entries[0].feature));
            for Entry { name, size, type_name, feature, .. } in entries {
                let group = match *feature {
                    SYSTEM => r#" group="system""#,
                    SSE => r#" group="vector""#,
                    _ if matches!(*type_name, "int" | "i387_ext") => r#" group="float""#,
                    _ => "",
                };
                let _ = write!(xml, r#"<reg name="{name}" bitsize="{}" type="{type_name}"{group}/>"#, size * 8);
            }
            xml += "</feature>";
        }
        xml + "</target>"
    }

    /// The register with this `number`, in a condition at `pc`.
    pub fn in_condition(&self, number: usize, pc: VirtAddr) -> Option<Expr<Input>> {
        match self.entries.get(number)?.home {
            Home::Cpu(Register::Ip(_)) => Some(Expr::number(pc.0)),
            Home::Cpu(register) => Some(Expr::Input(Input::Register(register))),
            _ => None,
        }
    }

    pub fn read(&self, registers: &Registers, number: usize) -> Option<Vec<u8>> {
        let Entry { home, size, .. } = *self.entries.get(number)?;
        let mut bytes = match home {
            // Breakpoints and memory go by linear addresses, so pc must too where the code segment has a base.
            Home::Cpu(Register::Ip(_)) => registers.cpu.pc().0.to_le_bytes().to_vec(),
            Home::Cpu(register) => register.read(&registers.cpu)?.to_le_bytes().into(),
            Home::Floats(TAGS, _) => full_tags(&registers.floats).to_le_bytes().into(),
            Home::Floats(offset, size) => registers.floats[offset..][..size].into(),
            Home::KernelGsBase => registers.kernel_gs_base.to_le_bytes().into(),
        };
        bytes.resize(size, 0);
        Some(bytes)
    }

    pub fn read_all(&self, registers: &Registers) -> Vec<u8> {
        (0..self.entries.len()).filter_map(|number| self.read(registers, number)).flatten().collect()
    }

    /// `None` if the register cannot have this value. A selector brings its descriptor from `memory`.
    pub fn write(&self, registers: &mut Registers, number: usize, bytes: &[u8], memory: &impl Memory) -> Option<()> {
        let Entry { home, .. } = self.entries.get(number).filter(|entry| entry.size == bytes.len())?;
        let value = little_endian(bytes);
        match *home {
            _ if self.read(registers, number)? == bytes => {}
            Home::Cpu(register) => write_cpu(&mut registers.cpu, register, value, memory)?,
            Home::Floats(TAGS, _) => {
                registers.floats[TAGS] = (0..8).rfold(0, |used, it| used << 1 | u8::from(value >> (2 * it) & 3 != 3))
            }
            Home::Floats(offset, size) => registers.floats[offset..][..size].copy_from_slice(&bytes[..size]),
            Home::KernelGsBase => registers.kernel_gs_base = value,
        }
        Some(())
    }

    /// Writes those that differ, so that an unchanged base does not undo what a new selector has brought.
    pub fn write_all(&self, registers: &mut Registers, mut bytes: &[u8], memory: &impl Memory) -> Option<()> {
        let old = registers.clone();
        for (number, entry) in self.entries.iter().enumerate() {
            let own = bytes.split_off(..entry.size)?;
            if self.read(&old, number)? != own {
                self.write(registers, number, own, memory)?;
            }
        }
        bytes.is_empty().then_some(())
    }
}

/// The types that the registers of `feature` need beside GDB's own.
fn types(feature: &str) -> String {
    let flag = |(bit, name)| format!(r#"<field name="{name}" start="{bit}" end="{bit}"/>"#);
    let vector = |(name, element, count)| format!(r#"<vector id="{name}" type="{element}" count="{count}"/>"#);
    let view = |name| format!(r#"<field name="{name}" type="{name}"/>"#);
    match feature {
        CORE => {
            let flags = String::from_iter(FLAGS.split(' ').enumerate().filter(|(_, name)| *name != "-").map(flag));
            format!(r#"<flags id="flags" size="4">{flags}</flags>"#)
        }
        SSE => {
            let views = String::from_iter(LANES.iter().map(|(name, ..)| *name).chain(["uint128"]).map(view));
            format!(r#"{}<union id="vec128">{views}</union>"#, LANES.map(vector).concat())
        }
        _ => String::new(),
    }
}

fn write_cpu(cpu: &mut Cpu, register: Register, value: u64, memory: &impl Memory) -> Option<()> {
    const DEFINED_FLAGS: u64 = 0x3f_7fd5;
    match register {
        Register::General(register) => cpu.set(register, value),
        Register::Ip(_) => cpu.rip = cpu.wrap(VirtAddr(value) - cpu.code_address(0)).0,
        Register::Flags(_) => cpu.rflags = value & DEFINED_FLAGS | flags::FIXED,
        Register::Selector(register) => {
            let (old, new) = (cpu.segment(register), tables::segment(cpu, memory, value.try_into().ok()?)?);
            let is_usable = match register {
                Iced::CS => new.is_present() && new.is_code(),
                Iced::SS => new.is_present() && new.is_writable(),
                _ => new.is_present() && new.is_readable() || value < 4,
            };
            // In real mode a load leaves the rest as it is.
            let in_real_mode = Segment { selector: new.selector, base: new.base, ..old };
            cpu.set_segment(register, if cpu.is_protected() { is_usable.then_some(new)? } else { in_real_mode });
        }
        Register::SegmentBase(register) => cpu.set_segment(register, Segment { base: value, ..cpu.segment(register) }),
        Register::Control(0) => cpu.cr0 = value,
        Register::Control(2) => cpu.cr2 = value,
        Register::Control(3) => cpu.cr3 = value,
        Register::Control(4) => cpu.cr4 = value,
        Register::Control(_) => cpu.cr8 = (value < 16).then_some(value)?,
        Register::Efer => cpu.efer = value,
        Register::Xmm(_) | Register::X87(_) => return None,
    }
    Some(())
}

/// Two bits for each x87 register, where `fxsave` keeps only whether it is in use.
fn full_tags(floats: &[u8; 512]) -> u16 {
    let top = usize::from(floats[STATUS + 1] >> 3 & 7);
    (0..8).rfold(0, |tags, physical| {
        let number = &floats[STACK + 16 * ((physical + 8 - top) % 8)..];
        let (mantissa, exponent) = (little_endian(&number[..8]), little_endian(&number[8..10]) & 0x7fff);
        let [valid, zero, special, empty] = [0, 1, 2, 3];
        tags << 2
            | match (exponent, mantissa) {
                _ if floats[TAGS] >> physical & 1 == 0 => empty,
                (0, 0) => zero,
                (1..0x7fff, _) if mantissa >> 63 == 1 => valid,
                _ => special,
            }
    })
}
