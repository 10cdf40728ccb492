// The syntax of `--where`. It follows src/expr/syntax.rs step by step, so that a mistake gets the same message.

class Mistake extends Error {}

const OPERATORS = [
  ['||', 1], ['&&', 2], ['|', 3], ['^', 4], ['&', 5], ['==', 6], ['!=', 6], ['<<', 8], ['>>', 8],
  ['<=', 7], ['>=', 7], ['<', 7], ['>', 7], ['+', 9], ['-', 9], ['*', 10], ['/', 10], ['%', 10],
];
const NANOSECONDS = { ns: 1n, us: 1000n, µs: 1000n, μs: 1000n, ms: 1000000n, s: 1000000000n };

// An unsigned 64-bit integer, or undefined.
function parseInteger(text) {
  const digits = text.replaceAll('_', '');
  if (!/^(0x[\da-f]+|0o[0-7]+|0b[01]+|\d+)$/i.test(digits)) return undefined;
  return BigInt(digits) < 1n << 64n ? BigInt(digits) : undefined;
}

function parseDuration(text) {
  const [, whole, fraction = '', unit] = text.replaceAll('_', '').toLowerCase().match(/^(\d+)(?:\.(\d*))?(.*)$/u) ?? [];
  if (!text.endsWith('s') || !Object.hasOwn(NANOSECONDS, unit) || fraction.length > 38) return undefined;
  const scaled = BigInt(whole + fraction) * NANOSECONDS[unit], ns = scaled / 10n ** BigInt(fraction.length);
  return scaled < 1n << 128n && ns < 1n << 64n ? BigInt.asIntN(64, ns) : undefined;
}

// A node has its `form`, its `children` and its `source`.
class Parser {
  static MAX_LENGTH = 4096;
  static MAX_DEPTH = 128;

  static parse(text) {
    if (new TextEncoder().encode(text).length > Parser.MAX_LENGTH) throw new Mistake(`an expression may have at most ${Parser.MAX_LENGTH} bytes`);
    const parser = Object.assign(new Parser(), { text, position: 0, nesting: 0 }), node = parser.choice(), [next] = parser.rest;
    if (next === '=') throw new Mistake('unexpected `=`; to compare, write `==`');
    if (next) throw new Mistake(`unexpected \`${next}\`; an operator or the end should follow`);
    return node;
  }

  get rest() { return this.text.slice(this.position).replace(/^\p{White_Space}+/u, ''); }
  get start() { return this.text.length - this.rest.length; }

  take(length) {
    const token = this.rest.slice(0, length);
    this.position = this.start + length;
    return token;
  }

  eat(token) { return this.rest.startsWith(token) && Boolean(this.take(token.length)); }

  expect(token) {
    if (!this.eat(token)) throw new Mistake(`expected \`${token}\``);
  }

  static checkDepth(depth) {
    if (depth > Parser.MAX_DEPTH) throw new Mistake(`an expression may nest at most ${Parser.MAX_DEPTH} deep`);
  }

  node(start, form, children = [], more = {}) {
    const depth = 1 + Math.max(0, ...children.map((child) => child.depth));
    Parser.checkDepth(depth);
    return { form, children, depth, source: this.text.slice(start, this.position), ...more };
  }

  nested(rule) {
    Parser.checkDepth(++this.nesting);
    const node = rule.call(this);
    this.nesting--;
    return node;
  }

  choice() {
    const { start } = this, condition = this.binary(1);
    if (!this.eat('?')) return condition;
    const then = this.nested(this.choice);
    this.expect(':');
    return this.node(start, 'choice', [condition, then, this.nested(this.choice)]);
  }

  binary(weakest) {
    const { start } = this;
    for (let left = this.unary(); ;) {
      const [operator, precedence] = OPERATORS.find(([token]) => this.rest.startsWith(token)) ?? [];
      if (!(precedence >= weakest)) return left;
      this.take(operator.length);
      left = this.node(start, 'binary', [left, this.binary(precedence + 1)], { operator });
    }
  }

  unary() {
    const { start } = this, operator = this.rest[0], target = operator === '(' && this.cast();
    if (target) return this.node(start, 'memory', [target, this.nested(this.unary)]);
    if (!['-', '!', '~', '*', '&'].includes(operator)) return this.postfix(start, this.primary());
    this.take(1);
    return this.node(start, '*&'.includes(operator) ? 'memory' : 'unary', [this.nested(this.unary)], { operator });
  }

