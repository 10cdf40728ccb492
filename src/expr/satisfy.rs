//! Whether any values of its inputs could make a condition hold, in a lenient [`Env`].
//!
//! Comparing an input with constants cuts its values into a few classes, so one sample of each decides. Any other use of
//! an input that is not fixed may come out either way. So "never" is certain, and "may" is not.

use super::{Binary, Env, Expr, Space, Unary};
use crate::value::{Fault, FaultKind, Value};

/// What an input can be.
#[derive(Clone)]
pub(crate) enum Domain {
    /// `None` is missing.
    Fixed(Option<Value>),
    /// Missing, or of the same kind as one of these.
    Like(Vec<Value>),
    Any,
}

/// A condition over numbered inputs.
pub(crate) struct Formula {
    expr: Expr<usize>,
    /// For each input.
    samples: Vec<Vec<Value>>,
    /// How many more samples may be tried before every answer is "may".
    budget: u32,
}

/// The value of each input that has one so far, and whether that is its only one.
struct Choice(Vec<Option<(Option<Value>, bool)>>);

impl Env<usize> for Choice {
    const LENIENT: bool = true;

    fn input(&self, input: &usize) -> Result<Value, Fault> {
        self.0[*input].clone().and_then(|(value, _)| value).ok_or(FaultKind::Unavailable.into())
    }

    fn read(&self, _: Space, _: u64, _: &mut [u8]) -> Result<(), Fault> {
        Err(FaultKind::Unavailable.into())
    }
}

impl Formula {
    pub fn new(expr: Expr<usize>, inputs: usize) -> Self {
        let (mut constants, mut pending) = (vec![Vec::new(); inputs], vec![&expr]);
        while let Some(node) = pending.pop() {
            node.compared().into_iter().for_each(|(input, constant)| constants[input].push(constant));
            pending.extend(node.operands());
        }
        let budget = (1 << 22) / expr.size() as u32;
        Self { samples: constants.iter().map(|constants| samples(constants)).collect(), expr, budget }
    }

    pub fn may_hold(&mut self, domains: &[Domain]) -> bool {
        let fixed =
            |domain: &Domain| if let Domain::Fixed(value) = domain { Some((value.clone(), true)) } else { None };
        self.search(domains, &mut Choice(domains.iter().map(fixed).collect()))
    }

    fn search(&mut self, domains: &[Domain], choice: &mut Choice) -> bool {
        let open = choice.0.iter().position(Option::is_none);
        let input = match (self.expr.verdict(choice), open) {
            (None, Some(input)) => input,
            (verdict, _) => return verdict != Some(false),
        };
        let suits = |sample: &&Value| match &domains[input] {
            Domain::Like(examples) => examples.iter().any(|example| is_like(example, sample)),
            _ => true,
        };
        let samples = Vec::from_iter(self.samples[input].iter().filter(suits).cloned().map(Some).chain([None]));
        let may_hold = samples.into_iter().any(|sample| {
            (choice.0[input], self.budget) = (Some((sample, false)), self.budget.saturating_sub(1));
            self.budget == 0 || self.search(domains, choice)
        });
        choice.0[input] = None;
        may_hold
    }
}

/// Whether a capture that has given `example` could give what compares as `sample` does.
fn is_like(example: &Value, sample: &Value) -> bool {
    use Value::*;
    matches!(
        (example, sample),
        (Fault(_), _)
            | (Unsigned(_) | Vector(_), Unsigned(_))
            | (Vector(_), Vector(_))
            | (Signed(_) | Enum(..), Signed(_) | Enum(..))
            | (Float(_), Float(_))
            | (Text(_) | Bytes(_), Text(_))
    )
}

/// Values of every kind at each of `constants`, on both sides of it, and at the ends of their ranges.
fn samples(constants: &[Value]) -> Vec<Value> {
    let (mut integers, mut floats) = (vec![0, 1, u64::MAX, 1 << 63, u64::MAX >> 1], vec![0.0, 1.0, f64::NAN]);
    let mut texts = vec![String::new(), "\0".repeat(1 + constants.iter().map(Value::payload_size).max().unwrap_or(0))];
    for constant in constants {
        let (bits, float) = match constant {
            Value::Text(text) => {
                texts.push(text.clone());
                continue;
            }
            Value::Float(number) => (*number as i128 as u64, *number),
            Value::Signed(number) => (*number as u64, *number as f64),
            other => other.as_u64().map_or((0, 0.0), |bits| (bits, bits as f64)),
        };
        integers.extend([bits.wrapping_sub(1), bits, bits.wrapping_add(1)]);
        floats.extend([float.next_down(), float, float.next_up()]);
    }
    let named = |bits: &u64| Vec::from_iter(texts[2..].iter().map(|name| Value::Enum(*bits as i64, name.clone())));
    let mut samples = Vec::from_iter(integers.iter().flat_map(named));
    samples.extend(integers.iter().flat_map(|bits| [Value::Unsigned(*bits), Value::Signed(*bits as i64)]));
    samples.extend(floats.into_iter().map(Value::Float).chain(texts.into_iter().map(Value::Text)));
    samples.push(Value::Vector(u128::MAX));
    samples
}

impl<I: Clone> Expr<I> {
    /// The input and the constant, if it compares just those.
    pub fn compared(&self) -> Option<(I, Value)> {
        match (self, self.operands()) {
            (Self::Binary(operator, _), [Self::Input(input), other] | [other, Self::Input(input)])
                if operator.is_comparison() =>
            {
                Some((input.clone(), other.constant()?))
            }
            _ => None,
        }
    }
}

impl Expr<usize> {
    /// Whether it holds. `None` if that depends on more than is chosen.
    fn verdict(&self, choice: &Choice) -> Option<bool> {
        let is_missing =
            |side: &Self| matches!(side, Self::Input(input) if matches!(choice.0[*input], Some((None, _))));
        match self {
            Self::Unary(Unary::Not, operand) => operand.verdict(choice).map(|holds| !holds),
            Self::Binary(operator @ (Binary::And | Binary::Or), both) => {
                let (decisive, sides) = (*operator == Binary::Or, both.each_ref().map(|side| side.verdict(choice)));
                if sides.contains(&Some(decisive)) { Some(decisive) } else { sides[0].and(sides[1]) }
            }
            Self::Binary(operator, both) if operator.is_comparison() && both.iter().any(is_missing) => Some(false),
            _ => {
                let takes_samples = matches!(self, Self::Input(_)) || self.compared().is_some();
                let is_known = |input: &&usize| choice.0[**input].as_ref().is_some_and(|it| it.1 || takes_samples);
                self.inputs().iter().all(is_known).then(|| self.holds(choice) == Ok(true))
            }
        }
    }
}
