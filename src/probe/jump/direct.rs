//! The commonest hit needs no evaluation: its record is a few words of its entry, as they are or cut short.

use iced_x86::Register as Iced;

use crate::addr::VirtAddr;
use crate::expr::{Expr, Int};
use crate::probe::hook::Hook;
use crate::probe::plan::{Input, Load, Needs, Role};
use crate::recording::Slim;
use crate::x86::Register;

#[derive(Clone)]
pub(super) struct DirectRow {
    blank: Slim,
    /// For each value, its word among those that `Needs` lists, and how much of that counts.
    picks: Vec<(usize, Int)>,
}

impl DirectRow {
    /// For a hook that is alone at its site, and whose stub logs just the hits that get a record.
    pub fn of(hook: &Hook, needs: &Needs) -> Option<Self> {
        let mut direct = Self { blank: Slim::new(hook.before?), picks: Vec::new() };
        for capture in &hook.point.captures.values {
            let (word, int) = pick(&capture.compiled.expr, needs)?;
            direct.blank.add(*capture.field.get()?, 0, int.signed)?;
            direct.picks.push((word, int));
        }
        matches!(hook.point.role, Role::Instruction | Role::Block).then_some(direct)
    }

    #[inline]
    pub fn row(&self, words: &[[u8; 8]]) -> Slim {
        let mut slim = self.blank;
        for (bits, (word, int)) in slim.bits.iter_mut().zip(&self.picks) {
            *bits = int.narrow(u64::from_le_bytes(words[*word]));
        }
        slim
    }
}

fn pick(expr: &Expr<Input>, needs: &Needs) -> Option<(usize, Int)> {
    let unsigned = |size: usize| Int { bits: 8 * size as u32, signed: false };
    match expr {
        Expr::Input(Input::Register(Register::General(register)) | Input::AtEntry(Register::General(register))) => {
            let earlier = needs.registers & ((1 << register.full_register().number()) - 1);
            let is_high_byte = (Iced::AH..=Iced::BH).contains(register);
            (!is_high_byte).then(|| (earlier.count_ones() as usize, unsigned(register.size())))
        }
        Expr::Load(size, addr) => {
            let load = Load { addr: VirtAddr(addr.constant()?.as_u64()?), size: *size };
            let index = needs.loads.iter().position(|known| *known == load)?;
            Some((needs.words() - needs.loads.len() + index, unsigned(*size)))
        }
        Expr::Cast(int, inner) => {
            pick(inner, needs).filter(|(_, of)| int.bits <= of.bits).map(|(word, _)| (word, *int))
        }
        _ => None,
    }
}
