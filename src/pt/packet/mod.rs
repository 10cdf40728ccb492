//! The packets of Intel Processor Trace.

mod parse;

pub(crate) use self::parse::{Malformed, PSB, Parser, find_psb};
use crate::x86::Bitness;

/// The address in a packet, which is sent as a change to the one before.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Ip {
    /// `None` if the CPU withheld it.
    pub addr: Option<u64>,
    pub payload: u64,
}

/// Where a packet `has_ip`, a FUP follows that says where it happened.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) enum Packet {
    Pad,
    /// A point at which decoding can start. The packets up to `PsbEnd` restate the CPU's state.
    Psb,
    PsbEnd,
    /// Whether each of `count` branches was taken, the oldest in the highest bit.
    Tnt {
        bits: u64,
        count: u8,
    },
    /// The target of a branch or an interrupt.
    Tip(Ip),
    Enable(Ip),
    Disable(Ip),
    /// The instruction before which something happened.
    Fup(Ip),
    Mode {
        bitness: Bitness,
        interrupts: bool,
    },
    Tsx {
        is_active: bool,
        is_aborted: bool,
    },
    Pip {
        cr3: u64,
        is_guest: bool,
    },
    Vmcs(u64),
    Overflow,
    Stop,
    Tsc(u64),
    /// The crystal clock at the last TSC packet, and the TSC's ticks since the crystal's.
    Tma {
        crystal: u16,
        fast: u16,
    },
    Mtc(u8),
    Cyc(u64),
    /// The core's frequency, in bus clocks.
    Cbr(u8),
    Ptw {
        payload: u64,
        has_ip: bool,
    },
    ExStop {
        has_ip: bool,
    },
    Mwait(u64),
    Pwre(u64),
    Pwrx(u64),
    Mnt(u64),
    Bbp {
        kind: u8,
        item_size: u8,
    },
    Bip {
        id: u8,
        payload: u64,
    },
    Bep {
        has_ip: bool,
    },
    Cfe {
        kind: u8,
        vector: u8,
        has_ip: bool,
    },
    Evd {
        kind: u8,
        payload: u64,
    },
    Trig {
        triggers: u8,
        instructions: Option<u16>,
        has_ip: bool,
    },
}

impl Packet {
    /// Its name in Intel's manual, and its fields with the main one first.
    pub fn describe(self) -> (&'static str, Vec<(&'static str, u64)>) {
        let ip = |ip: Ip| ip.addr.map_or_else(Vec::new, |addr| vec![("payload", ip.payload), ("addr", addr)]);
        match self {
            Self::Pad => ("PAD", vec![]),
            Self::Psb => ("PSB", vec![]),
            Self::PsbEnd => ("PSBEND", vec![]),
            Self::Tnt { bits, count } => ("TNT", vec![("bits", bits), ("count", count.into())]),
            Self::Tip(target) => ("TIP", ip(target)),
            Self::Enable(target) => ("TIP.PGE", ip(target)),
            Self::Disable(target) => ("TIP.PGD", ip(target)),
            Self::Fup(source) => ("FUP", ip(source)),
            Self::Mode { bitness, interrupts } => {
                ("MODE.Exec", vec![("bits", bitness as u64), ("if", interrupts.into())])
            }
            Self::Tsx { is_active, is_aborted } => {
                ("MODE.TSX", vec![("active", is_active.into()), ("aborted", is_aborted.into())])
            }
            Self::Pip { cr3, is_guest } => ("PIP", vec![("cr3", cr3), ("guest", is_guest.into())]),
            Self::Vmcs(base) => ("VMCS", vec![("base", base)]),
            Self::Overflow => ("OVF", vec![]),
            Self::Stop => ("TraceStop", vec![]),
            Self::Tsc(tsc) => ("TSC", vec![("tsc", tsc)]),
            Self::Tma { crystal, fast } => ("TMA", vec![("ctc", crystal.into()), ("fc", fast.into())]),
            Self::Mtc(crystal) => ("MTC", vec![("ctc", crystal.into())]),
            Self::Cyc(cycles) => ("CYC", vec![("cycles", cycles)]),
            Self::Cbr(ratio) => ("CBR", vec![("ratio", ratio.into())]),
            Self::Ptw { payload, has_ip } => ("PTW", vec![("payload", payload), ("ip", has_ip.into())]),
            Self::ExStop { has_ip } => ("EXSTOP", vec![("ip", has_ip.into())]),
            Self::Mwait(payload) => ("MWAIT", vec![("payload", payload)]),
            Self::Pwre(payload) => ("PWRE", vec![("payload", payload)]),
            Self::Pwrx(payload) => ("PWRX", vec![("payload", payload)]),
            Self::Mnt(payload) => ("MNT", vec![("payload", payload)]),
            Self::Bbp { kind, item_size } => ("BBP", vec![("type", kind.into()), ("size", item_size.into())]),
            Self::Bip { id, payload } => ("BIP", vec![("payload", payload), ("id", id.into())]),
            Self::Bep { has_ip } => ("BEP", vec![("ip", has_ip.into())]),
            Self::Cfe { kind, vector, has_ip } => {
                ("CFE", vec![("type", kind.into()), ("vector", vector.into()), ("ip", has_ip.into())])
            }
            Self::Evd { kind, payload } => ("EVD", vec![("payload", payload), ("type", kind.into())]),
            Self::Trig { triggers, instructions, has_ip } => {
                let fields = [("triggers", triggers.into()), ("ip", has_ip.into())].into_iter();
                ("TRIG", fields.chain(instructions.map(|count| ("instructions", count.into()))).collect())
            }
        }
    }

    /// Whether it says nothing about where execution goes, and so may come between any two packets that do.
    pub fn is_filler(self) -> bool {
        use Packet::*;
        matches!(self, Pad | Tsc(_) | Tma { .. } | Mtc(_) | Cyc(_) | Cbr(_) | Mnt(_))
    }
}
