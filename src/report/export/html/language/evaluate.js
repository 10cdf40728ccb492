// The operators of `--where`, as src/expr/eval.rs has them.
//
// A value's kind `k` is u or s for a 64-bit integer, e for an enumerator, v for a vector, f for a float, t for text and b for
// bytes in hex. Integers are BigInts. Undefined is a value that is missing or has faulted.

const [FALSE, TRUE] = [0n, 1n].map((v) => ({ k: 's', v }));
const isSigned = ({ k }) => k === 's' || k === 'e';
const integer = (bits, signed, v) => (signed ? { k: 's', v: BigInt.asIntN(bits, v) } : { k: 'u', v: BigInt.asUintN(bits, v) });
const asBits = (value) => (value.k === 'u' || isSigned(value) ? BigInt.asUintN(64, value.v) : undefined);
const asFloat = (value) => (value.k === 'f' || asBits(value) !== undefined ? Number(value.v) : undefined);
const order = (a, b) => (a === undefined || b === undefined ? undefined : a < b ? -1 : a > b ? 1 : a === b ? 0 : undefined);

function lowBits(value) {
  if (value.k === 'b') return BigInt(`0x0${(value.v.slice(0, 16).match(/../g) ?? []).reverse().join('')}`);
  return value.k === 'v' ? BigInt.asUintN(64, value.v) : asBits(value);
}

// By code points, which is the order of UTF-8.
function orderTexts(a, b) {
  let at = 0;
  while (at < a.length && a[at] === b[at]) at++;
  return order(a.codePointAt(at) ?? -1, b.codePointAt(at) ?? -1);
}

// Undefined for kinds that have no order between them.
function compare(a, b) {
  const wide = (value) => (value.k === 'v' ? value.v : asBits(value));
  if (b.k === 't' && (a.k === 't' || a.k === 'e')) return orderTexts(a.name ?? a.v, b.v);
  if (a.k === 'b' && (b.k === 'b' || b.k === 't')) return orderTexts(a.v, b.v.replace(/[A-Z]/g, (letter) => letter.toLowerCase()));
  if (a.k === 't' && (b.k === 'b' || b.k === 'e')) return 0 - compare(b, a);
  if (a.k === 'f' || b.k === 'f') return order(asFloat(a), asFloat(b));
  return isSigned(a) && isSigned(b) ? order(a.v, b.v) : order(wide(a), wide(b));
}

const holds = (value) => value !== undefined && (value.k === 't' || value.k === 'b' ? value.v !== '' : compare(value, FALSE) !== 0);

const COMPARISONS = {
  '==': (found) => found === 0, '!=': (found) => found !== 0,
  '<': (found) => found < 0, '<=': (found) => found <= 0, '>': (found) => found > 0, '>=': (found) => found >= 0,
};
const ARITHMETIC = {
  '+': (a, b) => a + b, '-': (a, b) => a - b, '*': (a, b) => a * b, '/': (a, b) => a / b, '%': (a, b) => a % b,
  '&': (a, b) => a & b, '|': (a, b) => a | b, '^': (a, b) => a ^ b, '<<': (a, b) => a << b, '>>': (a, b) => a >> b,
};

function arithmetic(operator, left, right) {
  if (!left || !right) return undefined;
  const [apply, isShift] = [ARITHMETIC[operator], operator === '<<' || operator === '>>'];
  const atMost = (count, most) => (count < most ? count : most);
  if (left.k === 'v' && operator === '>>' && asBits(right) !== undefined) return { k: 'v', v: left.v >> atMost(asBits(right), 128n) };
  if (left.k === 'f' || right.k === 'f') {
    const both = [left, right].map(asFloat);
    return '+-*/'.includes(operator) && !both.includes(undefined) ? { k: 'f', v: apply(...both) } : undefined;
  }
  const [a, b] = [left, right].map(lowBits), signed = isSigned(left) && (isSigned(right) || isShift);
  if (a === undefined || b === undefined || (b === 0n && (operator === '/' || operator === '%'))) return undefined;
  return integer(64, signed, apply(integer(64, signed, a).v, isShift ? atMost(b, 64n) : integer(64, signed, b).v));
}

// The double that has the fewest digits and reads back as this float.
function shortFloat(number) {
  const float = Math.fround(number);
  for (let digits = 1; digits < 10 && float; digits++) {
    if (Math.fround(Number(float.toPrecision(digits))) === float) return Number(float.toPrecision(digits));
  }
  return float;
}

// `u8(..)` to `f64(..)`.
function convert(kind, bits, value) {
  if (!value) return undefined;
  if (value.k === 'f') {
    if (kind === 'f') return bits === 32 ? { k: 'f', v: shortFloat(value.v) } : value;
    const whole = value.v >= 2 ** 63 ? 2n ** 63n - 1n : BigInt(Math.max(Math.trunc(value.v), -(2 ** 63)) || 0);
    return integer(bits, kind === 'i', whole);
  }
  const low = lowBits(value);
  if (low === undefined) return undefined;
  if (kind !== 'f') return integer(bits, kind === 'i', low);
  const { buffer } = BigUint64Array.of(low);
  return { k: 'f', v: bits === 32 ? shortFloat(new Float32Array(buffer)[0]) : new Float64Array(buffer)[0] };
}
