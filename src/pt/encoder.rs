//! Writing the packets that a CPU would, in its cycle-accurate mode and with a clock of 1 GHz.

use super::branch::{Branch, Exit, Returns};
use super::packet::PSB;
use crate::recording::branches::Timing;
use crate::x86::Bitness;

const BUS_RATIO: u8 = 10;
const TIP: u8 = 0x0d;
const TIP_PGE: u8 = 0x11;
const TIP_PGD: u8 = 0x01;
const FUP: u8 = 0x1d;

/// Where execution stands.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(crate) struct Position {
    pub ip: u64,
    pub bitness: Bitness,
    pub cr3: u64,
}

#[derive(Default)]
pub(crate) struct Encoder {
    /// The packets that nobody has taken yet.
    pub bytes: Vec<u8>,
    /// `None` while the trace is disabled.
    position: Option<Position>,
    cr3: Option<u64>,
    last_ip: Option<u64>,
    returns: Returns,
    now_ns: u64,
    stamped_ns: u64,
    sync_every: u64,
    since_sync: u64,
    has_cycles: bool,
}

impl Encoder {
    /// How to read the time in these packets: a tick of the TSC and a cycle are both a nanosecond.
    pub const TIMING: Timing = Timing { nominal_ratio: BUS_RATIO, ..Timing::TICKS };

    /// A PSB comes first, and then about every `sync_every` bytes.
    pub fn new(sync_every: u64) -> Self {
        Self { sync_every, since_sync: sync_every, has_cycles: true, ..Self::default() }
    }

    /// Tells the time in TSC packets, which are larger, for a reader that does not know how long a cycle is.
    pub fn without_cycles(self) -> Self {
        Self { has_cycles: false, ..self }
    }

    pub fn position(&self) -> Option<Position> {
        self.position
    }

    /// Sets the time of the packets that follow.
    pub fn at(&mut self, time_ns: u64) -> &mut Self {
        self.now_ns = self.now_ns.max(time_ns);
        self
    }

    /// Execution enters the traced code.
    pub fn enable(&mut self, at: Position) {
        self.sync_if_due();
        self.returns.clear();
        self.timestamp();
        self.paging(at.cr3);
        self.mode(at.bitness);
        self.ip(TIP_PGE, Some(at.ip));
        self.position = Some(at);
    }

    /// Execution has run straight on to `ip`.
    pub fn advance(&mut self, ip: u64) {
        self.position = self.position.map(|position| Position { ip, ..position });
    }

    /// `branch` has led to `to`, within the traced code.
    pub fn branch(&mut self, branch: &Branch, to: Position) {
        let Some(from) = self.position else { return };
        if branch.pushes() {
            self.returns.push(branch.end);
        }
        let expected = match branch.exit {
            Exit::Conditional => {
                // A branch to the next instruction is the same either way.
                self.tnt(to.ip != branch.end);
                if to.ip == branch.end { branch.end } else { branch.target }
            }
            Exit::Return if self.returns.pop() == Some(to.ip) => {
                self.tnt(true);
                to.ip
            }
            exit if exit.needs_trace() => {
                if exit == Exit::Return {
                    // Decoders differ on whether such a return pops their stack.
                    self.returns.clear();
                }
                return self.transfer(to);
            }
            Exit::LoadCr3 => {
                self.timestamp();
                self.pip(to.cr3);
                branch.end
            }
            _ => branch.target,
        };
        self.advance(expected);
        if (expected, from.bitness) == (to.ip, to.bitness) { self.sync_if_due() } else { self.interrupt(to) }
    }

    /// `branch` has led out of the traced code, to `to` if that is known.
    pub fn leave(&mut self, branch: &Branch, to: Option<u64>) {
        if branch.exit.needs_trace() || branch.exit.is_branch() && to == Some(branch.target) {
            self.timestamp();
            self.ip(TIP_PGD, to);
            self.position = None;
        } else {
            self.advance(branch.target);
            self.disable(to);
        }
    }

    /// Before the present instruction, execution has been diverted to `to`, within the traced code.
    pub fn interrupt(&mut self, to: Position) {
        let Some(from) = self.position else { return };
        self.timestamp();
        self.ip(FUP, Some(from.ip));
        self.transfer(to);
    }

