// From the text of a filter to a function, with the checks of src/expr/check.rs.
//
// The function takes a record and, if a return is to see its values, its entry. A record has `captured` and `field`.

function compile(text, names) {
  const input = ({ captured, field, constant }) => (record, entered) => {
    const value = constant ?? record.captured(captured) ?? entered?.captured(captured) ?? (field && record.field(field));
    return value?.k === '!' ? undefined : value;
  };

  function number(node) {
    if (node.value?.k === 't') throw new Mistake(`\`${node.source}\` is not a number; strings and bytes can only be compared with \`==\` and \`!=\``);
    return check(node);
  }

  function unary(operator, operand) {
    if (operator === '!') return (record, entered) => (holds(operand(record, entered)) ? FALSE : TRUE);
    if (operator === '~') return (record, entered) => arithmetic('^', { k: 's', v: -1n }, operand(record, entered));
    return (record, entered) => {
      const value = operand(record, entered);
      return value?.k === 'f' ? { k: 'f', v: -value.v } : arithmetic('-', FALSE, value);
    };
  }

  function binary(operator, left, right) {
    const accepts = COMPARISONS[operator];
    if (operator === '||') return (record, entered) => (holds(left(record, entered)) || holds(right(record, entered)) ? TRUE : FALSE);
    if (operator === '&&') return (record, entered) => (holds(left(record, entered)) && holds(right(record, entered)) ? TRUE : FALSE);
    if (!accepts) return (record, entered) => arithmetic(operator, left(record, entered), right(record, entered));
    return (record, entered) => {
      const a = left(record, entered), b = a && right(record, entered);
      return b && accepts(compare(a, b)) ? TRUE : FALSE;
    };
  }

  function check(node) {
    const { form, children, operator } = node, source = form === 'name' ? node.name : node.source;
    if (form === 'literal') return () => node.value;
    const resolved = names.resolve(source);
    if (resolved) return input(resolved);
    if (form === 'unary') return unary(operator, number(children[0]));
    if (form === 'binary') return binary(operator, ...children.map(operator === '==' || operator === '!=' ? check : number));
    if (form === 'choice') {
      const [condition, then, otherwise] = [number(children[0]), check(children[1]), check(children[2])];
      return (record, entered) => (holds(condition(record, entered)) ? then : otherwise)(record, entered);
    }
    const [, kind, bits] = (form === 'call' && (node.name.match(/^([uiUI])0*(8|16|32|64)$/) ?? node.name.match(/^([fF])0*(32|64)$/))) || [];
    if (!kind) throw names.unknown(source);
    if (children.length > 1) throw new Mistake(`\`${node.name}\` takes one value`);
    const operand = check(children[0]);
    return (record, entered) => convert(kind.toLowerCase(), Number(bits), operand(record, entered));
  }

  // A capture's name need not be an expression.
  const whole = names.resolve(text);
  try {
    return whole?.captured ? input(whole) : check(Parser.parse(text));
  } catch (error) {
    throw error instanceof Mistake ? new Mistake(`in \`${text}\`: ${error.message}`) : error;
  }
}
