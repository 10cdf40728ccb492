//! The registers that expressions can name.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use iced_x86::Register as Iced;

use super::Cpu;

/// A register by name.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Register {
    General(Iced),
    /// The instruction pointer, cut to this many bits.
    Ip(u32),
    /// The flags, cut to this many bits.
    Flags(u32),
    Selector(Iced),
    SegmentBase(Iced),
    Control(u8),
    Efer,
    Xmm(usize),
    /// The top of the x87 stack, as the bits of a float of this many bytes.
    X87(u64),
}

static NAMES: LazyLock<BTreeMap<String, Register>> = LazyLock::new(|| {
    let mut names = BTreeMap::new();
    for register in Iced::values() {
        let name = format!("{register:?}").to_lowercase();
        if register.is_gpr() {
            // Intel writes r8b where iced-x86 and AMD write r8l.
            if (Iced::R8L..=Iced::R15L).contains(&register) {
                names.insert(name.replace('l', "b"), Register::General(register));
            }
            names.insert(name, Register::General(register));
        } else if register.is_segment_register() {
            names.insert(format!("{name}_base"), Register::SegmentBase(register));
            names.insert(name, Register::Selector(register));
        } else if register.is_xmm() && register.number() < 16 {
            names.insert(name, Register::Xmm(register.number()));
        }
    }
    for (prefix, bits) in [("r", 64), ("e", 32)] {
        names.insert(format!("{prefix}ip"), Register::Ip(bits));
        names.insert(format!("{prefix}flags"), Register::Flags(bits));
    }
    names.extend([0, 2, 3, 4, 8].map(|number| (format!("cr{number}"), Register::Control(number))));
    names.insert("efer".into(), Register::Efer);
    names
});

impl Register {
    /// The register called `name`, in any case.
    pub fn named(name: &str) -> Option<Self> {
        NAMES.get(&name.to_ascii_lowercase()).copied()
    }

    pub fn names() -> impl Iterator<Item = &'static str> {
        NAMES.keys().map(String::as_str)
    }

    /// The widest register that a general or a vector register is part of, as iced-x86 names it.
    pub fn full(self) -> Iced {
        match self {
            Self::General(register) => register.full_register(),
            Self::Xmm(number) => Iced::ZMM0 + number as u32,
            _ => Iced::None,
        }
    }

    /// The register's value; those for floats are not part of [`Cpu`].
    pub fn read(self, cpu: &Cpu) -> Option<u64> {
        Some(match self {
            Self::General(register) => cpu.get(register),
            Self::Ip(bits) => cpu.rip & u64::MAX >> (64 - bits),
            Self::Flags(bits) => cpu.rflags & u64::MAX >> (64 - bits),
            Self::Selector(segment) => cpu.segment(segment).selector.into(),
            Self::SegmentBase(segment) => cpu.segment(segment).base,
            Self::Control(0) => cpu.cr0,
            Self::Control(2) => cpu.cr2,
            Self::Control(3) => cpu.cr3,
            Self::Control(4) => cpu.cr4,
            Self::Control(_) => cpu.cr8,
            Self::Efer => cpu.efer,
            Self::Xmm(_) | Self::X87(_) => return None,
        })
    }
}