    /// The trace ends before the present instruction, and execution goes to `to` if that is known.
    pub fn disable(&mut self, to: Option<u64>) {
        let Some(from) = self.position.take() else { return };
        self.timestamp();
        self.ip(FUP, Some(from.ip));
        self.ip(TIP_PGD, to);
    }

    /// Some of the flow is unknown. The trace is disabled afterwards.
    pub fn overflow(&mut self) {
        self.disable(None);
        self.sync_if_due();
        self.timestamp();
        self.put(&[0x02, 0xf3]);
        (self.last_ip, self.cr3) = (None, None);
    }

    /// Restates the time and the position, so that decoding can start here.
    pub fn sync(&mut self) {
        (self.since_sync, self.last_ip, self.stamped_ns) = (0, Some(0), self.now_ns);
        self.returns.clear();
        self.put(&PSB);
        self.tsc();
        self.put(&[0x02, 0x03, BUS_RATIO, 0]);
        self.cr3.inspect(|cr3| self.pip(*cr3));
        if let Some(at) = self.position {
            self.mode(at.bitness);
            self.ip(FUP, Some(at.ip));
        }
        self.put(&[0x02, 0x23]);
    }

    fn sync_if_due(&mut self) {
        if self.since_sync >= self.sync_every {
            self.sync();
        }
    }

    fn transfer(&mut self, to: Position) {
        self.timestamp();
        self.paging(to.cr3);
        if self.position.is_some_and(|from| from.bitness != to.bitness) {
            self.mode(to.bitness);
        }
        self.ip(TIP, Some(to.ip));
        self.position = Some(to);
        self.sync_if_due();
    }

    fn put(&mut self, bytes: &[u8]) {
        self.bytes.extend_from_slice(bytes);
        self.since_sync += bytes.len() as u64;
    }

    fn tsc(&mut self) {
        self.put(&(self.now_ns << 8 | 0x19).to_le_bytes());
    }

    /// A CYC packet: five bits and then seven a byte, each byte with a flag that says whether another follows.
    fn timestamp(&mut self) {
        let cycles = self.now_ns - std::mem::replace(&mut self.stamped_ns, self.now_ns);
        if cycles > 0 && !self.has_cycles {
            return self.tsc();
        }
        let mut rest = cycles >> 5;
        if cycles > 0 {
            self.put(&[(cycles as u8) << 3 | u8::from(rest > 0) << 2 | 3]);
        }
        while rest > 0 {
            self.put(&[(rest as u8) << 1 | u8::from(rest >> 7 > 0)]);
            rest >>= 7;
        }
    }

    fn tnt(&mut self, is_taken: bool) {
        self.timestamp();
        self.put(&[4 | u8::from(is_taken) << 1]);
    }

    fn paging(&mut self, cr3: u64) {
        if self.cr3 != Some(cr3) {
            self.pip(cr3);
        }
    }

    fn pip(&mut self, cr3: u64) {
        self.cr3 = Some(cr3);
        self.put(&(cr3 >> 5 << 17 | 0x4302).to_le_bytes());
    }

    fn mode(&mut self, bitness: Bitness) {
        let bits = match bitness {
            Bitness::Bits16 => 0,
            Bitness::Bits64 => 1,
            Bitness::Bits32 => 2,
        };
        self.put(&[0x99, bits]);
    }

    /// Sends as little of `addr` as differs from the last.
    fn ip(&mut self, opcode: u8, addr: Option<u64>) {
        let Some(addr) = addr else { return self.put(&[opcode]) };
        let (form, size) = match self.last_ip.replace(addr).map_or(u64::MAX, |last| last ^ addr) {
            0..=0xffff => (1, 2),
            0x1_0000..=0xffff_ffff => (2, 4),
            _ if (addr << 16) as i64 >> 16 == addr as i64 => (3, 6),
            _ => (6, 8),
        };
        self.put(&[form << 5 | opcode]);
        self.put(&addr.to_le_bytes()[..size]);
    }
}
