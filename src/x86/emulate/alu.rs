//! Integer arithmetic and its flags.

use iced_x86::ConditionCode;

use crate::x86::flags::{AF, ARITHMETIC, CF, OF, PF, SF, ZF};

/// An operand's size in bytes.
#[derive(Clone, Copy)]
pub(super) struct Width(pub usize);

impl Width {
    pub fn bits(self) -> u32 {
        self.0 as u32 * 8
    }

    pub fn sign_extend(self, value: u64) -> i64 {
        (value << (64 - self.bits())) as i64 >> (64 - self.bits())
    }

    fn cut(self, value: u64) -> u64 {
        value & u64::MAX >> (64 - self.bits())
    }

    fn is_negative(self, value: u64) -> bool {
        self.sign_extend(value) < 0
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Binary {
    Add,
    AddWithCarry,
    Subtract,
    SubtractWithBorrow,
    And,
    Or,
    Xor,
    ShiftLeft,
    ShiftRight,
    ShiftRightSigned,
    Multiply,
}

impl Binary {
    /// The result, with `rflags` brought up to date; `None` where the architecture leaves the carry undefined.
    pub fn apply(self, width: Width, a: u64, b: u64, rflags: &mut u64) -> Option<u64> {
        let (a, b) = (width.cut(a), width.cut(b));
        let (signed_a, signed_b) = (i128::from(width.sign_extend(a)), i128::from(width.sign_extend(b)));
        let overflows = |exact: i128| exact != width.sign_extend(exact as u64).into();
        let carry_in = i128::from(matches!(self, Self::AddWithCarry | Self::SubtractWithBorrow) && *rflags & CF != 0);
        let sum = |sign: i128| {
            let unsigned = i128::from(a) + sign * (i128::from(b) + carry_in);
            let result = unsigned as u64;
            let overflow = overflows(signed_a + sign * (signed_b + carry_in));
            (result, unsigned >> width.bits() != 0, overflow, (a ^ b ^ result) & 0x10 != 0)
        };
        let count = b as u32 & if width.0 == 8 { 63 } else { 31 };
        let (result, carry, overflow, half_carry) = match self {
            Self::Add | Self::AddWithCarry => sum(1),
            Self::Subtract | Self::SubtractWithBorrow => sum(-1),
            Self::And => (a & b, false, false, false),
            Self::Or => (a | b, false, false, false),
            Self::Xor => (a ^ b, false, false, false),
            Self::Multiply => {
                (a.wrapping_mul(b), overflows(signed_a * signed_b), overflows(signed_a * signed_b), false)
            }
            _ if count == 0 => return Some(a),
            _ if count >= width.bits() => return None,
            Self::ShiftLeft => {
                let carry = width.is_negative(a << (count - 1));
                (a << count, carry, carry != width.is_negative(a << count), false)
            }
            Self::ShiftRight => (a >> count, a >> (count - 1) & 1 == 1, width.is_negative(a >> (count - 1)), false),
            Self::ShiftRightSigned => ((signed_a >> count) as u64, a >> (count - 1) & 1 == 1, false, false),
        };
        let result = width.cut(result);
        let has_even_parity = (result as u8).count_ones().is_multiple_of(2);
        let computed = [
            (CF, carry),
            (OF, overflow),
            (AF, half_carry),
            (ZF, result == 0),
            (SF, width.is_negative(result)),
            (PF, has_even_parity),
        ];
        *rflags = computed.iter().fold(*rflags & !ARITHMETIC, |rflags, (flag, set)| rflags | (flag * u64::from(*set)));
        Some(result)
    }
}

/// Whether `condition` holds; having none counts as holding.
pub(crate) fn holds(condition: ConditionCode, rflags: u64) -> bool {
    let set = |flags| rflags & flags != 0;
    let less = set(SF) != set(OF);
    match condition {
        ConditionCode::None => true,
        ConditionCode::o => set(OF),
        ConditionCode::no => !set(OF),
        ConditionCode::b => set(CF),
        ConditionCode::ae => !set(CF),
        ConditionCode::e => set(ZF),
        ConditionCode::ne => !set(ZF),
        ConditionCode::be => set(CF | ZF),
        ConditionCode::a => !set(CF | ZF),
        ConditionCode::s => set(SF),
        ConditionCode::ns => !set(SF),
        ConditionCode::p => set(PF),
        ConditionCode::np => !set(PF),
        ConditionCode::l => less,
        ConditionCode::ge => !less,
        ConditionCode::le => less || set(ZF),
        ConditionCode::g => !less && !set(ZF),
    }
}