  cast() {
    return this.attempt(() => {
      this.take(1);
      const node = this.typeName();
      if (!node || !this.eat(')') || /^(!=|->|&&)/.test(this.rest)) return undefined;
      return !node.isLoneName || /^[\p{Alphabetic}\p{N}_`$(~!]/u.test(this.rest) ? node : undefined;
    });
  }

  // Leaves the text alone unless `rule` fits it.
  attempt(rule) {
    const { position } = this, node = rule();
    if (!node) this.position = position;
    return node;
  }

  typeName() {
    const { start } = this;
    let [words, pointers] = [0, 0];
    for (;;) {
      if (words && this.eat('*')) {
        if (++pointers > 255) return undefined;
        continue;
      }
      if (!/^[\p{Alphabetic}_`]/u.test(this.rest)) break;
      const word = this.rest[0] === '`' ? this.quoted('`') : this.word();
      if (word === undefined) return undefined;
      if (word === 'const' || word === 'volatile') continue;
      if (pointers) return undefined;
      words++;
    }
    return words ? this.node(start, 'memory', [], { isLoneName: words === 1 && !pointers }) : undefined;
  }

  memberPath() {
    const { start } = this, target = this.attempt(() => this.typeName());
    if (!target) throw new Mistake('expected a type, such as `struct proc`');
    this.expect(',');
    return this.postfix(start, this.member(start, target));
  }

  member(start, base) {
    if (!this.word()) throw new Mistake("expected a member's name");
    return this.node(start, 'memory', [base]);
  }

  postfix(start, first) {
    for (let node = first; ;) {
      if (this.eat('[')) {
        const index = this.nested(this.choice);
        this.expect(']');
        node = this.node(start, 'memory', [node, index]);
      } else if (this.eat('->') || this.eat('.')) node = this.member(start, node);
      else return node;
    }
  }

  word() { return this.take(this.rest.match(/^(?:[\p{Alphabetic}\p{N}_]|::)*/u)[0].length); }

  primary() {
    const { start } = this, first = this.rest[0];
    if (this.eat('(')) {
      const inner = this.nested(this.choice);
      this.expect(')');
      return inner;
    }
    if (['"', "'", '`'].includes(first)) {
      const text = this.quoted(first);
      if (text === undefined) throw new Mistake(`the closing ${first} is missing`);
      return first === '`' ? this.node(start, 'name', [], { name: text }) : this.node(start, 'literal', [], { value: { k: 't', v: text } });
    }
    if (first >= '0' && first <= '9') {
      const value = this.number();
      return this.node(start, 'literal', [], { value });
    }
    if (!this.eat('$')) this.eat('%');
    const name = this.word();
    if (!name) throw new Mistake('expected a name, a number or `(`');
    return this.eat('(') ? this.call(start, name) : this.node(start, 'name', [], { name });
  }

  call(start, name) {
    const wholeType = () => [this.typeName()].find((node) => node && !node.isLoneName && this.rest.startsWith(')'));
    const children = [(name === 'sizeof' && this.attempt(wholeType)) || this.nested(name === 'offsetof' ? this.memberPath : this.choice)];
    if (name === 'container_of') {
      this.expect(',');
      children.push(this.nested(this.memberPath));
    }
    while (name !== 'offsetof' && name !== 'container_of' && this.eat(',')) children.push(this.nested(this.choice));
    this.expect(')');
    return this.node(start, 'call', children, { name });
  }

  number() {
    const text = this.take(this.rest.match(/^[\p{Alphabetic}\p{N}_.]*/u)[0].length);
    if (/^0\d+$/.test(text)) throw new Mistake(`\`${text}\` is ambiguous; drop the leading zero, or write 0x for hex or 0o for octal`);
    const [integer, ns] = [parseInteger(text), parseDuration(text)];
    if (integer !== undefined) return { k: integer < 1n << 63n ? 's' : 'u', v: integer };
    if (/^\d+\.\d*(e\d+)?$/i.test(text)) return { k: 'f', v: Number(text) };
    if (ns !== undefined) return { k: 's', v: ns };
    throw new Mistake(`\`${text}\` is not a 64-bit number; write one like 4096 or 0x1000`);
  }

  // Undefined if it has no end.
  quoted(quote) {
    const [whole, inner] = this.rest.match(new RegExp(`^${quote}((?:\\\\.|[^\\\\${quote}])*)${quote}`, 'su')) ?? [];
    if (!whole) return undefined;
    this.take(whole.length);
    return inner.replace(/\\(.)/gsu, (both, letter) => ({ n: '\n', r: '\r', t: '\t' }[letter] ?? ('\\"\'`'.includes(letter) ? letter : both)));
  }
}
